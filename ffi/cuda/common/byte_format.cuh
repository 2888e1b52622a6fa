// The formats of one byte: int8, and the two FP8, for which these cards have no instructions.
// Kernels move all three as int8_t, and tell them apart as they run.
#pragma once

#include "bytes.cuh"
#include "cuda/common/numbers.cuh"

namespace voltur {

constexpr bool is_byte(Dtype dtype) {
  return dtype == Dtype::kInt8 || dtype == Dtype::kE4M3 || dtype == Dtype::kE5M2;
}
// What a kernel moves it as.
constexpr Dtype moved_as(Dtype dtype) { return is_byte(dtype) ? Dtype::kInt8 : dtype; }

// Two of a word's four bytes as float16, over byte_unit().
template <Dtype kDtype>
VOLTUR_DEVICE uint32_t fp16_of_bytes(uint32_t word, int pair) {
  if constexpr (kDtype == Dtype::kInt8) {
    // Under the exponent of 1024, x + 128 reads as x + 1152.
    return subtract_fp16(permute_bytes(word ^ 0x80808080, 0x64646464, pair ? 0x4342 : 0x4140),
                         0x64806480);
  } else if constexpr (kDtype == Dtype::kE5M2) {
    return permute_bytes(word, 0, pair ? 0x3424 : 0x1404);
  } else {
    // The exponent gains a leading zero. Only NaN's code carries into that, which keeps it NaN.
    const uint32_t bits = permute_bytes(word, 0, pair ? 0xb3a2 : 0x9180) << 7 & 0xbf80bf80;
    return and_or(bits + 0x00800080, 0x40004000, bits);
  }
}

// e4m3's exponent has a bias of 7, and float16's one of 15.
VOLTUR_DEVICE float byte_unit(Dtype dtype) { return dtype == Dtype::kE4M3 ? 256 : 1; }

// Rounds to nearest even, and saturates. int8 stays within +-127, and takes NaN as zero.
VOLTUR_DEVICE uint8_t to_byte(Dtype dtype, float x) {
  if (dtype == Dtype::kInt8) {
    return x == x ? static_cast<int>(fminf(fmaxf(rintf(x), -127), 127)) : 0;
  }
  if (x != x) return 0x7f;
  const bool is_e4m3 = dtype == Dtype::kE4M3;
  const int mantissa = is_e4m3 ? 3 : 2, least_exponent = is_e4m3 ? 127 - 6 : 127 - 14;
  const float size = fminf(fabsf(x), is_e4m3 ? 448 : 57344);
  const int exponent = std::max<int>(bit_cast<uint32_t>(size) >> 23, least_exponent);
  // This counts the leading one too, so it carries into the exponent as it should.
  const int steps = rintf(size * bit_cast<float>((2 * 127 + mantissa - exponent) << 23));
  return (bit_cast<uint32_t>(x) >> 31 << 7) | (((exponent - least_exponent) << mantissa) + steps);
}

}  // namespace voltur
