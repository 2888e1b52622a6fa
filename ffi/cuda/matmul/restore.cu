// The pass after XLA's matmul of two scaled operands.
//
// A float16 product becomes the bfloat16 result. A float32 product stays where it is, so that XLA
// can fuse its scales into whatever reads it. There this kernel reads only the lossy rows and
// columns, and leaves them at their true size.
#include "cuda/matmul/results.cuh"

namespace voltur {

[[maybe_unused]] constexpr int kRowLanes = plan::kRestoreColumns / kChunkElements;

// A warp's tile. `column` and `first_row` are the lane's.
template <bool kInPlace>
VOLTUR_DEVICE void restore_tile(const RestoreArguments& args, uint32_t instance, int first_row,
                                int column) {
  constexpr int kPassRows = kWarpSize / kRowLanes, kPasses = plan::kRestoreRows / kPassRows;
  using Sum = std::conditional_t<kInPlace, float, Half>;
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
  recompute<kInPlace ? 2 : 8>(args, {instance, 0, args.left.depth}, result, doubts, row, column);
}

// Whether one of the rows or the columns of a warp's strip is lossy. Mostly none is.
VOLTUR_DEVICE bool has_loss(const RestoreArguments& args, uint32_t instance, int top, int left) {
  const int batch = divmod(instance, args.left.batch);
  uint32_t words = 0;
  const auto gather = [&](const RowScales& scales, int first, int count) {
#pragma unroll
    for (int i = 0; i < count; i += kWarpSize) {
      const int own = std::min<int>(first + i + lane_index(), scales.rows - 1);
      words |= global_load<RowScale>(scales_of(scales, instance, batch) + own).word;
    }
  };
  gather(args.left_scales, top, plan::restore_strip_rows(true));
  gather(args.right_scales, left, plan::kRestoreColumns);
  return any_lane(is_lossy({words}));
}

template <bool kInPlace>
VOLTUR_KERNEL(plan::kRestoreWarps* kWarpSize, kInPlace ? 3 : 4)
matmul_restore_kernel(const RestoreArguments args) {
  constexpr int kRows = plan::restore_strip_rows(kInPlace);
  uint32_t instance = block_index() * plan::kRestoreWarps + warp_index();
  const int left = divmod(instance, args.column_tiles) * plan::kRestoreColumns;
  const int top = divmod(instance, args.row_strips) * kRows;
  if (instance >= uint32_t(args.instances)) return;
  if (kInPlace && !has_loss(args, instance, top, left)) return;
#pragma unroll 1
  for (int row = 0; row < kRows; row += plan::kRestoreRows) {
    restore_tile<kInPlace>(args, instance, top + row + lane_index() / kRowLanes,
                           left + lane_index() % kRowLanes * kChunkElements);
  }
}

void launch_matmul_restore(const plan::Launch& shape, const RestoreArguments& args, Stream stream) {
  launch_by_width(shape, args, stream, args.dtype == Dtype::kFloat32,
                  [](auto wide) { return matmul_restore_kernel<decltype(wide)::value>; });
}

}  // namespace voltur
