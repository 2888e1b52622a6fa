// Finds the peak of each key head's numbers and, if asked, converts them. A block reads its head
// twice, the second time from the cache. Rows past the length do not count, and are not written.
#include "cuda/common/rescale.cuh"

#include "cuda/attention/head.cuh"

namespace voltur {

constexpr int kMaxRescaleThreads = 1024;
constexpr int kRescaleLoads = 4;  // in flight

struct RescaleKernelArguments : RescaleArguments {
  int row_lanes_log2, threads;
};

VOLTUR_KERNEL(kMaxRescaleThreads, 1) rescale_kernel(const RescaleKernelArguments args) {
  uint32_t index = block_index();
  Head key_head;
  key_head.head = take_digit(index, args.key_heads);
  key_head.batch = take_digit(index, args.batch);
  key_head.group = index;
  const int rows = key_head.length(args.lengths, args.rows);
  const int pass_rows = args.threads >> args.row_lanes_log2;
  const int column = (thread_index() & ((1 << args.row_lanes_log2) - 1)) * kChunkHalves;

  // Calls visit(head, row, chunk). Chunks of rows past the length are zeros.
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll 1
    for (int member = 0; member < args.heads_per_key_head && column < args.dim; ++member) {
      const Head head = key_head.member(args.heads_per_key_head, member);
      const Matrix<const Half> source = head.matrix(args.source, rows, args.dim);
#pragma unroll 1
      for (int row = thread_index() >> args.row_lanes_log2; row < rows;
           row += kRescaleLoads * pass_rows) {
        Chunk chunks[kRescaleLoads] = {};
#pragma unroll
        for (int i = 0; i < kRescaleLoads; ++i) {
          const int at = row + i * pass_rows;
          if (at < rows) chunks[i] = global_load<Chunk>(source.at(at, column));
        }
#pragma unroll
        for (int i = 0; i < kRescaleLoads; ++i) visit(head, row + i * pass_rows, chunks[i]);
      }
    }
  };

  float largest = 0;
  for_each_chunk([&](const Head&, int, const Chunk& chunk) {
    largest = args.dtype == Dtype::kFloat16 ? largest_finite<Half>(chunk, largest)
                                            : largest_finite<BFloat>(chunk, largest);
  });
  largest = max_over_lanes(largest);
  if (lane_index() == 0) shared_store(thread_index() / kWarpSize * 4, largest);
  sync_block();
  const float peak =
      peak_above(max_over_lanes(shared_load<float>(lane_index() % (args.threads / kWarpSize) * 4)));
  if (thread_index() == 0) global_store(args.peaks + block_index(), peak);

  if (args.target.data == nullptr) return;
  for_each_chunk([&](const Head& head, int row, const Chunk& chunk) {
    if (row < rows) global_store(head.at(args.target, row, column), rescaled(chunk, peak));
  });
}

void launch_rescale(const RescaleArguments& args, Stream stream) {
  const int row_lanes = plan::power_of_two_from(args.dim / kChunkHalves);
  const int threads = plan::power_of_two_from(std::clamp<int64_t>(
      int64_t{args.rows} * row_lanes / (2 * kRescaleLoads), kWarpSize, kMaxRescaleThreads));
  const int64_t blocks = int64_t{args.groups} * args.batch * args.key_heads;
  launch(rescale_kernel, plan::checked({blocks, threads, threads / kWarpSize * 4}), stream,
         RescaleKernelArguments{args, __builtin_ctz(row_lanes), threads});
}

}  // namespace voltur
