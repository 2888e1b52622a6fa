// 16 bytes of a row of any length and alignment.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/mhc/mhc.h"

namespace voltur {

template <class T>
struct Run {
  static constexpr int kCount = sizeof(Chunk) / sizeof(T);
  Chunk bits{};

  // `left` elements of the row remain, and it is `whole` if all rows are whole chunks.
  VOLTUR_DEVICE void read(const T* at, int left, bool whole) {
    if (whole) {
      bits = global_load<Chunk>(at);
      return;
    }
    Vector<T, kCount> elements{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < left) elements.element[i] = global_load<T>(at + i);
    }
    bits = bit_cast<Chunk>(elements);
  }

  VOLTUR_DEVICE void widen(float (&values)[kCount]) const {
    if constexpr (sizeof(T) == 2) {
      unpack<T>(bits, values);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = bit_cast<float>(bits.word[i]);
    }
  }

  static VOLTUR_DEVICE void write(T* at, int left, bool whole, const float (&values)[kCount]) {
    if (whole) return global_store(at, round_to<T>(values));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < left) global_store(at + i, from_float<T>(values[i]));
    }
  }
};

template <class T, class Pointee>
VOLTUR_DEVICE const T* in_group(const Grouped<const Pointee*>& array, int group) {
  return static_cast<const T*>(array.data) + group * array.group_stride;
}

template <class T>
bool has_whole_tokens(const Streams& streams) {
  return streams.count * streams.width % Run<T>::kCount == 0;
}

}  // namespace voltur
