// The grid of a matmul of a few rows with int4 or int8 weights. A block takes 32 columns, and its
// warps take turns along the depth.
#pragma once

#include "plan/matmul.h"

namespace voltur::plan {

constexpr int kQuantizedColumns = 32, kQuantizedRows = 8, kQuantizedStep = 32;
constexpr int kMostQuantizedWarps = 16;

// A warp's turn is at most this many steps, which is four reads of weights for each lane.
constexpr int quantized_steps(int bits) { return 16 / bits; }
// Of kQuantizedRows rows each. Volta's accumulators leave registers for only one.
constexpr int most_quantized_tiles(Architecture architecture) {
  return architecture == Architecture::kSm70 ? 1 : 2;
}

struct QuantizedPlan {
  int tiles, row_blocks, column_blocks;
  Launch launch;
};

// Shared memory: each warp's sums.
inline QuantizedPlan plan_quantized(Architecture architecture, const MatmulProblem& problem,
                                    int bits) {
  problem.check_limits();
  if (problem.depth % kChunkElements != 0 || problem.columns % 4 != 0) {
    throw std::invalid_argument("the kernel takes a depth in eights, and columns in fours");
  }
  const int tiles = problem.rows <= kQuantizedRows ? 1 : most_quantized_tiles(architecture);
  const int row_blocks = divide_up(problem.rows, tiles * kQuantizedRows);
  const int column_blocks = divide_up(problem.columns, kQuantizedColumns);
  const int64_t blocks = block_count({problem.instances, row_blocks, column_blocks});
  const int warps =
      std::min<int64_t>(blocks >= 256 ? kMostQuantizedWarps / 2 : kMostQuantizedWarps,
                        divide_up(problem.depth, quantized_steps(bits) * kQuantizedStep));
  return {
      tiles, row_blocks, column_blocks,
      checked({blocks, warps * kWarpSize, warps * tiles * kQuantizedRows * kQuantizedColumns * 4})};
}

}  // namespace voltur::plan
