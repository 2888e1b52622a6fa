// The gradients of both norms, from one read of x and the cotangent. With n the normalised row and
// g = cotangent * scale, x's is (g - mean(g) - n mean(g n)) / deviation. A thread keeps its columns
// through all its rows, so the parameters' sums stay in registers.
#include "cuda/norm/rows.cuh"

namespace voltur {

// Adds up the block's slots, and writes its partial sum.
template <class Share, int kLoads, int kCount>
VOLTUR_DEVICE void store_partial_sum(const Dealt<NormBackwardArguments>& args, const Share& share,
                                     const float (&sums)[kLoads][kCount], float* target) {
  if (target == nullptr) return;
  target += int64_t{block_index()} * args.width;
  const auto entry = [&](int slot, int column) {
    return plan::kNormBackwardScratchBytes + 4 * (slot * args.width + column);
  };
#pragma unroll
  for (int n = 0; n < kLoads * kCount; ++n) {
    const int load = n / kCount, column = share.column(load) + n % kCount;
    if (!share.has(load)) continue;
    args.slots == 1
        ? global_store(target + column, sums[load][n % kCount])
        : shared_store(entry(thread_index() >> args.row_threads_log2, column), sums[load][n % kCount]);
  }
  if (args.slots == 1) return;
  sync_block();
#pragma unroll 1
  for (int column = thread_index(); column < args.width; column += args.slots << args.row_threads_log2) {
    float sum = 0;
#pragma unroll 2
    for (int slot = 0; slot < args.slots; ++slot) sum += shared_load<float>(entry(slot, column));
    global_store(target + column, sum);
  }
  sync_block();
}

template <class T, int kCount, int kLoads, int kRows>
VOLTUR_KERNEL(kCount == 1 ? plan::kMaxNormWidth / kLoads : kRows == 1 ? plan::kMaxNormBackwardThreads : 128, kRows == 1 ? 1 : 4)
 norm_backward_kernel(const Dealt<NormBackwardArguments> args) {
  using Share = RowShare<T, kCount, kLoads, kRows>;
  // Single elements take a register each, so they are read again in every pass, from the cache.
  constexpr bool kHeld = kCount > 1;
  uint32_t group = block_index();
  float scale_sums[kLoads][kCount] = {}, offset_sums[kLoads][kCount] = {};

#pragma unroll 1
  for (int64_t tile = take_digit(group, args.group_blocks); tile * args.slots * kRows < args.rows;
       tile += args.group_blocks) {
    const Share share(args, tile);
    typename Share::Run xs[kRows][kLoads], cotangents[kRows][kLoads];
#pragma unroll
    for (int n = 0; n < (kHeld ? kRows * kLoads : 0); ++n) {
      xs[n / kLoads][n % kLoads] = share.read(args.x, group, n / kLoads, n % kLoads);
      cotangents[n / kLoads][n % kLoads] = share.read(args.cotangent, group, n / kLoads, n % kLoads);
    }

#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // Calls visit(index, x, cotangent, scale) for each element of a run.
      const auto visit_run = [&](int load, auto visit) {
        const auto x = kHeld ? xs[row][load] : share.read(args.x, group, row, load);
        const auto cotangent = kHeld ? cotangents[row][load] : share.read(args.cotangent, group, row, load);
        float scale[kCount];
        share.read_scale(args, group, load, scale);
#pragma unroll
        for (int i = 0; i < kCount; ++i) visit(i, to_float(x.element[i]), to_float(cotangent.element[i]), scale[i]);
      };
      const auto visit_row = [&](auto visit) {
#pragma unroll 4
        for (int load = 0; load < kLoads; ++load) {
          if (share.holds(row, load)) visit_run(load, visit);
        }
      };

      float mean = 0, squares = 0, g_mean = 0, g_moment = 0;
      if (args.center) {
        visit_row([&](int, float x, float, float) { mean += x; });
        mean = share.average(mean, 0);
      }
      visit_row([&](int, float x, float cotangent, float scale) {
            squares = fmaf(x - mean, x - mean, squares);
            g_mean = fmaf(cotangent, scale, g_mean);
            g_moment = fmaf(cotangent * scale, x - mean, g_moment);
          });
      const float factor = fast_rsqrt(share.average(squares, 1) + args.eps);
      g_moment = share.average(g_moment, 2) * factor;
      g_mean = args.center ? share.average(g_mean, 3) : 0;

#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        if (!share.holds(row, load)) break;
        float values[kCount];
        visit_run(load, [&](int i, float x, float cotangent, float scale) {
          const float normal = (x - mean) * factor;
          scale_sums[load][i] = fmaf(cotangent, normal, scale_sums[load][i]);
          offset_sums[load][i] += cotangent;
          values[i] = fmaf(-normal, g_moment, fmaf(cotangent, scale, -g_mean)) * factor;
        });
        if (args.output != nullptr) share.write(args, group, row, load, values);
      }
    }
  }
  const Share share(args, 0);
  store_partial_sum(args, share, scale_sums, args.scale_sums);
  store_partial_sum(args, share, offset_sums, args.offset_sums);
}

template <class T, int kCount, int kLoads, int kRows>
struct NormBackwardKernel {
  static auto get() { return norm_backward_kernel<T, kCount, kLoads, kRows>; }
};

void launch_norm_backward(const plan::NormPlan& plan, Dtype dtype,
                          const NormBackwardArguments& args, Stream stream) {
  launch_dealt<NormBackwardKernel>(plan, dtype, Dealt(args, plan, plan.launch.blocks / args.groups), stream);
}

}  // namespace voltur
