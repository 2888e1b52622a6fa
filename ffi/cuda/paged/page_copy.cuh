// Brings a step of keys or values from their pages to a tile, in halves as a TileCopy does.
#pragma once

#include "bytes.cuh"
#include "cuda/common/rescale.cuh"
#include "cuda/common/tile_copy.cuh"
#include "cuda/paged/sequence.cuh"

namespace voltur {

using plan::kPageUnit;

// What is not copied becomes zeros. `Page` is the stored type.
template <class Tile, int kThreads, class Page>
class PageCopy {
  using Grid = ChunkGrid<Tile, kThreads>;
  static constexpr bool kBytes = sizeof(Page) == 1;
  using Held = Words<kBytes ? 2 : 4>;

 public:
  static constexpr bool kRescaled = !kBytes && !std::is_same_v<Page, typename Tile::Element>;
  static constexpr int kRuns = Tile::kRows / kPageUnit;

  // Each run of rows has `counts` slots to copy, from `slots` on. `head` points into slot 0.
  VOLTUR_DEVICE void fetch(const Tile& tile, const Page* head, int pitch, int columns,
                           const int64_t (&slots)[kRuns], const int (&counts)[kRuns]) {
    const uint32_t thread = unhoisted(thread_index());  // or each pass would keep an address
    const int own_row = thread / Grid::kRowChunks,
              column = thread % Grid::kRowChunks * kChunkHalves;
    head += own_row % kPageUnit * pitch + column;
    Grid::for_each(tile, [&](int pass, int first, uint32_t offset) {
      const bool second = kRuns > 1 && (Grid::kPassRows > kPageUnit ? own_row : first) >= kPageUnit;
      const Page* source =
          head + (second ? slots[kRuns - 1] : slots[0]) * pitch + first % kPageUnit * pitch;
      const bool valid = column < columns && own_row % kPageUnit + first % kPageUnit <
                                                 (second ? counts[kRuns - 1] : counts[0]);
      if constexpr (kBytes || kRescaled) {
        held_[pass] = valid ? global_load<Held>(source) : Held{};
      } else {
        transfers_[pass] = {};
        transfers_[pass].fetch(offset, source, valid);
      }
    });
  }

  // If rescaled: of this warp's share.
  VOLTUR_DEVICE float largest() const {
    float largest = 0;
#pragma unroll
    for (const Chunk& chunk : held_) largest = largest_finite<BFloat>(chunk, largest);
    return max_over_lanes(largest);
  }

  VOLTUR_DEVICE void land(const Tile& tile, float peak) const {
    Grid::for_each(tile, [&](int pass, int, uint32_t offset) {
      if constexpr (kBytes) {
        Chunk halves;
#pragma unroll
        for (int w = 0; w < 4; ++w)
          halves.word[w] = halves_of_bytes(held_[pass].word[w / 2], w % 2);
        shared_store(offset, halves);
      } else if constexpr (kRescaled) {
        Chunk chunk = held_[pass];
#pragma unroll
        for (uint32_t& word : chunk.word) word = unhoisted(word);  // or all stay widened
        shared_store(offset, rescaled(chunk, peak));
      } else {
        transfers_[pass].land(offset);
      }
    });
  }

 private:
  static_assert(kRuns <= 2);
  ChunkTransfer transfers_[Grid::kPasses];
  Held held_[Grid::kPasses] = {};
};

}  // namespace voltur
