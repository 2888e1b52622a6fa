// How bfloat16 reaches tensor cores that lack it. Numbers that meet in a sum share a peak, a power
// of two above all their finite magnitudes, and become the float16 of x * kHalfPeak / peak. That is
// exact down to 2^-32 of the peak.
#pragma once

#include "cuda/common/numbers.cuh"

namespace voltur {

using plan::kHalfPeak;

template <class T>
VOLTUR_DEVICE float largest_finite(const Chunk& chunk, float largest) {
  float values[kChunkHalves];
  unpack<T>(chunk, values);
  // x * 0 + x is NaN for an infinity too, and fmaxf passes over NaN.
#pragma unroll
  for (float x : values) largest = fmaxf(largest, fabsf(fmaf(x, 0, x)));
  return largest;
}

VOLTUR_DEVICE float peak_above(float largest) {
  if (largest == 0) return 1;
  const float power = bit_cast<float>(bit_cast<uint32_t>(largest) & 0x7f800000);
  return 2 * fminf(fmaxf(power, 0x1p-100f), 0x1p126f);
}

VOLTUR_DEVICE Chunk rescaled(Chunk chunk, float peak) {
  // The reciprocal of a power of two, by its exponent.
  const float factor = bit_cast<float>(((2 * 127u + 15) << 23) - bit_cast<uint32_t>(peak));
  float values[kChunkHalves];
  unpack<BFloat>(chunk, values);
#pragma unroll
  for (float& x : values) x *= factor;
  return bit_cast<Chunk>(round_to<Half>(values));
}

// A warp converts a tile of its own in place. Gives the peak.
template <class Tile>
VOLTUR_DEVICE float rescale_tile(const Tile& tile) {
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll 2
    for (uint32_t at = 0; at < Tile::kBytes; at += kWarpSize * sizeof(Chunk)) {
      visit(tile.base + at + lane_index() * uint32_t{sizeof(Chunk)});
    }
  };
  float largest = 0;
  for_each_chunk(
      [&](uint32_t at) { largest = largest_finite<BFloat>(shared_load<Chunk>(at), largest); });
  const float peak = peak_above(max_over_lanes(largest));
  for_each_chunk([&](uint32_t at) { shared_store(at, rescaled(shared_load<Chunk>(at), peak)); });
  sync_warp();
  return peak;
}

}  // namespace voltur
