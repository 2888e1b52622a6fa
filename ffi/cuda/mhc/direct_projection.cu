// mHC's projection for a few tokens, with no tensor cores. It leaves columns past the last mix, and
// those for the squares in all passes but the first, unwritten.
#include "cuda/mhc/run.cuh"

namespace voltur {

template <class T, bool kWhole>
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
  constexpr int kCount = Run<T>::kCount;
#pragma unroll
  for (int step = 0; step < kDirectDepth; step += kMhcThreads * kCount) {
    const int column = split * kDirectDepth + step + thread_index() * kCount, left = depth - column;
    Run<float> own[kCount / 4];
    Run<T> runs[kDirectTokens];
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      if (i < left) own[i / 4].read(weights + column + i, left - i, kWhole);
    }
#pragma unroll
    for (int t = 0; t < kDirectTokens; ++t) {
      const T* token = in_group<T>(args.streams.data, group) + int64_t{first + t} * depth;
      if (left > 0 && first + t < tokens) runs[t].read(token + column, left, kWhole);
      float x[kCount];
      runs[t].widen(x);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[t] =
            fmaf(x[i], squares ? x[i] : bit_cast<float>(own[i / 4].bits.word[i % 4]), sums[t]);
      }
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
  const auto kernel = by_dtype(args.streams.dtype, [&](auto type) {
    using T = decltype(type);
    return has_whole_tokens<T>(args.streams) ? direct_projection_kernel<T, true>
                                             : direct_projection_kernel<T, false>;
  });
  launch(kernel, shape, stream, args);
}

}  // namespace voltur
