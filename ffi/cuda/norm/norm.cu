// Layer norm and RMS norm. A row is read once into registers, so the variance can be taken about
// the mean, where it does not cancel.
#include "cuda/norm/norm.h"

#include "cuda/common/numbers.cuh"

namespace voltur {

struct NormKernelArguments : NormArguments {
  int row_threads_log2;
  int slots;  // rows that a block takes side by side
  uint32_t group_blocks;
  float inverse_width;
};

// Sums over the threads of a row. `scratch` has a float per warp, for this one call.
VOLTUR_DEVICE float sum_over_row(float value, uint32_t row_threads, uint32_t scratch) {
  value = sum_over_lanes(value, row_threads);
  if (row_threads <= kWarpSize) return value;
  const uint32_t warp = thread_index() / kWarpSize, row_warps = row_threads / kWarpSize;
  if (lane_index() == 0) shared_store(scratch + 4 * warp, value);
  sync_block();
  const uint32_t other = (warp & ~(row_warps - 1)) + (lane_index() & (row_warps - 1));
  return sum_over_lanes(shared_load<float>(scratch + 4 * other), row_warps);
}

// Calls apply(index, parameter) for kCount consecutive float32 parameters, if there are any.
template <int kCount, class Apply>
VOLTUR_DEVICE void with_parameters(const float* parameters, int64_t first, Apply apply) {
  constexpr int kPart = std::min(kCount, 4);
  if (parameters == nullptr) return;
#pragma unroll
  for (int part = 0; part < kCount; part += kPart) {
    const auto values = global_load<Vector<float, kPart>>(parameters + first + part);
#pragma unroll
    for (int i = 0; i < kPart; ++i) apply(part + i, values.element[i]);
  }
}

// A thread holds kLoads runs of kCount elements from each of kRows rows.
template <class T, int kCount, int kLoads, int kRows>
VOLTUR_KERNEL(kRows == 1 ? plan::kMaxNormWidth / (kCount * kLoads) : 128, kCount == 8 ? 2 : 1)
norm_kernel(const NormKernelArguments args) {
  using Run = Vector<T, kCount>;
  // Only a short row is one of several in a thread, and it never spans warps.
  const uint32_t row_threads =
      std::min(1 << args.row_threads_log2, int{kRows == 1 ? plan::kMaxNormThreads : kWarpSize});
  uint32_t group = block_index();
  const int64_t first_row = int64_t{take_digit(group, args.group_blocks)} * args.slots * kRows +
                            (thread_index() >> args.row_threads_log2);
  const int rows_left = static_cast<int>(std::min<int64_t>(args.rows - first_row, 1 << 20));
  const int first_column = (thread_index() & (row_threads - 1)) * kCount;
  const auto column = [&](int load) { return first_column + load * int(row_threads) * kCount; };
  const auto holds = [&](int row, int load) {
    return row * args.slots < rows_left && column(load) < args.width;
  };
  const auto offset = [&](int row, int load) {
    return row * args.slots * args.width + column(load);
  };

  const T* x = static_cast<const T*>(args.x) + group * args.x_group_stride + first_row * args.width;
  Run runs[kRows][kLoads] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      if (holds(row, load)) runs[row][load] = global_load<Run>(x + offset(row, load));
    }
  }

  float mean[kRows], factor[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const auto average = [&](auto term, uint32_t scratch) {
      float sum = 0;
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        if (column(load) >= args.width) continue;
#pragma unroll
        for (int i = 0; i < kCount; ++i) sum += term(to_float(runs[row][load].element[i]));
      }
      return sum_over_row(sum, row_threads, scratch) * args.inverse_width;
    };
    mean[row] = args.center ? average([](float v) { return v; }, 0) : 0;
    const float variance = average([&](float v) { return (v - mean[row]) * (v - mean[row]); },
                                   plan::kNormScratchBytes);
    factor[row] = fast_rsqrt(variance + args.eps);
  }

  T* output = static_cast<T*>(args.output) + (group * args.rows + first_row) * args.width;
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    if (column(load) >= args.width) continue;
    float scale[kCount], shift[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) scale[i] = 1;
    with_parameters<kCount>(args.scale, group * args.scale_group_stride + column(load),
                            [&](int i, float value) { scale[i] = value; });
    with_parameters<kCount>(args.offset, group * args.offset_group_stride + column(load),
                            [&](int i, float value) { shift[i] = value; });
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float normal = (to_float(runs[row][load].element[i]) - mean[row]) * factor[row];
        values[i] = fmaf(normal, scale[i], shift[i]);
      }
      if (holds(row, load)) global_store(output + offset(row, load), round_to<T>(values));
    }
  }
}

template <class T>
void launch_typed(const plan::NormPlan& plan, const NormKernelArguments& args, Stream stream) {
  constexpr int kCount = plan::kChunkBytes / sizeof(T);
  const auto kernel = !plan.chunked           ? norm_kernel<T, 1, plan::kNormElements, 1>
                      : plan.thread_rows == 1 ? norm_kernel<T, kCount, plan::kNormChunks, 1>
                                              : norm_kernel<T, kCount, 1, plan::kNormChunks>;
  launch(kernel, plan.launch, stream, args);
}

void launch_norm(const plan::NormPlan& plan, Dtype dtype, const NormArguments& args,
                 Stream stream) {
  const NormKernelArguments all{
      args, __builtin_ctz(plan.row_threads), plan.launch.threads / plan.row_threads,
      static_cast<uint32_t>(plan::divide_up(args.rows, plan.block_rows())), 1.0f / args.width};
  if (dtype == Dtype::kFloat16) return launch_typed<Half>(plan, all, stream);
  if (dtype == Dtype::kBFloat16) return launch_typed<BFloat>(plan, all, stream);
  launch_typed<float>(plan, all, stream);
}

}  // namespace voltur
