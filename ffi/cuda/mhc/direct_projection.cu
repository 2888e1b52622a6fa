// mHC's projection for a few tokens, with no tensor cores. It leaves columns past the last mix, and
// those for the squares in all passes but the first, unwritten.
#include "cuda/mhc/run.cuh"

namespace voltur {

template <class T>
VOLTUR_KERNEL(plan::kMhcThreads, 2)
direct_projection_kernel(const DirectArguments args) {
  using plan::kDirectDepth, plan::kDirectTokens, plan::kMhcThreads, plan::kPassMixes;
  const int depth = args.streams.count * args.streams.width, tokens = args.streams.tokens;
  uint32_t group = block_index();
  const int k = take_digit(group, args.mixes + 1), split = take_digit(group, args.splits);
  const int first = take_digit(group, (tokens + kDirectTokens - 1) / kDirectTokens) * kDirectTokens;
  const bool squares = k == args.mixes;
  const float* weights = in_group<float>(args.weights, group) + int64_t{squares ? 0 : k} * depth;

  float sums[kDirectTokens] = {};
#pragma unroll
  for (int step = 0; step < kDirectDepth; step += kMhcThreads) {
    const int own = split * kDirectDepth + step + thread_index(), column = std::min(own, depth - 1);
    const float weight = global_load<float>(weights + column);
#pragma unroll
    for (int t = 0; t < kDirectTokens; ++t) {
      const T* token =
          in_group<T>(args.streams.data, group) + int64_t{std::min(first + t, tokens - 1)} * depth;
      const float x = to_float(global_load<T>(token + column));
      sums[t] += own < depth ? x * (squares ? x : weight) : 0;
    }
  }
  sum_over_lanes(sums, kWarpSize);
#pragma unroll
  for (int t = 0; t < kDirectTokens; ++t) {
    if (lane_index() == 0)
      shared_store(4 * (thread_index() / kWarpSize * kDirectTokens + t), sums[t]);
  }
  sync_block();

  const int token = first + thread_index(), passes = (args.mixes + kPassMixes - 1) / kPassMixes;
  if (thread_index() >= kDirectTokens || token >= tokens) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kMhcThreads / kWarpSize; ++warp)
    sum += shared_load<float>(4 * (warp * kDirectTokens + thread_index()));
  const int64_t pass =
      (int64_t{group} * args.splits + split) * passes + (squares ? 0 : k / kPassMixes);
  global_store(args.sums + (pass * tokens + token) * plan::kPassColumns +
                   (squares ? kPassMixes : k % kPassMixes),
               sum);
}

void launch_direct_projection(const plan::Launch& shape, const DirectArguments& args,
                              Stream stream) {
  launch(by_dtype(args.streams.dtype,
                  [](auto type) { return direct_projection_kernel<decltype(type)>; }),
         shape, stream, args);
}

}  // namespace voltur
