// Storage types, shared by handlers and kernels.
#pragma once

#include <cstdint>

namespace voltur {

// Code that only moves 16-bit numbers takes bfloat16 as Half too.
struct Half {
  uint16_t bits;
};

struct BFloat {
  uint16_t bits;
};

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t word[kCount];
};

using Chunk = Words<4>;

enum class Dtype { kBool, kFloat16, kBFloat16, kFloat32, kInt32, kInt8, kUInt8, kE4M3, kE5M2 };

// A small or rarely read operand, whose dtype is not worth a template instance.
struct AnyArray {
  const void* data;  // null if the operand is absent
  Dtype dtype;
};

// An operand, and the elements from one group's to the next: zero if the groups share it.
template <class Pointer>
struct Grouped {
  Pointer data;
  int64_t group_stride;
};

// Divides numbers below 2^31 by multiplying.
struct FastDivmod {
  uint32_t value = 1, multiplier = 1u << 31, shift = 31;

  FastDivmod() = default;
  explicit FastDivmod(int64_t divisor) : value(divisor) {
    while (uint64_t{1} << (shift - 31) < value) ++shift;
    multiplier = ((uint64_t{1} << shift) + value - 1) / value;
  }
};

using Stream = void*;

}  // namespace voltur
