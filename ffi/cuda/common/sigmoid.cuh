#pragma once

#include "cuda/common/numbers.cuh"

namespace voltur {

struct Activated {
  float value, slope;
};

// An exponential that overflows gives 1 / inf = 0, never NaN.
VOLTUR_DEVICE Activated sigmoid(float x) {
  const float value = fast_reciprocal(1 + fast_exp2(-kLog2E * x));
  return {value, fmaf(-value, value, value)};
}

// x sigmoid(u), from u and its slope.
VOLTUR_DEVICE Activated self_gated(float x, float u, float u_slope) {
  const Activated gate = sigmoid(u);
  return {x * gate.value, fmaf(x * gate.slope, u_slope, gate.value)};
}

}  // namespace voltur
