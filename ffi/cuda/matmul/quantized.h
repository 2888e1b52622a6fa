// What the quantised matmul's handler hands to its kernel. docs/serving.md has the stored form.
#pragma once

#include "cuda/common/types.h"
#include "plan/quantized.h"

namespace voltur {

struct QuantizedArguments {
  Grouped<const Half*> x;            // [rows, depth]
  Grouped<const float*> row_scales;  // which the result is multiplied by, or null
  Grouped<const uint32_t*> packed;
  Grouped<const float*> scales;
  Grouped<const uint8_t*> zero_points;
  void* result;
  Dtype dtype;
  int rows, depth, columns, bits, warps;
  int group_shift;  // from a depth to its row of the scales
  FastDivmod row_blocks, column_blocks;
};

void launch_quantized_matmul(const plan::QuantizedPlan&, const QuantizedArguments&, Stream);

}  // namespace voltur
