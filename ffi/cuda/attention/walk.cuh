// What the forward and the backward kernels share around their loops: their instances, a block's
// place in the grid, the rows' operands and the way out for their sums.
#pragma once

#include "cuda/attention/bias.cuh"
#include "cuda/attention/softmax.cuh"

namespace voltur {

template <Pass kPass, int kHeadDim, BiasPath kBias, class StoredType>
struct PlannedWalk {
  static constexpr plan::AttentionTiles kTiles =
      plan::attention_tiles(kArchitecture, kPass, kHeadDim, kBias);
  static_assert(kTiles.shared_bytes() <= plan::planned_card(kArchitecture).shared_bytes);
  // Where the tensor cores take only float16, this is only the type of an aligned bias.
  using Stored = StoredType;
  using Element = TensorElement<Stored>;
};

// Whether the arrays are bfloat16 that the tensor cores take as float16.
template <class Config>
VOLTUR_DEVICE bool is_rescaled(const AttentionArguments& args) {
  if (kHasBFloat) return false;
  return Config::kTiles.bias == BiasPath::kAligned ? std::is_same_v<typename Config::Stored, BFloat>
                                                   : args.dtype == Dtype::kBFloat16;
}

template <template <class> class Block, class Config, class Arguments>
VOLTUR_KERNEL(Config::kTiles.threads(), Config::kTiles.resident_blocks)
attention_kernel(const Arguments args) {
  Block<Config>::run(args);
}

template <template <class> class Block, Pass kPass, int kHeadDim, BiasPath kBias, class Arguments>
void launch_if_planned(const plan::AttentionPlan& plan, const Arguments& args, Stream stream) {
  if constexpr (plan::has_instance(kPass, kHeadDim, kBias)) {
    if (plan.tiles.head_dim != kHeadDim || plan.tiles.bias != kBias) return;
    using Other = std::conditional_t<kBias == BiasPath::kAligned, BFloat, TensorElement<BFloat>>;
    launch(args.dtype == Dtype::kFloat16
               ? attention_kernel<Block, PlannedWalk<kPass, kHeadDim, kBias, Half>, Arguments>
               : attention_kernel<Block, PlannedWalk<kPass, kHeadDim, kBias, Other>, Arguments>,
           plan.launch, stream, args);
  }
}

template <template <class> class Block, Pass kPass, int... kHeadDims, class Arguments>
void launch_walk(const plan::AttentionPlan& plan, const Arguments& args, Stream stream) {
  (launch_if_planned<Block, kPass, kHeadDims, BiasPath::kNone>(plan, args, stream), ...);
  (launch_if_planned<Block, kPass, kHeadDims, BiasPath::kAligned>(plan, args, stream), ...);
  (launch_if_planned<Block, kPass, kHeadDims, BiasPath::kGeneral>(plan, args, stream), ...);
}

// Row tiles vary fastest, so that the blocks that read the same columns run together. Those with
// the most work under a causal mask come first.
template <int kRows, int kBatchRows, bool kByKeys>
VOLTUR_DEVICE Head locate(const AttentionArguments& args, uint32_t index, int& first_row) {
  const int tile = take_digit(index, args.grid.row_tiles);
  first_row = (kByKeys ? tile : args.grid.row_tiles.value - 1 - tile) * kRows;
  Head head;
  head.head = take_digit(index, args.grid.inner_heads);
  head.batch = take_digit(index, args.grid.batch_tiles) * kBatchRows;
  head.head += take_digit(index, args.grid.outer_heads);
  head.group = index;
  return head;
}

// A warp's rows of an operand that stays through the walk, in registers or where they lie.
template <class Element, int kRows, int kDepth, bool kInRegisters>
class RowOperand {
 public:
  using Tile = OperandTile<Element, kRows, kDepth>;

  VOLTUR_DEVICE explicit RowOperand(const Tile& tile) : tile_(tile) {
    if constexpr (kInRegisters) operand_ = load_operand<kRows, kDepth>(tile);
  }

  // scores += these rows * columns^T
  template <class Scores, class ColumnTile>
  VOLTUR_DEVICE void multiply(Scores& scores, const ColumnTile& columns) const {
    if constexpr (kInRegisters) {
      multiply_transposed(scores, operand_, columns);
    } else {
#pragma unroll
      for (int depth = 0; depth < kDepth; depth += 16) {
        multiply_transposed(scores, load_operand<kRows, 16>(tile_, depth), columns, depth);
      }
    }
  }

 private:
  Tile tile_;
  Operand<kRows, kDepth> operand_;
};

// Brings kQueries QueryTerms to shared memory, in halves as a TileCopy does, with fewer registers.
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
  VOLTUR_DEVICE void land(uint32_t offset) const {
    if (thread_index() < kQueries * kParts)
      shared_store(offset + thread_index() * sizeof(Part), held_);
  }
  VOLTUR_DEVICE void move(int64_t floats) { source_ += floats; }

 private:
  const float* source_;
  Part held_{};
};

// Multiplies row i by a factor. A dead row becomes zeros, whatever it held.
template <class Sums>
VOLTUR_DEVICE void scale_row(Sums& sums, int i, float factor, bool alive) {
#pragma unroll
  for (int j = 0; j < Sums::kLaneColumns; ++j) sums.at[i][j] = alive ? sums.at[i][j] * factor : 0;
}

// Goes through a tile of the warp's own at `offset`, so that the writes are whole rows. Any
// `change` is store_tile()'s.
template <class Element, int kRows, int kColumns, class... Change>
VOLTUR_DEVICE void store_sums(const Sums<kRows, kColumns>& sums, bool rescaled, uint32_t offset,
                              const Matrix<Half>& target, Change... change) {
  using Result = Sums<kRows, kColumns>;
  const SwizzledTile<Half, kRows, kColumns> tile{offset};
  const auto put = [&](auto type) {
    for_each_element<Result>([&](int i, int j) {
      if (j % 2 != 0) return;
      shared_store(
          tile.at(Result::first_row(), Result::first_column(), Result::row(i), Result::column(j)),
          pack<decltype(type)>(sums.at[i][j], sums.at[i][j + 1]));
    });
  };
  rescaled ? put(BFloat{}) : put(Element{});
  sync_warp();
  store_tile<kWarpSize>(tile, target, change...);
}

}  // namespace voltur
