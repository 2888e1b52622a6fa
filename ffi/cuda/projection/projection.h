// What the projection handlers hand to the kernels.
#pragma once

#include "cuda/common/types.h"
#include "plan/projection.h"

namespace voltur {

// An operand, and the elements from one group's to the next: zero if the groups share it.
template <class Pointer>
struct Grouped {
  Pointer data;
  int64_t group_stride;
};

constexpr int kMaxMatrices = 2;

struct ProductArguments {
  Grouped<const Half*> x, weights[kMaxMatrices];
  Grouped<AnyArray> biases[kMaxMatrices], row_factors;
  int rows, depth, channels;
  int row_blocks;  // see plan::ProjectionPlan
  // The channels are cut into one or two parts of equal width, each an array of its own.
  Half* parts[2];
  int part_channels;
};

// The numbers are part of the calling convention.
enum class Activation { kSigmoid = 0, kSwish = 1, kGelu = 2, kRelu = 3 };

struct GatedArguments {
  ProductArguments product;  // matrix 0 projects and matrix 1 gates
  Activation activation;
};

void launch_gated(const plan::ProjectionPlan& plan, bool channel_major, const GatedArguments& args,
                  Stream stream);

}  // namespace voltur
