// The pass after XLA's matmul of two scaled operands.
//
// A float16 product becomes the bfloat16 result. A float32 product stays where it is, so that XLA
// can fuse its scales into whatever reads it. There this kernel reads only the lossy rows and
// columns, and leaves them at their true size.
#include "cuda/matmul/results.cuh"

namespace voltur {

template <bool kInPlace>
VOLTUR_KERNEL(plan::kRestoreWarps* kWarpSize, 4)
matmul_restore_kernel(const RestoreArguments args) {
  constexpr int kRowLanes = plan::kRestoreColumns / kChunkElements;
  constexpr int kPassRows = kWarpSize / kRowLanes, kPasses = plan::kRestoreRows / kPassRows;
  using Sum = std::conditional_t<kInPlace, float, Half>;
  uint32_t instance = block_index() * plan::kRestoreWarps + warp_index();
  const int column = divmod(instance, args.column_tiles) * plan::kRestoreColumns +
                     lane_index() % kRowLanes * kChunkElements;
  const int first_row =
      divmod(instance, args.row_tiles) * plan::kRestoreRows + lane_index() / kRowLanes;
  if (instance >= uint32_t(args.instances)) return;
  const auto row = [&](int pass) { return first_row + pass * kPassRows; };
  uint32_t group = instance;
  const int batch = divmod(group, args.left.batch);
  const int rows = args.left_scales.rows, pitch = args.right_scales.rows;
  const ResultMatrix result(args, instance, kInPlace ? rows : args.left.rows);

  const ColumnScales columns([&](int i) {
    const RowScale* first = scales_of(args.right_scales, group, batch) + column + i;
    return column < pitch ? global_load<Chunk>(first) : Chunk{};
  });
  RowScale scales[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    scales[pass] = global_load<RowScale>(scales_of(args.left_scales, group, batch) +
                                         std::min(row(pass), rows - 1));
  }
  const auto is_wanted = [&](int pass) {
    return result.holds(row(pass), column) &&
           (!kInPlace || columns.any_lossy || is_lossy(scales[pass]));
  };

  const Sum* product = static_cast<const Sum*>(args.product.data.data) +
                       group * args.product.group_stride + int64_t{batch} * rows * pitch + column;
  Chunk chunks[kPasses][sizeof(Sum) / 2] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto* run = reinterpret_cast<const Chunk*>(product + int64_t{row(pass)} * pitch);
#pragma unroll
    for (int i = 0; i < int{sizeof(Sum) / 2}; ++i) {
      if (is_wanted(pass)) chunks[pass][i] = global_load<Chunk>(run + i);
    }
  }

  uint32_t doubts = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    if (!is_wanted(pass)) continue;
    ResultRun sums;
    bool doubtful;
    if constexpr (kInPlace) {
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) {
        sums.at[i] = bit_cast<float>(chunks[pass][i / 4].word[i % 4]);
      }
      doubtful = columns.doubts(sums, scales[pass], trusted_sum(args.left.depth));
    } else {
      // Norms are below 2^8, so a loss comes to about 2^-18. A sum may also have underflowed, but
      // only if one of its terms can.
      constexpr float kTrusted = 0x1p-9f, kLeastSum = 0x1p-16f;
      unpack<Half>(chunks[pass][0], sums.at);
      doubtful = columns.doubts(sums, scales[pass], kTrusted);
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) {
        doubtful |= (fabsf(sums.at[i]) < kLeastSum) &
                    (least_of(scales[pass]) * least_of(columns.at[i]) < kLeastSum);
      }
    }
    doubts |= doubtful << pass;
    result.store(row(pass), column, columns.restore(sums, scales[pass]));
  }
  recompute(args, {instance, 0, args.left.depth}, result, doubts, row, column);
}

void launch_matmul_restore(const plan::Launch& shape, const RestoreArguments& args, Stream stream) {
  launch_by_width(shape, args, stream, args.dtype == Dtype::kFloat32,
                  [](auto wide) { return matmul_restore_kernel<decltype(wide)::value>; });
}

}  // namespace voltur
