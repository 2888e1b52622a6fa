// What the norm handlers hand to the kernels.
#pragma once

#include "cuda/common/types.h"
#include "plan/norm.h"

namespace voltur {

// An array that is absent, or not wanted, is null.
struct NormArguments {
  Grouped<const void*> x;
  Grouped<const float*> scale;
  void* output;  // x's gradient in the backward pass
  int64_t rows;  // of one group
  int width;
  float eps;
  bool center;  // subtract the mean: a layer norm, not an RMS norm
};

struct NormForwardArguments : NormArguments {
  Grouped<const float*> offset;
};

struct NormBackwardArguments : NormArguments {
  Grouped<const void*> cotangent;
  float *scale_sums, *offset_sums;  // [group, partial_sums, width]
  int64_t groups;
  int partial_sums;
};

void launch_norm(const plan::NormPlan&, Dtype, const NormForwardArguments&, Stream);
void launch_norm_backward(const plan::NormPlan&, Dtype, const NormBackwardArguments&, Stream);

}  // namespace voltur
