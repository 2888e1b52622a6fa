// float16 in software. No step makes a float32 subnormal, which XLA's threads flush to zero.
#pragma once

#include <cmath>
#include <cstring>

#include "cuda/common/types.h"

namespace voltur {

template <class T>
T read_bytes(const void* bytes) {
  T value;
  std::memcpy(static_cast<void*>(&value), bytes, sizeof(T));
  return value;
}

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return read_bytes<To>(&from);
}

inline float to_float(Half x) {
  const uint32_t magnitude = x.bits & 0x7fff, sign = uint32_t{x.bits} >> 15 << 31;
  if (magnitude < 0x400) return bit_cast<float>(bit_cast<uint32_t>(magnitude * 0x1p-24f) | sign);
  const uint32_t exponent_shift = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  return bit_cast<float>(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

inline Half to_half(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x) & 0x7fffffff;
  uint32_t magnitude = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  if (std::isnan(x)) {
    magnitude = 0x7fff;
  } else if (std::fabs(x) >= 65520) {
    magnitude = 0x7c00;
  } else if (std::fabs(x) < 0x1p-14f) {
    magnitude = static_cast<uint32_t>(std::lrint(std::fabs(x) * 0x1p24f));
  }
  return {static_cast<uint16_t>(bit_cast<uint32_t>(x) >> 31 << 15 | magnitude)};
}

// The index-th float16 of some registers.
inline float half_of(const uint32_t* words, int index) {
  return to_float(Half{static_cast<uint16_t>(words[index / 2] >> index % 2 * 16)});
}

}  // namespace voltur
