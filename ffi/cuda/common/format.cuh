// The number formats. Code that differs by format asks Format<T>, and so takes a new one unchanged.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "plan/tiles.h"
#include "primitives.cuh"

namespace voltur {

constexpr plan::Architecture kArchitecture{VOLTUR_ARCHITECTURE};
constexpr plan::CardTiles kCardTiles = plan::card_tiles(kArchitecture);
constexpr bool kHasBFloat = plan::has_bfloat16(kArchitecture);

// Each has:
//   kDtype;
//   MmaElement, the type that the tensor cores take in its place;
//   kFitsFp16, whether float16 holds its whole range.
// Floating-point formats have from_float(). Those of 16 bits also convert pairs, in one word.
template <class T>
struct Format;

template <>
struct Format<Half> {
  static constexpr Dtype kDtype = Dtype::kFloat16;
  using MmaElement = Half;
  static constexpr bool kFitsFp16 = true;
  static constexpr uint32_t kMinusInfinities = 0xfc00fc00;

  static VOLTUR_DEVICE Half from_float(float x) { return to_half(x); }
  static VOLTUR_DEVICE uint32_t pack(float low, float high) { return pack_fp16(low, high); }
  static VOLTUR_DEVICE void unpack(uint32_t pair, float& low, float& high) {
    unpack_fp16(pair, low, high);
  }
};

template <>
struct Format<BFloat> {
  static constexpr Dtype kDtype = Dtype::kBFloat16;
  using MmaElement = std::conditional_t<kHasBFloat, BFloat, Half>;
  static constexpr bool kFitsFp16 = false;
  static constexpr uint32_t kMinusInfinities = 0xff80ff80;

  static VOLTUR_DEVICE BFloat from_float(float x) { return {static_cast<uint16_t>(pack(x, x))}; }
  static VOLTUR_DEVICE uint32_t pack(float low, float high) {
    if constexpr (kHasBFloat) return pack_bf16(low, high);
    // Adds half a unit in the last place, and truncates. Unlike an integer sum, this keeps NaN.
    const auto raised = [](float x) {
      const float power = bit_cast<float>(bit_cast<uint32_t>(x) & 0xff800000);
      return bit_cast<uint32_t>(fmaf(power, 0x1p-8f, x));
    };
    return high_halves(raised(low), raised(high));
  }
  // Without bfloat16 hardware, pack() rounds a tie away from zero. Exact sums are often ties, and
  // would drift, so this first makes those that should round down slightly smaller.
  static VOLTUR_DEVICE float tie_to_even(float x) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return !kHasBFloat && (bits & 0x1ffff) == 0x8000 ? bit_cast<float>(bits - 1) : x;
  }
  static VOLTUR_DEVICE void unpack(uint32_t pair, float& low, float& high) {
    low = bit_cast<float>(pair << 16);
    high = bit_cast<float>(pair & 0xffff0000);
  }
};

template <>
struct Format<float> {
  static constexpr Dtype kDtype = Dtype::kFloat32;
  using MmaElement = Half;
  static constexpr bool kFitsFp16 = false;

  static VOLTUR_DEVICE float from_float(float x) { return x; }
};

template <>
struct Format<int8_t> {
  static constexpr Dtype kDtype = Dtype::kInt8;
  using MmaElement = Half;
  static constexpr bool kFitsFp16 = true;
};

template <class T>
using TensorElement = typename Format<T>::MmaElement;

// Whether it reaches the tensor cores as float16 times a power of two.
template <class T>
constexpr bool kIsRescaled = Format<TensorElement<T>>::kFitsFp16 && !Format<T>::kFitsFp16;

VOLTUR_DEVICE float to_float(float x) { return x; }
VOLTUR_DEVICE float to_float(BFloat x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

template <class T>
VOLTUR_DEVICE T from_float(float x) {
  return Format<T>::from_float(x);
}

template <class T>
VOLTUR_DEVICE uint32_t pack(float low, float high) {
  return Format<T>::pack(low, high);
}

template <class T>
VOLTUR_DEVICE void unpack(uint32_t pair, float& low, float& high) {
  Format<T>::unpack(pair, low, high);
}

// For launchers. Gives choose(a value of whichever of these types has the dtype).
template <class T, class... Others, class Choose>
auto dispatch_dtype(Dtype dtype, Choose choose) {
  if (dtype == Format<T>::kDtype) return choose(T{});
  if constexpr (sizeof...(Others) > 0) {
    return dispatch_dtype<Others...>(dtype, choose);
  } else {
    throw std::logic_error("no kernel was built for this dtype");
  }
}

// The same in a kernel, where the handler has checked the dtype.
template <class T, class... Others, class Use>
VOLTUR_DEVICE auto with_dtype(Dtype dtype, Use use) {
  if constexpr (sizeof...(Others) == 0) {
    return use(T{});
  } else {
    return dtype == Format<T>::kDtype ? use(T{}) : with_dtype<Others...>(dtype, use);
  }
}

}  // namespace voltur
