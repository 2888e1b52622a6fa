// The twin of ffi/cuda/arch/bytes.cuh for the CPU.
#pragma once

#include "primitives.cuh"

namespace voltur {

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = (selector & 4 ? high : low) >> selector % 4 * 8 & 255;
    result |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

inline uint32_t subtract_fp16(uint32_t pair, uint32_t other) {
  return pack_fp16(half_of(&pair, 0) - half_of(&other, 0), half_of(&pair, 1) - half_of(&other, 1));
}

inline uint32_t and_or(uint32_t word, uint32_t mask, uint32_t bits) { return (word & mask) | bits; }

}  // namespace voltur
