// Copies between a float16 matrix in global memory and a tile in shared memory.
//
// A copy in has two halves with work between them: fetch() starts the reads and land() puts them in
// place. The tile may be read after sync_transfers(), and must be out of use from fetch() on.
// move() then steps to another tile of the matrix, which costs less than a fresh address.
#pragma once

#include "tile.cuh"

namespace voltur {

template <class T>
struct Matrix {
  T* origin;
  int pitch;  // elements from row to row
  int rows, columns;

  VOLTUR_DEVICE T* at(int row, int column) const { return origin + int64_t{row} * pitch + column; }
  VOLTUR_DEVICE bool holds(int row, int column) const { return row < rows && column < columns; }
  VOLTUR_DEVICE Matrix from(int row, int column) const {
    return {at(row, column), pitch, rows - row, columns - column};
  }
};

VOLTUR_DEVICE void sync_transfers() {
  finish_transfers();
  sync_block();
}

// Deals the 16-byte chunks of a tile to kThreads consecutive threads, a pass of rows at a time.
template <class Tile, int kThreads>
struct ChunkGrid {
  static constexpr int kRowChunks = Tile::kColumns / kChunkHalves;
  static constexpr int kPassRows = kThreads / kRowChunks;
  static constexpr int kPasses = (Tile::kRows + kPassRows - 1) / kPassRows;
  static_assert(kThreads % kRowChunks == 0);

  static VOLTUR_DEVICE uint32_t row() { return thread_index() % kThreads / kRowChunks; }
  static VOLTUR_DEVICE uint32_t column() { return thread_index() % kRowChunks * kChunkHalves; }

  // The matrix from this thread's first chunk on.
  template <class T>
  static VOLTUR_DEVICE Matrix<T> share(const Matrix<T>& matrix) {
    return matrix.from(row(), column());
  }

  // Calls visit(pass, row within share(), offset in shared memory) for each chunk of this thread.
  template <class Visit>
  static VOLTUR_DEVICE void for_each(const Tile& tile, Visit visit) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int first = pass * kPassRows;
      if (first + kPassRows <= Tile::kRows || first + row() < Tile::kRows) {
        visit(pass, first, tile.at(row(), column(), first, 0));
      }
    }
  }
};

// What a tile holds where it overhangs the matrix.
enum class Edge {
  kZero,
  kStale,  // zeros, or what an earlier tile of this copy held there, which saves clearing registers
};

// For matrices whose rows are whole, aligned chunks.
template <class Tile, int kThreads, Edge kEdge>
class TileCopy {
  using Grid = ChunkGrid<Tile, kThreads>;

 public:
  VOLTUR_DEVICE explicit TileCopy(const Matrix<const Half>& source)
      : source_(Grid::share(source)) {}

  VOLTUR_DEVICE void fetch(const Tile& tile) {
    Grid::for_each(tile, [&](int pass, int row, uint32_t offset) {
      if constexpr (kEdge == Edge::kZero) transfers_[pass] = {};
      transfers_[pass].fetch(offset, source_.at(row, 0), source_.holds(row, 0));
    });
  }

  VOLTUR_DEVICE void land(const Tile& tile) const {
    Grid::for_each(tile, [&](int pass, int, uint32_t offset) { transfers_[pass].land(offset); });
  }

  VOLTUR_DEVICE void move(int rows, int columns) { source_ = source_.from(rows, columns); }

 private:
  Matrix<const Half> source_;
  ChunkTransfer transfers_[Grid::kPasses] = {};
};

// For rows that start anywhere. A chunk is cut out of the three aligned 8-byte words around it.
// Positions outside the matrix get whatever follows in its buffer, which is never read past `end`.
template <class Tile, int kThreads>
class ShiftedTileCopy {
  using Grid = ChunkGrid<Tile, kThreads>;
  // Then all of a thread's chunks have the same misalignment.
  static_assert(Grid::kPassRows % 4 == 0);

