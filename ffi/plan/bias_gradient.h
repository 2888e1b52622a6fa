// The grid of the kernel that sums attention's gradient over the axes that its bias lacks.
#pragma once

#include "plan/attention.h"

namespace voltur::plan {

// A warp has 32 x 32 scores, and takes the head dim 32 at a time.
struct BiasGradientTiles {
  static constexpr int kSide = 32;
  static constexpr int kQueries = 4 * kSide, kKeys = 2 * kSide;
  static constexpr int kThreads = kQueries * kKeys / kSide;
  // Queries, cotangents, keys, values, and a chunk per query.
  static constexpr int kStageBytes = 2 * (kQueries + kKeys) * kSide * 2 + kQueries * kChunkBytes;
};

// Of each axis, the part that goes to different blocks and the part that a block sums over.
struct BiasGradientPlan {
  int kept_batch, kept_heads, kept_query_tiles, key_tiles;
  int summed_batch, summed_heads;
  uint32_t terms;  // of one sum
  int splits;      // blocks that share a sum, each leaving a partial one
  Launch launch;
};

// With no `splits`, takes enough to fill any GPU. Their partial sums then stay under 32 MB a group.
inline BiasGradientPlan plan_bias_gradient(const AttentionProblem& problem, bool by_batch,
                                           bool by_head, bool by_query, int64_t splits = 0) {
  using Tiles = BiasGradientTiles;
  check_limits(problem);
  const int64_t query_tiles = divide_up(problem.queries, Tiles::kQueries);
  require_within("the number of query tiles", problem.batch * problem.heads * query_tiles, kMaxBlocks);
  BiasGradientPlan plan{};
  plan.kept_batch = by_batch ? problem.batch : 1;
  plan.kept_heads = by_head ? problem.heads : 1;
  plan.kept_query_tiles = by_query ? query_tiles : 1;
  plan.key_tiles = divide_up(problem.keys, Tiles::kKeys);
  plan.summed_batch = problem.batch / plan.kept_batch;
  plan.summed_heads = problem.heads / plan.kept_heads;
  plan.terms = plan.summed_batch * plan.summed_heads * (query_tiles / plan.kept_query_tiles);
  const int64_t tiles =
      int64_t{plan.kept_batch} * plan.kept_heads * plan.kept_query_tiles * plan.key_tiles;
  if (splits == 0) splits = std::clamp<int64_t>(800 / tiles, 1, divide_up(plan.terms, 4));
  require_within("the number of partial sums", splits, plan.terms);
  plan.splits = splits;
  plan.launch = checked({problem.groups * splits * tiles, Tiles::kThreads, 2 * Tiles::kStageBytes});
  return plan;
}

}  // namespace voltur::plan
