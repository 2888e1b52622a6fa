// How results leave a tile in shared memory, and the epilogues that change them on the way.
//
// An epilogue is called as epilogue(pass, row in the tile, chunk), and gives the chunk to write.
// One that reads another matrix has a fetch(), so that the reads can start ahead of the store.
#pragma once

#include "cuda/common/tile_copy.cuh"

namespace voltur {

// Applies the epilogues in order. The target's rows are whole, aligned chunks.
template <int kThreads, class Tile, class... Epilogues>
VOLTUR_DEVICE void store_tile(const Tile& tile, const Matrix<Half>& target,
                              const Epilogues&... epilogues) {
  using Grid = ChunkGrid<Tile, kThreads>;
  const Matrix<Half> share = Grid::share_afresh(target);
  Chunk chunks[Grid::kPasses];  // all reads first, or each would wait for the write before it
  Grid::for_each(tile,
                 [&](int pass, int, uint32_t from) { chunks[pass] = shared_load<Chunk>(from); });
  Grid::for_each(tile, [&](int pass, int row, uint32_t) {
    Chunk chunk = chunks[pass];
    ((chunk = epilogues(pass, Grid::row() + row, chunk)), ...);
    global_store_if(share.holds(row, 0), share.at(row, 0), chunk);
  });
}

// store_tile() for any target, an element at a time, leaving out the tile's first rows or columns.
template <int kThreads, class Tile>
VOLTUR_DEVICE void store_elements(const Tile& tile, const Matrix<Half>& target, int first_row,
                                  int first_column) {
  constexpr int kRun = 8, kPassRows = kThreads / Tile::kColumns * kRun;
  static_assert(kThreads % Tile::kColumns == 0 && Tile::kRows % kPassRows == 0);
  const uint32_t thread = unhoisted(thread_index()) % kThreads;
  const int column = thread % Tile::kColumns;
  if (column < first_column || column >= target.columns) return;
#pragma unroll 1
  for (int top = thread / Tile::kColumns * kRun; top < Tile::kRows; top += kPassRows) {
    Half elements[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      elements[i] = shared_load<Half>(tile.from_row(top).at(0, column, i, 0));
    const Matrix<Half> run = target.from(top, column);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (top + i >= first_row && i < run.rows) global_store(run.at(i, 0), elements[i]);
    }
  }
}

// The chunks of another matrix that meet a thread's in store_tile(), by pass. Zeros past its edge.
template <class Tile, int kThreads>
struct MatchingChunks {
  using Grid = ChunkGrid<Tile, kThreads>;
  Chunk at[Grid::kPasses] = {};

  VOLTUR_DEVICE void fetch(const Matrix<const Half>& matrix) {
    const Matrix<const Half> share = Grid::share_afresh(matrix);
    Grid::for_each(Tile{}, [&](int pass, int row, uint32_t) {
      if (share.holds(row, 0)) at[pass] = global_load<Chunk>(share.at(row, 0));
    });
  }
};

// Replaces each number x of a chunk of T by change(its index, x), in float32.
template <class T, class Change>
VOLTUR_DEVICE Chunk map_chunk(const Chunk& chunk, Change change) {
  float values[kChunkElements];
  unpack<T>(chunk, values);
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) values[i] = change(i, values[i]);
  return bit_cast<Chunk>(round_to<T>(values));
}

template <class T, class Tile, int kThreads>
struct AddResidual : MatchingChunks<Tile, kThreads> {
  VOLTUR_DEVICE Chunk operator()(int pass, int, const Chunk& chunk) const {
    float terms[kChunkElements];
    unpack<T>(this->at[pass], terms);
    return map_chunk<T>(chunk, [&](int i, float x) {
      if constexpr (std::is_same_v<T, BFloat>) return Format<T>::tie_to_even(x + terms[i]);
      return x + terms[i];
    });
  }
};

// Writes zeros for the rows whose bit is not set.
struct MaskRows {
  uint32_t bits;

  VOLTUR_DEVICE Chunk operator()(int, int row, Chunk chunk) const {
    if (!(bits >> row & 1)) chunk = {};
    return chunk;
  }
};

// A thread keeps to the same eight columns, so it needs eight factors.
template <class T>
struct ScaleColumns {
  Vector<float, 4> factors[2];

  VOLTUR_DEVICE Chunk operator()(int, int, const Chunk& chunk) const {
    return map_chunk<T>(chunk, [&](int i, float x) { return x * factors[i / 4].element[i % 4]; });
  }
};

}  // namespace voltur
