// What the resident-A handlers hand to the kernels.
#pragma once

#include "cuda/common/types.h"
#include "plan/resident_a.h"

namespace voltur {

// A linear layer as Python packs it; see plan::fragment_order().
struct PackedLayer {
  Grouped<const Half*> weights;
  // A bias for each channel. Where bfloat16 comes as float16, a scale for each one's sums follows.
  Grouped<const float*> terms;
  int n_tiles, k_tiles;
};

struct ResidentAArguments {
  Grouped<const Half*> x;         // [rows, depth]
  Grouped<const Half*> residual;  // [rows, width], or null
  Grouped<AnyArray> mask;         // [rows]; a row of zero gives only its residual
  Half* output;                   // [group, rows, width]
  int rows, depth, width;
  float eps;
  Dtype dtype;
  int m_tiles, n_warps;  // see plan::ResidentAPlan
  FastDivmod row_blocks;
};

// The N tiles fill the output, then as many the second output if there is one, and then one the
// side output if there is one. A gated N tile is a fragment of values and a fragment of their
// gates, and gated outputs are [group, width, rows].
struct LinearArguments : ResidentAArguments {
  PackedLayer layer;
  Half* second_output;
  Half* side_output;               // [group, side_width, rows]
  int output_n_tiles, side_width;  // the first is that of one output
  bool normalise, gated;
  // Where bfloat16 is rescaled, one side of the layer may be float16. The side output never is.
  bool fp16_x, fp16_output;
};

struct TransitionArguments : ResidentAArguments {
  PackedLayer first, second;
  bool gated;  // value * swish(gate), with N tiles as above; else ReLU
};

struct TriangleOutputArguments : ResidentAArguments {
  Grouped<AnyArray> product;             // [product_width, rows], float32 or x's dtype
  Grouped<const float*> product_scales;  // one for each of its channels, or null
  int product_width;
  PackedLayer projection, gate;
};

void launch_linear(const plan::Launch&, const LinearArguments&, Stream);
void launch_transition(const plan::Launch&, const TransitionArguments&, Stream);
void launch_triangle_output(const plan::Launch&, const TriangleOutputArguments&, Stream);

}  // namespace voltur
