// The thin tile of cuda/arch/mma_thin.cuh on Volta's mma.m8n8k4. The instruction's four products
// take different depths, so an element is the sum of four lanes' parts.
#pragma once

#include "tile.cuh"

namespace voltur {

struct ThinTile {
  static constexpr int kLaneQuads = 2, kLaneRows = 4;
  float at[kLaneQuads][4][kLaneRows];

  static VOLTUR_DEVICE uint32_t quad(int q) {
    return lane_index() / 16 * 4 + 2 * q + lane_index() % 2;
  }
  static VOLTUR_DEVICE uint32_t row(int r) { return r / 2 * 4 + (lane_index() & 2) + r % 2; }

  static VOLTUR_DEVICE uint32_t operand_index() { return lane_index() / 16 * 4 + lane_index() % 4; }
  static VOLTUR_DEVICE uint32_t operand_part() { return lane_index() / 4 % 4; }

  VOLTUR_DEVICE void mma(const Chunk (&weights)[4], const Chunk& x) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float sums[8];
#pragma unroll
      for (int s = 0; s < 8; ++s) sums[s] = at[s / 2 % 2][c][s / 4 * 2 + s % 2];
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
        mma_8x8x4<false>(sums, {weights[c].word[w], weights[c].word[w + 1]},
                         {x.word[w], x.word[w + 1]});
      }
#pragma unroll
      for (int s = 0; s < 8; ++s) at[s / 2 % 2][c][s / 4 * 2 + s % 2] = sums[s];
    }
  }

  static VOLTUR_DEVICE float total(float own) {
    own += shuffle_xor(own, 4);
    return own + shuffle_xor(own, 8);
  }
  static VOLTUR_DEVICE bool is_owner() { return operand_part() == 0; }
};

}  // namespace voltur
