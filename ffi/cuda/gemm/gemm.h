// What the projection handlers hand to the kernels.
#pragma once

#include "cuda/common/types.h"
#include "plan/gemm.h"

namespace voltur {

constexpr int kMaxMatrices = 2;

struct GemmArguments {
  Grouped<const Half*> x, weights[kMaxMatrices];
  Grouped<AnyArray> biases[kMaxMatrices], row_factors;
  // Where bfloat16 comes as float16, a sum is multiplied by its row's scale and by its channel's.
  Grouped<const float*> row_scales, channel_scales;  // the second is [matrix, padded channels]
  int rows, depth, channels;
  int row_blocks;  // see plan::GemmPlan
  // With one matrix, each span of this many channels, whole tiles, has its own row factors.
  int span = 0;
};

// The channels are cut into one or two parts of equal width, each an array of its own.
struct ResultParts {
  Half* parts[2];
  int channels;  // of one
};

// The numbers are part of the calling convention.
enum class Activation { kSigmoid = 0, kSwish = 1, kGelu = 2, kRelu = 3 };

struct GatedArguments {
  GemmArguments gemm;  // matrix 0 projects and matrix 1 gates
  Activation activation;
  Dtype dtype;
};

struct GatedForwardArguments : GatedArguments {
  ResultParts results;
};

// Channels are padded as the weights' are.
struct GatedBackwardArguments : GatedArguments {
  Grouped<const Half*> cotangent;
  Half* gradients;   // of the two GEMMs: [group, rows, matrix, channels]
  float* bias_sums;  // [group, partial_sums, matrix, channels], or null
  int partial_sums;
};

struct UpdateArguments {
  GemmArguments gemm;
  Grouped<const Half*> residual;  // like the output, or null
  Half* output;
  Dtype dtype;
};

// The weights are w_phi and then w_v, each padded to whole tiles.
struct MorphoArguments {
  GemmArguments gemm;
  Grouped<const float*> gates;
  Half *queries, *keys, *values;
  int cube_width, value_width;
  Dtype dtype;
};

void launch_morpho(const plan::GemmPlan&, const MorphoArguments&, Stream);
void launch_update(const plan::GemmPlan&, const UpdateArguments&, Stream);
void launch_gated(const plan::GemmPlan&, bool channel_major, const GatedForwardArguments&, Stream);
void launch_gated_backward(const plan::GemmPlan&, const GatedBackwardArguments&, Stream);

}  // namespace voltur
