// Two linear layers on normalised rows. The hidden layer passes through shared memory in turns.
#include "cuda/common/sigmoid.cuh"
#include "cuda/gemm/resident_a/block.cuh"

namespace voltur {

// Activates an N tile of the first layer, and puts it in its place in an M tile of the hidden
// layer.
template <class Stored, int kTileRows>
VOLTUR_DEVICE void put_hidden(WarpAccumulator<kTileRows>& acc, const BiasAndScale<Stored>& terms,
                              bool gated, const FragmentLayout& layout,
                              const ResidentA<kTileRows>& hidden, uint32_t place) {
  const auto commit = [&](auto fragments) {
    const uint32_t column = place * fragments * kFragment;
    const auto k_tile = hidden.k_tile(0, column / kBlockK);
    sync_block();  // until the last turn's has been used
    layout.store<TensorElement<Stored>>([&](auto put) {
#pragma unroll
      for (int n = 0; n < kTileRows / kFragment * fragments; ++n) {
        const int r = n / fragments, c = n % fragments;
        put(acc.fragment[r][c], k_tile.from_row(r * kFragment), column % kBlockK, c * kFragment);
      }
    });
  };
  if (gated) {
    acc.for_each_slot([&](int r, int s) {
      const float gate = terms.value(acc, r, 1, s);
      acc.fragment[r][0].slot[s] = terms.value(acc, r, 0, s) * (gate * sigmoid(gate).value);
    });
    commit(std::integral_constant<int, 1>{});
  } else {
    terms.apply(acc, [](float x) { return relu(x); });
    commit(std::integral_constant<int, kFragmentsN>{});
  }
  sync_block();
}

template <class Stored, int kMTiles, int kTileRows = kWarpM>
VOLTUR_KERNEL(kTileRows < kWarpM ? 256 : kCardTiles.resident_a.two_layer_threads[kMTiles - 1], 1)
transition_kernel(const TransitionArguments args) {
  constexpr int kRows = kMTiles * kTileRows, kOutputs = kWarpM / kTileRows;
  const ResidentABlock<Stored, kRows> block(args);
  const int group = block.group(), warp = warp_index(), n_warps = args.n_warps;
  const ResidentA<kTileRows> x{0, args.first.k_tiles};
  const ResidentA<kTileRows> hidden{x.from_m_tile(kMTiles).base,
                                    n_warps * (args.gated ? kFragment : kWarpN) / kBlockK};
  const StagingTile staging{hidden.base + warp * StagingTile::kBytes};
  const FragmentLayout layout(staging.base);
  const int m_tile = kMTiles > 1 && warp >= n_warps, place = warp - m_tile * n_warps;
  const auto output_tile = [&](int i) { return warp + i * n_warps; };
  const bool has_output[] = {warp < args.second.n_tiles,
                             kOutputs > 1 && output_tile(1) < args.second.n_tiles};

  bool live = false;
#pragma unroll
  for (int row = 0; row < kRows; row += kWarpSize) live |= block.mask(row + lane_index()) != 0;
  with_rows<kRows>(block.x(), kMTiles * n_warps, [&](const auto& rows) {
    rows.template commit_normalised<TensorElement<Stored>>(x, args.eps);
  });
  const auto first_weights = [&](int n_tile) {
    return n_tile_weights(args.first, group, std::min(n_tile, args.first.n_tiles - 1));
  };
  const Half* second_weights = n_tile_weights(args.second, group, warp);
  const int output_stride = n_warps * args.second.k_tiles * kKTileWeights;
  WeightStream<Stored, false> stream(first_weights(place));
  sync_block();

  WarpAccumulator<kRows> outputs[kOutputs] = {};
  const int n_tiles = any_lane(live) ? args.first.n_tiles : 0;
#pragma unroll 1
  for (int n_tile = place; n_tile < n_tiles; n_tile += n_warps) {
    WarpAccumulator<kTileRows> acc{};
    stream.mma(acc, x.from_m_tile(m_tile),
               has_output[0] ? second_weights : first_weights(n_tile + n_warps));
    put_hidden(acc, BiasAndScale<Stored>(args.first, group, n_tile, layout.afresh()), args.gated,
               layout, hidden.from_m_tile(m_tile), unhoisted(place));
    if (has_output[0]) {
      stream.mma(outputs[0], hidden,
                 has_output[1] ? second_weights + output_stride : first_weights(n_tile + n_warps));
    }
    if (has_output[1]) stream.mma(outputs[kOutputs - 1], hidden, first_weights(n_tile + n_warps));
    second_weights += hidden.k_tiles * kKTileWeights;
  }
  sync_block();
  const auto store = [&](int i) {
    BiasAndScale<Stored>(args.second, group, output_tile(i), layout.afresh())
        .apply(outputs[i], [](float x) { return x; });
    const ResidentABlock<Stored, kRows> again(args);  // which costs less than its registers
    again.store(outputs[i], layout, staging, args.output, output_tile(i),
                [&](int piece) { return again.live_rows(piece * kWarpSize); });
  };
  if (has_output[0]) store(0);
  if (has_output[1]) store(kOutputs - 1);
}

void launch_transition(const plan::Launch& shape, const TransitionArguments& args, Stream stream) {
  const auto instance = [&](auto type) {
    constexpr int kMaxMTiles = kCardTiles.resident_a.max_m_tiles;
    if (plan::tile_rows_for(std::max(args.depth, args.width)) == plan::kWideM)
      return transition_kernel<decltype(type), 1, plan::kWideM>;
    return args.m_tiles == 1 ? transition_kernel<decltype(type), 1>
                             : transition_kernel<decltype(type), kMaxMTiles>;
  };
  launch(dispatch_dtype<Half, BFloat>(args.dtype, instance), shape, stream, args);
}

}  // namespace voltur
