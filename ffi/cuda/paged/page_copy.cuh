// Brings a step of keys or values from their pages to a tile, in two phases as a TileCopy does.
#pragma once

#include "cuda/attention/float32.cuh"
#include "cuda/common/byte_format.cuh"
#include "cuda/paged/sequence.cuh"
#include "cuda/scaling/amax.cuh"

namespace voltur {

using plan::kPageMultiple;

// What is not copied becomes zeros. `Page` is the stored type.
template <class Tile, int kThreads, class Page>
class PageCopy {
  using Grid = ChunkGrid<Tile, kThreads>;
  static constexpr bool kBytes = sizeof(Page) == 1;
  using Held = Words<kBytes ? 2 : 4>;

 public:
  static constexpr bool kRescaled = kIsRescaled<Page>;
  static constexpr int kRuns = Tile::kRows / kPageMultiple;

  // Each run of rows lies from `slots` on, and `rows` has a bit for each one to copy.
  // `head` points into slot 0.
  VOLTUR_DEVICE void fetch(const Tile& tile, const Page* head, int pitch, int columns,
                           const int64_t (&slots)[kRuns], uint32_t rows) {
    const uint32_t thread = unhoisted(thread_index());  // or each pass would keep an address
    const int own_row = thread / Grid::kRowChunks,
              column = thread % Grid::kRowChunks * kChunkElements;
    head += own_row % kPageMultiple * pitch + column;
    rows = column < columns ? rows >> own_row : 0;
    Grid::for_each(tile, [&](int pass, int first, uint32_t offset) {
      const bool second =
          kRuns > 1 && (Grid::kPassRows > kPageMultiple ? own_row : first) >= kPageMultiple;
      const Page* source =
          head + (second ? slots[kRuns - 1] : slots[0]) * pitch + first % kPageMultiple * pitch;
      fetch_chunk(pass, offset, source, rows >> first & 1);
    });
  }

  // The same by one warp, whose lane n holds the slot of row n, or a negative number for none.
  VOLTUR_DEVICE void gather(const Tile& tile, const Page* head, int pitch, int columns, int slot) {
    Grid::for_each(tile, [&](int pass, int first, uint32_t offset) {
      const int own = shuffle(slot, first + Grid::row());
      fetch_chunk(pass, offset, head + int64_t{own} * pitch + Grid::column(),
                  own >= 0 && int(Grid::column()) < columns);
    });
  }

  // A rescaled row's amax goes to `amaxes` + 4 * its number, as half of a KeyAmaxes.
  VOLTUR_DEVICE void commit(const Tile& tile, uint32_t amaxes, Dtype dtype) const {
    if constexpr (kBytes) {
      if (dtype == Dtype::kInt8) return commit_bytes<Dtype::kInt8>(tile);
      return dtype == Dtype::kE4M3 ? commit_bytes<Dtype::kE4M3>(tile)
                                   : commit_bytes<Dtype::kE5M2>(tile);
    } else {
      Grid::for_each(tile, [&](int pass, int first, uint32_t offset) {
        if constexpr (kRescaled) {
          const float amax = row_amax(held_[pass], Grid::kRowChunks);
          shared_store(offset, rescaled(held_[pass], amax));
          if (Grid::column() == 0) {
            shared_store(amaxes + 4 * (Grid::row() + first),
                         uint16_t(bit_cast<uint32_t>(amax) >> 16));
          }
        } else {
          transfers_[pass].commit(offset);
        }
      });
    }
  }

 private:
  static_assert(kRuns <= 2);

  VOLTUR_DEVICE void fetch_chunk(int pass, uint32_t offset, const Page* source, bool valid) {
    if constexpr (kBytes || kRescaled) {
      held_[pass] = valid ? global_load<Held>(source) : Held{};
    } else {
      transfers_[pass] = {};
      transfers_[pass].fetch(offset, source, valid);
    }
  }

  template <Dtype kDtype>
  VOLTUR_DEVICE void commit_bytes(const Tile& tile) const {
    Grid::for_each(tile, [&](int pass, int, uint32_t offset) {
      Chunk fp16;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        fp16.word[w] = fp16_of_bytes<kDtype>(held_[pass].word[w / 2], w % 2);
      }
      shared_store(offset, fp16);
    });
  }

  ChunkTransfer transfers_[Grid::kPasses];
  Held held_[Grid::kPasses] = {};
};

// A step of float32 would not fit in registers, so commit() reads it, a part at a time.
template <class Tile, int kThreads>
class PageCopy<Tile, kThreads, float> {
  using Grid = ChunkGrid<Tile, kThreads>;

 public:
  static constexpr bool kRescaled = true;
  static constexpr int kRuns = 1;

  VOLTUR_DEVICE void fetch(const Tile&, const float* head, int pitch, int columns,
                           const int64_t (&slots)[kRuns], uint32_t rows) {
    source_ = Grid::share_afresh(Matrix<const float>{head + slots[0] * pitch, pitch, 0, columns});
    rows_ = source_.columns > 0 ? rows >> Grid::row() : 0;
  }

  VOLTUR_DEVICE void commit(const Tile& tile, uint32_t amaxes, Dtype) const {
    constexpr int kBatch = std::min(Grid::kPasses, 4);
    static_assert(Tile::kRows == kPageMultiple && Tile::kRows % (kBatch * Grid::kPassRows) == 0);
#pragma unroll 1
    for (int first = 0; first < Tile::kRows; first += kBatch * Grid::kPassRows) {
      Eight<float> held[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * Grid::kPassRows;
        if (rows_ >> row & 1) held[i] = Eight<float>::load(source_.at(row, 0));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * Grid::kPassRows + Grid::row();
        const float amax = held[i].amax(Grid::kRowChunks);
        shared_store(tile.at(row, Grid::column()), held[i].in_fp16(amax));
        if (Grid::column() == 0) {
          shared_store(amaxes + 4 * row, uint16_t(bit_cast<uint32_t>(amax) >> 16));
        }
      }
    }
  }

 private:
  Matrix<const float> source_;
  uint32_t rows_;
};

}  // namespace voltur
