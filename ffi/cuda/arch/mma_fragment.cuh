// 16 x 16 fragments on mma.sync and ldmatrix, for Turing and Ampere.
#pragma once

#include "cuda/common/shared_tile.cuh"

namespace voltur {

template <int kRows, int kColumns>
using FragmentTile = SwizzledTile<Half, kRows, kColumns>;

struct Fragment {
  float slot[8];
};

// Tells where in its fragment each of a lane's slots lies.
class FragmentLayout {
 public:
  static constexpr int kScratchBytes = 0;

  VOLTUR_DEVICE explicit FragmentLayout(uint32_t) : lane_(lane_index()) {}
  VOLTUR_DEVICE uint32_t row(int slot) const { return lane_ / 4 + slot / 2 % 2 * 8; }
  VOLTUR_DEVICE uint32_t column(int slot) const { return lane_ % 4 * 2 + slot / 4 * 8 + slot % 2; }

  // A copy whose addresses are not hoisted out of loops.
  VOLTUR_DEVICE FragmentLayout afresh() const {
    FragmentLayout copy(0);
    copy.lane_ = unhoisted(thread_index()) % kWarpSize;
    return copy;
  }

  // The fragment with the slots that mma.sync gives each lane, as it has here already.
  VOLTUR_DEVICE Fragment in_mma_order(const Fragment& fragment, uint32_t) const { return fragment; }

  // Calls body(put). put(fragment, tile, warp_column, first_column) rounds a fragment into the
  // first 16 rows of a tile.
  template <class T, class Body>
  VOLTUR_DEVICE void store(Body body) const {
    body([](const Fragment& fragment, const auto& tile, uint32_t warp_column, int first_column) {
      const uint32_t lane = unhoisted(thread_index()) % kWarpSize;
#pragma unroll
      for (int s = 0; s < 8; s += 2) {
        shared_store(
            tile.at(lane / 4, warp_column + lane % 4 * 2, s / 2 % 2 * 8, first_column + s / 4 * 8),
            pack<T>(fragment.slot[s], fragment.slot[s + 1]));
      }
    });
  }

 private:
  uint32_t lane_;
};

// The operand whose first element is tile[row, warp_column + column], or its transpose.
// warp_column, which need not be a constant, has no bit in common with column.
template <bool kLeft, bool kTransposed, class Tile>
VOLTUR_DEVICE Chunk load_fragment(const Tile& tile, int row, uint32_t warp_column, int column) {
  // ldmatrix must deliver a left operand's squares down first, and a right one's along the depth.
  const uint32_t first = lane_index() & 8;
  const uint32_t second = lane_index() / 16 * 8;
  const uint32_t lane_row = lane_index() % 8 + (kTransposed ? second : first);
  const uint32_t lane_column = warp_column + (kTransposed ? first : second);
  return load_matrices<4, kLeft == kTransposed>(tile.at(lane_row, lane_column, row, column));
}

using OperandFragment = Chunk;

// A packed fragment is 256 numbers in global memory, in plan::fragment_order(). A lane gives the
// address that lies this far in.
VOLTUR_DEVICE uint32_t packed_fragment_start() { return lane_index() * kChunkElements; }

template <bool kLeft>
VOLTUR_DEVICE OperandFragment load_packed_fragment(const Half* start) {
  return global_load<Chunk>(start);
}

template <class T, bool kTransposed, bool kRightTransposed = kTransposed>
VOLTUR_DEVICE void mma_fragments(Fragment& sum, const OperandFragment& left,
                                 const OperandFragment& right) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float c[4];
#pragma unroll
    for (int s = 0; s < 4; ++s) c[s] = sum.slot[4 * half + s];
    mma_k16<T>(c, left.word, {right.word[2 * half], right.word[2 * half + 1]});
#pragma unroll
    for (int s = 0; s < 4; ++s) sum.slot[4 * half + s] = c[s];
  }
}

}  // namespace voltur
