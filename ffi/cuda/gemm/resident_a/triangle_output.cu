// The second half of the triangle multiplication. With n() for normalising a row, it gives
// (n(product^T) wo + bo) * sigmoid(n(x) wg + bg) + residual.
#include "cuda/common/sigmoid.cuh"
#include "cuda/gemm/resident_a/block.cuh"

namespace voltur {

// An N tile of the result. The stream stands at the gate's weights, and ends at `next`.
template <class Stored, int kRows>
VOLTUR_DEVICE void gated_projection(WarpAccumulator<kRows>& acc,
                                    const TriangleOutputArguments& args,
                                    WeightStream<Stored, false>& stream, const ResidentA<kRows>& x,
                                    const ResidentA<kRows>& product, const FragmentLayout& layout,
                                    int group, int n_tile, const Half* next) {
  stream.mma(acc, x, n_tile_weights(args.projection, group, n_tile));
  const BiasAndScale<Stored> gate_terms(args.gate, group, n_tile, layout.afresh());
  uint32_t gates[kRows / kFragment][8];  // in float16, to save registers, and scaled into its range
  acc.for_each_slot([&](int r, int s) {
    const auto gate = [&](int c) {
      return kFp16Amax * sigmoid(gate_terms.value(acc, r, c, s)).value;
    };
    gates[r][s] = pack<Half>(gate(0), gate(1));
  });
  acc = {};
  stream.mma(acc, product, next);
  const BiasAndScale<Stored> terms(args.projection, group, n_tile, layout.afresh());
  acc.for_each_slot([&](int r, int s) {
    float gate[kFragmentsN];
    unpack<Half>(gates[r][s], gate[0], gate[1]);
#pragma unroll
    for (int c = 0; c < kFragmentsN; ++c) {
      acc.fragment[r][c].slot[s] = terms.value(acc, r, c, s) * (gate[c] / kFp16Amax);
    }
  });
}

// For widths up to kWidth.
template <class Stored, int kWidth>
VOLTUR_KERNEL(kWidth > 128 ? 256 : kCardTiles.resident_a.two_layer_threads[0], 1)
triangle_output_kernel(const TriangleOutputArguments args) {
  using Element = TensorElement<Stored>;
  constexpr int kKTiles = kWidth / kBlockK, kWarps = plan::warps_for(kWidth);
  constexpr int kRows = plan::tile_rows_for(kWidth), kOutputs = kWarpM / kRows;
  const ResidentABlock<Stored, kRows> block(args);
  const int group = block.group(), warp = warp_index();
  const ResidentA<kRows> x{0, args.gate.k_tiles};
  const ResidentA<kRows> product{x.from_m_tile(1).base, args.projection.k_tiles};
  const StagingTile staging{warp * StagingTile::kBytes};
  const FragmentLayout layout(staging.base);
  if (FragmentLayout::kScratchBytes > 0) sync_block();

  const float masks[] = {block.mask(lane_index()), block.mask(lane_index() + kRows - kWarpSize)};
  ResidentARows<Stored, kKTiles> x_rows;
  x_rows.fetch(block.x());
  const auto load_a = [&](auto type) {
    using T = decltype(type);
    const T* data =
        static_cast<const T*>(args.product.data.data) + group * args.product.group_stride;
    ResidentARows<float, kKTiles> rows;
    rows.fetch_transposed(
        Matrix<const T>{data, args.rows, args.product_width, args.rows}.from(0, block.first_row()));
    x_rows.template commit_normalised<Element>(x, args.eps);
    if (kIsRescaled<Stored> && args.product_scales.data != nullptr) {
      rows.scale_columns(args.product_scales.data + group * args.product_scales.group_stride);
    }
    rows.template commit_normalised<Element>(product, args.eps);
  };
  args.product.data.dtype == Dtype::kFloat32 ? load_a(float{}) : load_a(Stored{});

  const auto gate_weights = [&](int n_tile) {
    return n_tile_weights(args.gate, group, std::min(n_tile, args.gate.n_tiles - 1));
  };
  WeightStream<Stored, false> stream(gate_weights(warp));
  sync_block();
  const uint32_t live[] = {ballot(masks[0] != 0), ballot(masks[1] != 0)};
  WarpAccumulator<kRows> outputs[kOutputs] = {};
#pragma unroll
  for (int i = 0, n_tile = warp; i < kOutputs; ++i, n_tile += kWarps) {
    if (n_tile < args.gate.n_tiles && (live[0] | live[1]) != 0) {
      gated_projection(outputs[i], args, stream, x, product, layout, group, n_tile,
                       gate_weights(n_tile + kWarps));
    }
  }
  sync_block();
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) {
    ResidentABlock<Stored, kRows>(args).store(outputs[i], layout, staging, args.output,
                                              warp + i * kWarps,
                                              [&](int piece) { return live[piece]; });
  }
}

void launch_triangle_output(const plan::Launch& shape, const TriangleOutputArguments& args,
                            Stream stream) {
  const auto instance = [&](auto type) {
    using Stored = decltype(type);
    const int widest = std::max({args.product_width, args.depth, args.width});
    return widest <= 128   ? triangle_output_kernel<Stored, 128>
           : widest <= 256 ? triangle_output_kernel<Stored, 256>
                           : triangle_output_kernel<Stored, 512>;
  };
  launch(dispatch_dtype<Half, BFloat>(args.dtype, instance), shape, stream, args);
}

}  // namespace voltur