 public:
  VOLTUR_DEVICE ShiftedTileCopy(const Matrix<const Half>& source, const Half* end)
      : source_(Grid::share(source)),
        end_(end),
        shift_(reinterpret_cast<uintptr_t>(source_.origin) / 2 % 4) {
    source_.origin -= shift_;
  }

  VOLTUR_DEVICE void fetch(const Tile& tile) {
    const bool near_end = source_.at((Grid::kPasses - 1) * Grid::kPassRows, 12) > end_;
    if (near_end) {
      Grid::for_each(tile, [&](int pass, int row, uint32_t) { fetch_near_end(held_[pass], row); });
      return;
    }
    Grid::for_each(tile, [&](int pass, int row, uint32_t) {
#pragma unroll
      for (int w = 0; w < 6; w += 2) {
        const auto both = global_load<Words<2>>(source_.at(row, 0) + 2 * w);
        held_[pass][w] = both.word[0];
        held_[pass][w + 1] = both.word[1];
      }
    });
  }

  VOLTUR_DEVICE void land(const Tile& tile) const {
    Grid::for_each(tile, [&](int pass, int, uint32_t offset) {
      const uint32_t* held = held_[pass];
      uint32_t words[5];
#pragma unroll
      for (int w = 0; w < 5; ++w) words[w] = shift_ & 2 ? held[w + 1] : held[w];
      Chunk chunk;
#pragma unroll
      for (int w = 0; w < 4; ++w) chunk.word[w] = funnel_shift(words[w], words[w + 1], 16 * shift_);
      shared_store(offset, chunk);
    });
  }

  // By multiples of four, which keep the misalignment.
  VOLTUR_DEVICE void move(int rows, int columns) { source_ = source_.from(rows, columns); }

 private:
  VOLTUR_DEVICE void fetch_near_end(uint32_t (&words)[6], int row) const {
    const Half* start = source_.at(row, 0);
    const int count = static_cast<int>(std::clamp<int64_t>(end_ - start, 0, 12));
#pragma unroll
    for (int w = 0; w < 6; ++w) {
      words[w] = 0;
      if (2 * w + 1 < count) words[w] = global_load<uint32_t>(start + 2 * w);
      if (2 * w + 1 == count) words[w] = global_load<uint16_t>(start + 2 * w);
    }
  }

  Matrix<const Half> source_;
  const Half* end_;
  uint32_t shift_;  // in elements
  uint32_t held_[Grid::kPasses][6];
};

// Writes out a tile that one warp has filled. The target's rows are whole, aligned chunks.
template <class Tile>
VOLTUR_DEVICE void store_tile(const Tile& tile, const Matrix<Half>& target) {
  using Grid = ChunkGrid<Tile, kWarpSize>;
  const Matrix<Half> share = Grid::share(target);
  Grid::for_each(tile, [&](int, int row, uint32_t offset) {
    if (share.holds(row, 0)) global_store(share.at(row, 0), shared_load<Chunk>(offset));
  });
}

// The same for any target, an element at a time, leaving out the tile's first rows or columns.
template <class Tile>
VOLTUR_DEVICE void store_elements(const Tile& tile, const Matrix<Half>& target, int first_row,
                                  int first_column) {
#pragma unroll 1
  for (int column = lane_index(); column < Tile::kColumns; column += kWarpSize) {
    if (column < first_column || column >= target.columns) continue;
#pragma unroll
    for (int row = 0; row < Tile::kRows; ++row) {
      if (row < first_row || row >= target.rows) continue;
      global_store(target.at(row, column), shared_load<Half>(tile.at(0, column, row, 0)));
    }
  }
}

// Fills a tile from any source, an element at a time, with zeros past its edges.
template <int kThreads, class Tile>
VOLTUR_DEVICE void load_elements(const Tile& tile, const Matrix<const Half>& source) {
#pragma unroll 4
  for (uint32_t i = thread_index() % kThreads; i < Tile::kRows * Tile::kColumns; i += kThreads) {
    const int row = i / Tile::kColumns, column = i % Tile::kColumns;
    shared_store(tile.at(row, column),
                 source.holds(row, column) ? global_load<Half>(source.at(row, column)) : Half{});
  }
}

}  // namespace voltur
