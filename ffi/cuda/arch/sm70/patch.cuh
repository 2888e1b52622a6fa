// 16 x 16 patches on wmma. Its register layout differs between cards, so none is assumed.
#pragma once

#include "cuda/common/shared_tile.cuh"

namespace voltur {

template <int kRows, int kColumns>
using PatchTile = PaddedTile<Half, kRows, kColumns>;

struct Patch {
  float slot[8];
};

// Tells where in its patch each of a lane's slots lies, by loading a table of indices as a patch.
class PatchLayout {
 public:
  static constexpr int kScratchBytes = 16 * 16 * 4;

  // `scratch` is the warp's own, and free again afterwards.
  VOLTUR_DEVICE explicit PatchLayout(uint32_t scratch) {
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      const uint32_t index = lane_index() + kWarpSize * s;
      shared_store(scratch + 4 * index, index);
    }
    sync_warp();
    Patch indices;
    wmma_load_sums(indices.slot, scratch, 16);
    sync_warp();
#pragma unroll
    for (int s = 0; s < 8; ++s) index_[s] = bit_cast<uint32_t>(indices.slot[s]);
  }

  VOLTUR_DEVICE uint32_t row(int slot) const { return index_[slot] / 16; }
  VOLTUR_DEVICE uint32_t column(int slot) const { return index_[slot] % 16; }

  // A copy whose addresses are not hoisted out of loops.
  VOLTUR_DEVICE PatchLayout afresh() const {
    PatchLayout copy = *this;
#pragma unroll
    for (uint32_t& index : copy.index_) index = unhoisted(index) % 256;
    return copy;
  }

  // Rounds a patch into the first 16 rows of a tile.
  template <class T, class Tile>
  VOLTUR_DEVICE void store(const Patch& patch, const Tile& tile, uint32_t warp_column,
                           int first_column) const {
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      const uint32_t index = unhoisted(index_[s]);
      shared_store(tile.at(index / 16, warp_column + index % 16, 0, first_column),
                   from_float<T>(patch.slot[s]));
    }
  }

 private:
  uint32_t index_[8];
};

using PatchOperand = WmmaOperand;

// The operand whose first element is tile[row, warp_column + column], or its transpose.
template <bool kLeft, bool kTransposed, class Tile>
VOLTUR_DEVICE PatchOperand load_patch(const Tile& tile, int row, uint32_t warp_column, int column) {
  return wmma_load<kLeft, !kTransposed>(tile.at(0, warp_column, row, column), Tile::kPitch / 2);
}

// A packed patch is 256 numbers in global memory, in plan::patch_order().
VOLTUR_DEVICE uint32_t packed_patch_start() { return 0; }

template <bool kLeft>
VOLTUR_DEVICE PatchOperand load_packed_patch(const Half* patch) {
  return wmma_load_global<kLeft>(patch);
}

template <class T, bool kTransposed>
VOLTUR_DEVICE void multiply_patches(Patch& sum, const PatchOperand& left,
                                    const PatchOperand& right) {
  static_assert(std::is_same_v<T, Half>);
  wmma_multiply<!kTransposed>(sum.slot, left, right);
}

}  // namespace voltur
