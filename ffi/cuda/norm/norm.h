// What the norm handler hands to the kernel.
#pragma once

#include "cuda/common/types.h"
#include "plan/norm.h"

namespace voltur {

struct NormArguments {
  const void* x;
  const float *scale, *offset;  // null if absent
  void* output;
  int64_t x_group_stride, scale_group_stride, offset_group_stride;
  int64_t rows;  // of one group
  int width;
  float eps;
  bool center;  // subtract the mean: a layer norm, not an RMS norm
};

void launch_norm(const plan::NormPlan& plan, Dtype dtype, const NormArguments& args, Stream stream);

}  // namespace voltur
