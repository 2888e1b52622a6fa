// Row-major matrices in shared memory, laid out to avoid bank conflicts.
//
// at(lane_row, lane_column, row, column) is the offset of element (lane_row + row, lane_column +
// column). The second pair should be constants once loops are unrolled, so that they end up in the
// instruction; they must have no bit in common with the first pair, except for rows in eights
// of a tile that is not folded.
#pragma once

#include "cuda/common/numbers.cuh"

namespace voltur {

// The 16-byte chunks of a row are permuted by the row's number, so that any eight consecutive rows
// hold a given column in different banks. If kFolded, so do four rows and the four 16 further on.
template <class T, int kRowCount, int kColumnCount, bool kFolded = false>
struct SwizzledTile {
  using Element = T;
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr uint32_t kPitch = kColumns * sizeof(T);
  static constexpr uint32_t kBytes = kRows * kPitch;
  static_assert(kPitch >= 16 && (kPitch & (kPitch - 1)) == 0);

  uint32_t base;

  VOLTUR_DEVICE uint32_t at(uint32_t lane_row, uint32_t lane_column, uint32_t row = 0,
                            uint32_t column = 0) const {
    const uint32_t fixed = swizzle(row, column);
    return base + (swizzle(lane_row, lane_column) ^ (fixed % 128)) + fixed / 128 * 128;
  }

  // The tile from this row on, a multiple of 8, or of 32 if it is folded.
  VOLTUR_DEVICE SwizzledTile from_row(uint32_t row) const { return {base + row * kPitch}; }

  // The tile from this column on, a multiple of 128 bytes.
  VOLTUR_DEVICE SwizzledTile from_column(uint32_t column) const {
    return {base + column * uint32_t{sizeof(T)}};
  }

 private:
  static VOLTUR_DEVICE uint32_t swizzle(uint32_t row, uint32_t column) {
    const uint32_t phase = (kFolded ? row ^ (row / 4 & 4) : row) % 8;
    const uint32_t turn = kPitch >= 128 ? phase : phase * kPitch / 128;
    return (row * kPitch + column * uint32_t{sizeof(T)}) ^ (turn * 16);
  }
};

// A wide tile has many swizzled addresses. Where copies pass through registers too, there are none
// left to keep them in.
template <class Tile>
VOLTUR_DEVICE uint32_t lane_for() {
  constexpr bool kScarce = Tile::kColumns > 64 && kArchitecture != plan::Architecture::kSm80;
  return (kScarce ? unhoisted(thread_index()) : thread_index()) % kWarpSize;
}

// For wmma, which computes its own addresses from a pitch.
template <class T, int kRowCount, int kColumnCount>
struct PaddedTile {
  using Element = T;
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr uint32_t kPitch = kColumns * sizeof(T) + 16;
  static constexpr uint32_t kBytes = kRows * kPitch;

  uint32_t base;

  VOLTUR_DEVICE uint32_t at(uint32_t lane_row, uint32_t lane_column, uint32_t row = 0,
                            uint32_t column = 0) const {
    return base + (lane_row + row) * kPitch + (lane_column + column) * uint32_t{sizeof(T)};
  }

  VOLTUR_DEVICE PaddedTile from_row(uint32_t row) const { return {base + row * kPitch}; }
};

}  // namespace voltur
