// The thin tile on Turing's and Ampere's mma.sync: 8 rows of x times 32 x 32 weights, both straight
// from registers. The weights are the left operand, so that no row of the instruction is wasted.
#pragma once

#include "tile.cuh"

namespace voltur {

// Columns come in eight quads. at[q][c][r] is column c of quad(q), for row(r) of x.
struct ThinTile {
  static constexpr int kLaneQuads = 1, kLaneRows = 2;
  float at[kLaneQuads][4][kLaneRows];

  static VOLTUR_DEVICE uint32_t quad(int) { return lane_index() / 4; }
  static VOLTUR_DEVICE uint32_t row(int r) { return lane_index() % 4 * 2 + r; }

  // A lane brings this quad of weights and this row of x, at the 8 depths of this part of the 32.
  static VOLTUR_DEVICE uint32_t operand_index() { return lane_index() / 4; }
  static VOLTUR_DEVICE uint32_t operand_part() { return lane_index() % 4; }

  VOLTUR_DEVICE void mma(const Chunk (&weights)[4], const Chunk& x) {
#pragma unroll
    for (int c = 0; c < 4; c += 2) {
      const uint32_t *upper = weights[c].word, *lower = weights[c + 1].word;
      float sums[] = {at[0][c][0], at[0][c][1], at[0][c + 1][0], at[0][c + 1][1]};
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
        mma_k16<Half>(sums, {upper[w], lower[w], upper[w + 1], lower[w + 1]},
                      {x.word[w], x.word[w + 1]});
      }
#pragma unroll
      for (int s = 0; s < 4; ++s) at[0][c + s / 2][s % 2] = sums[s];
    }
  }

  // The whole of an element. Every lane must call this, and those that are owners get it.
  static VOLTUR_DEVICE float total(float own) { return own; }
  static VOLTUR_DEVICE bool is_owner() { return true; }
};

}  // namespace voltur
