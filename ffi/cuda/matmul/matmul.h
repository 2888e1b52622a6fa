// What the general matmul's handlers hand to the kernels; see plan/matmul.h.
#pragma once

#include "cuda/common/types.h"
#include "plan/matmul.h"

namespace voltur {

// bfloat16 or float32. Memory is [group, outer, rows, inner, depth], where outer and inner together
// are the batch. If it is transposed, the rows and the depth change places.
struct MatmulOperand {
  Grouped<AnyArray> array;
  int64_t outer_stride;
  FastDivmod inner, batch;
  int rows, depth;
  bool transposed;
};

struct Matmul {
  MatmulOperand left, right;
  // [instance, rows, columns padded to 8], bfloat16 or float32.
  void* result;
  Dtype dtype;
};

// A row in float16 is the true one over a power of two, its scale. The word holds that scale as a
// float32, or zero for a row of zeros. Its sign marks a lossy row: one with a number so small that
// float16 lost digits of it. Under a norm's scale, its low byte is the exponent of the least
// magnitude.
struct RowScale {
  uint32_t word;
};

// An operand's scales, [group, batch, its rows padded to `step`].
struct RowScales {
  Grouped<const RowScale*> table;
  int rows;
};

enum class Scaling {
  kByAmax,  // for float32 sums
  kByNorm,  // so that the sums fit float16 too
  kPacked,  // by amax, as the shallow kernel reads its right operand
};

struct ScaleArguments {
  MatmulOperand operand;
  Scaling scaling;
  Half* fp16;  // [instance, padded rows, padded depth]
  RowScale* scales;
  int padded_rows, padded_depth;
  int row_octets_log2, k_octets;
  FastDivmod row_blocks;
};

// The product is [instance, rows padded to 8, columns padded to 8]. If it is float32, it is the
// result too, and only its lossy rows and columns change.
struct RestoreArguments : Matmul {
  Grouped<AnyArray> product;
  RowScales left_scales, right_scales;
  FastDivmod column_tiles, row_strips;
  int instances;
};

struct ShallowArguments : Matmul {
  Grouped<const Half*> packed;
  RowScales right_scales;
  int k_tiles, n_tiles, warps;
  FastDivmod row_blocks, column_blocks;
};

// The result has the splits as an axis before the rows.
struct StreamingArguments : Matmul {
  FastDivmod row_blocks, column_blocks, splits;
  int split_depth;
};

void launch_matmul_scale(const plan::Launch&, const ScaleArguments&, Stream);
void launch_matmul_restore(const plan::Launch&, const RestoreArguments&, Stream);
void launch_matmul_shallow(const plan::Launch&, const ShallowArguments&, Stream);
void launch_matmul_streaming(const plan::Launch&, const StreamingArguments&, Stream);

}  // namespace voltur
