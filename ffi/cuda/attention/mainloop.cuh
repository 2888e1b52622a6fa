// What attention's mainloops share: a block's place in the grid, the rows' operands, and the way
// out for their accumulators.
#pragma once

#include <cstddef>

#include "cuda/attention/bias.cuh"
#include "cuda/attention/rescaled_softmax.cuh"
#include "cuda/common/epilogue.cuh"

namespace voltur {

// Row tiles vary fastest, so that the blocks that read the same columns run together. Those with
// the most work under a causal mask come first.
template <int kRows, int kBatchRows, bool kBwdDkv>
VOLTUR_DEVICE Head locate(const AttentionArguments& args, uint32_t index, int& first_row) {
  const int tile = divmod(index, args.grid.row_tiles);
  first_row = (kBwdDkv ? tile : args.grid.row_tiles.value - 1 - tile) * kRows;
  Head head;
  head.head = divmod(index, args.grid.inner_heads);
  head.batch = divmod(index, args.grid.batch_tiles) * kBatchRows;
  head.head += divmod(index, args.grid.outer_heads);
  head.group = index;
  return head;
}

// A warp's rows of an operand that stays through the mainloop, in registers or where they lie.
template <class Element, int kRows, int kDepth, bool kInRegisters>
class RowOperand {
 public:
  using Tile = OperandTile<Element, kRows, plan::power_of_two_from(kDepth)>;

  VOLTUR_DEVICE explicit RowOperand(const Tile& tile) : tile_(tile) {
    if constexpr (kInRegisters) operand_ = load_operand<kRows, kDepth>(tile);
  }

  // scores += these rows * columns^T
  template <class Scores, class ColumnTile>
  VOLTUR_DEVICE void mma_abt(Scores& scores, const ColumnTile& columns) const {
    if constexpr (kInRegisters) {
      voltur::mma_abt(scores, operand_, columns);
    } else {
#pragma unroll
      for (int depth = 0; depth < kDepth; depth += 16) {
        voltur::mma_abt(scores, load_operand<kRows, 16>(tile_, depth), columns, depth);
      }
    }
  }

 private:
  Tile tile_;
  Operand<kRows, kDepth> operand_;
};

// Brings kQueries QueryTerms to shared memory, in two phases as a TileCopy does, with fewer
// registers.
template <int kQueries, int kThreads>
class TermCopy {
  using Part = Words<plan::divide_up(kQueries * sizeof(QueryTerms) / 4, kThreads)>;
  static constexpr uint32_t kParts = sizeof(QueryTerms) / sizeof(Part);  // of one query

 public:
  VOLTUR_DEVICE explicit TermCopy(const float* first)
      : source_(first + thread_index() * (sizeof(Part) / 4)) {}

  // Past the queries that are left, it keeps what it held.
  VOLTUR_DEVICE void fetch(int left) {
    if (int(thread_index() / kParts) < std::min(left, int{kQueries}))
      held_ = global_load<Part>(source_);
  }
  // Raises each shift by kLift.
  template <int kLift = 0>
  VOLTUR_DEVICE void commit(uint32_t offset) const {
    constexpr uint32_t kWords = sizeof(Part) / 4, kShift = offsetof(QueryTerms, shift) / 4;
    Part part = held_;
    uint32_t& word = part.word[kShift % kWords];
    if (kLift != 0 && thread_index() % kParts == kShift / kWords) {
      word = bit_cast<uint32_t>(bit_cast<float>(word) + kLift);
    }
    if (thread_index() < kQueries * kParts)
      shared_store(offset + thread_index() * sizeof(Part), part);
  }
  VOLTUR_DEVICE void move(int64_t floats) { source_ += floats; }

 private:
  const float* source_;
  Part held_{};
};

// Multiplies row i by a factor. A dead row becomes zeros, whatever it held.
template <class Accumulator>
VOLTUR_DEVICE void scale_row(Accumulator& acc, int i, float factor, bool alive) {
#pragma unroll
  for (int j = 0; j < Accumulator::kLaneColumns; ++j)
    acc.at[i][j] = alive ? acc.at[i][j] * factor : 0;
}

// Goes through a tile of the warp's own at `offset`, so that the writes are whole rows.
template <class Stored, int kRows, int kColumns, class... Epilogues>
VOLTUR_DEVICE void store_accumulator(const Accumulator<kRows, kColumns>& acc, uint32_t offset,
                                     const Matrix<Half>& target, const Epilogues&... epilogues) {
  using Result = Accumulator<kRows, kColumns>;
  const SwizzledTile<Half, kRows, plan::power_of_two_from(kColumns)> tile{offset};
  for_each_element<Result>([&](int i, int j) {
    if (j % 2 != 0) return;
    shared_store(
        tile.at(Result::first_row(), Result::first_column(), Result::row(i), Result::column(j)),
        pack<Stored>(acc.at[i][j], acc.at[i][j + 1]));
  });
  sync_warp();
  store_tile<kWarpSize>(tile, target, epilogues...);
}

// Where a warp's accumulator goes in one head's result.
struct ResultPlace {
  const Head& head;
  const Strided<Half>& array;
  int rows, columns, first_row, first_column;

  template <class T>
  VOLTUR_DEVICE Matrix<T> matrix() const {
    return head.matrix_of<T>(array, rows, columns).from(first_row, first_column);
  }
};

// In the call's dtype. Only 16-bit results take epilogues.
template <class Config, class Result, class... Epilogues>
VOLTUR_DEVICE void store_result(const AttentionArguments& args, const Result& acc, uint32_t offset,
                                const ResultPlace& place, const Epilogues&... epilogues) {
  if (sizeof...(Epilogues) == 0 && is_float32<Config>(args)) {
    store_float32(acc, place.matrix<float>());
  } else if constexpr (sizeof(typename Config::Stored) == 2) {
    store_accumulator<typename Config::Stored>(acc, offset, place.matrix<Half>(), epilogues...);
  }
}

}  // namespace voltur
