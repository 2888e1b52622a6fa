// Joins the splits of a query's keys: each one's output weighs as much as its softmax's
// denominator.
#include "cuda/common/numbers.cuh"
#include "cuda/paged/results.cuh"

namespace voltur {

VOLTUR_KERNEL(plan::kMaxCombineWarps* kWarpSize, 1)
paged_combine_kernel(const CombineArguments args) {
  using Four = Vector<float, 4>;
  uint32_t group = block_index();
  const int64_t query = divmod(group, args.queries);
  const int dim = args.value_dim, warp = warp_index();
  const float* partial =
      args.partial.data + group * args.partial.group_stride + query * args.splits * dim;
  const auto statistics = [&](int split) {
    return global_load<RowStatistics>(args.statistics.data + group * args.statistics.group_stride +
                                      2 * (query * args.splits + split));
  };

  RowStatistics all{kLowest, 0};
#pragma unroll 8
  for (int split = lane_index(); split < args.splits; split += kWarpSize)
    all.row_max = fmaxf(all.row_max, statistics(split).row_max);
  const float row_max = all.row_max = max_over_lanes(all.row_max);
  const auto weight = [&](int split) {
    const RowStatistics own = statistics(split);
    return own.row_sum <= 0 ? 0 : own.row_sum * fast_exp2((own.row_max - row_max) * kLog2E);
  };
#pragma unroll 8
  for (int split = lane_index(); split < args.splits; split += kWarpSize)
    all.row_sum += weight(split);
  all.row_sum = sum_over_lanes(all.row_sum, kWarpSize);
  const bool padding = statistics(0).row_sum < 0;
  const float factor = close_row(
      all, padding ? -kInfinity : entry(args.results.sinks, group, query % args.heads, -kInfinity));

  for (int column = 4 * lane_index(); column < dim; column += 4 * kWarpSize) {
    Four sums{};
#pragma unroll 8
    for (int split = warp; split < args.splits; split += args.warps) {
      const float share = weight(split);
      const Four part = share != 0 ? global_load<Four>(partial + split * dim + column) : Four{};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.element[i] = fmaf(share, part.element[i], sums.element[i]);
    }
    shared_store(4 * (warp * dim + column), sums);
  }
  sync_block();
  for (int column = 2 * thread_index(); column < dim; column += 2 * args.warps * kWarpSize) {
    float sums[2] = {};
    for (int other = 0; other < args.warps; ++other) {
      const auto pair = shared_load<Vector<float, 2>>(4 * (other * dim + column));
      sums[0] += pair.element[0];
      sums[1] += pair.element[1];
    }
    const int64_t index = int64_t{block_index()} * dim + column;
    const float low = sums[0] * factor, high = sums[1] * factor;
    if (is_byte(args.dtype)) {
      global_store(static_cast<uint8_t*>(args.results.output) + index,
                   Vector<uint8_t, 2>{to_byte(args.dtype, low), to_byte(args.dtype, high)});
    } else {
      store_pair(args.results, args.dtype, index, low, high);
    }
  }
  if (thread_index() == 0) store_lse(args.results, block_index(), all);
}

void launch_combine(const plan::Launch& shape, const CombineArguments& args, Stream stream) {
  launch(paged_combine_kernel, shape, stream, args);
}

}  // namespace voltur
