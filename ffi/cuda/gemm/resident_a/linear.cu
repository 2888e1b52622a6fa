// One linear layer on x or its normalised rows: mask * (x w + b) + residual, or, gated and
// channel-major, mask * (x wp + bp) * sigmoid(x wg + bg).
#include "cuda/common/sigmoid.cuh"
#include "cuda/gemm/resident_a/block.cuh"

namespace voltur {

template <class Stored, bool kGated, int kRows>
class LinearWarp {
  using Accumulator = WarpAccumulator<kRows>;
  using RowTerms = Vector<float, 2>;  // the mask, and the scale of a rescaled row

 public:
  static VOLTUR_DEVICE void run(const LinearArguments& args) {
    const LinearWarp warp(args);
    const int n_tiles = args.layer.n_tiles - (args.side_output != nullptr);
    const FragmentLayout layout(warp.staging(warp.warp_).base);
    warp.block_.prefetch_residual(warp.warp_);
    warp.load_a();
    WeightStream<Stored, kGated, !kGated> stream(warp.weights(warp.warp_));
    sync_block();
    const bool live = warp.has_mask_but(0);
#pragma unroll 1
    for (int n_tile = warp.warp_; n_tile < n_tiles; n_tile += args.n_warps) {
      Accumulator acc{};
      if (live) {
        stream.mma(acc, warp.resident_a(), warp.weights(n_tile + args.n_warps));
      }
      const LinearWarp again(args);  // which costs less than the registers for its addresses
      again.block_.prefetch_residual(n_tile + args.n_warps);
      again.combine(acc, n_tile, layout.afresh());
      kIsRescaled<Stored>&& args.fp16_output ? again.template store<Half>(acc, n_tile, layout)
                                             : again.template store<Stored>(acc, n_tile, layout);
    }
    if (!kGated && args.side_output != nullptr) LinearWarp(args).side_gemm(layout.afresh());
  }

 private:
  VOLTUR_DEVICE explicit LinearWarp(const LinearArguments& args)
      : args_(args), block_(args), warp_(warp_uniform(unhoisted(thread_index()) / kWarpSize)) {}

  VOLTUR_DEVICE ResidentA<kRows> resident_a() const { return {0, args_.layer.k_tiles}; }
  VOLTUR_DEVICE StagingTile staging(uint32_t warp) const {
    return {resident_a().from_m_tile(1).base + warp * StagingTile::kBytes};
  }
  VOLTUR_DEVICE uint32_t row_entry(uint32_t row) const {
    return staging(args_.n_warps).base + row * uint32_t{sizeof(RowTerms)};
  }
  VOLTUR_DEVICE RowTerms row_terms(uint32_t row) const {
    return shared_load<RowTerms>(row_entry(row));
  }
  VOLTUR_DEVICE const Half* weights(int n_tile) const {
    return n_tile_weights(args_.layer, block_.group(), std::min(n_tile, args_.layer.n_tiles - 1));
  }

  VOLTUR_DEVICE void load_a() const {
    const bool has_row = thread_index() < kRows;
    const float mask = has_row ? block_.mask(thread_index()) : 0;
    with_rows<kRows>(block_.x(), args_.n_warps, [&](const auto& rows) {
      if (kGated || args_.normalise) {
        rows.template commit_normalised<TensorElement<Stored>>(resident_a(), args_.eps);
      } else if (!kIsRescaled<Stored> || args_.fp16_x) {
        rows.commit(resident_a());
      } else if constexpr (kIsRescaled<Stored>) {
        rows.commit_rescaled(resident_a(), [&](uint32_t row, float scale) {
          shared_store(row_entry(row) + 4, as_first_scale(scale));
        });
      }
    });
    if (has_row) shared_store(row_entry(thread_index()), mask);
  }

  VOLTUR_DEVICE bool has_mask_but(float value) const {
    return any_lane(row_terms(lane_index()).element[0] != value ||
                    row_terms(lane_index() + kRows - kWarpSize).element[0] != value);
  }

  VOLTUR_DEVICE void scale_rows(Accumulator& acc, int term, const FragmentLayout& layout) const {
    Accumulator::for_each_slot([&](int r, int s) {
      const float factor =
          row_terms((kGated ? layout.column(s) : layout.row(s)) + r * kFragment).element[term];
#pragma unroll
      for (Fragment& fragment : acc.fragment[r])
        fragment.slot[s] = term == 0 ? masked(factor, fragment.slot[s]) : factor * fragment.slot[s];
    });
  }

  VOLTUR_DEVICE void combine(Accumulator& acc, int n_tile, const FragmentLayout& layout) const {
    BiasAndScale<Stored, kGated> terms(args_.layer, block_.group(), n_tile, layout);
    if (kIsRescaled<Stored> && !kGated && !args_.normalise && !args_.fp16_x) {
      scale_rows(acc, 1, layout);
      terms.follow_row_scales();
    }
    terms.apply(acc, [](float x) { return x; });
    if constexpr (kGated) {
      Accumulator::for_each_slot([&](int r, int s) {
        acc.fragment[r][0].slot[s] *= sigmoid(acc.fragment[r][1].slot[s]).value;
      });
    }
    if (has_mask_but(1)) scale_rows(acc, 0, layout);
  }

  template <class Result>
  VOLTUR_DEVICE void store(const Accumulator& acc, int n_tile, const FragmentLayout& layout) const {
    const bool second = n_tile >= args_.output_n_tiles;
    Half* output = second ? args_.second_output : args_.output;
    if (second) n_tile -= args_.output_n_tiles;
    if constexpr (kGated) {
      store_channel_major<Result>(acc, layout,
                                  channel_major(output, args_.width).from(n_tile * kFragment, 0));
    } else {
      block_.template store<Result>(acc, layout, staging(warp_), output, n_tile,
                                    [](int) { return ~0u; });
    }
  }

  // From the block's first row on.
  VOLTUR_DEVICE Matrix<Half> channel_major(Half* output, int width) const {
    const int rows = args_.rows;
    return Matrix<Half>{output + int64_t{block_.group()} * rows * width, rows, width, rows}.from(
        0, block_.first_row());
  }

  // The last N tile has one fragment of channels, so the warps share its rows instead.
  VOLTUR_DEVICE void side_gemm(const FragmentLayout& layout) const {
    const int n_tile = args_.layer.n_tiles - 1, top = warp_ * kFragment;
    if (top >= kRows) return;
    const BiasAndScale<Stored> terms(args_.layer, block_.group(), n_tile, layout);
    const Half* fragments = weights(n_tile);
    Accumulator acc{};
#pragma unroll 2
    for (int k_tile = 0; k_tile < args_.layer.k_tiles; ++k_tile, fragments += kKTileWeights) {
#pragma unroll
      for (int step = 0; step < kBlockK / kFragment; ++step) {
        mma_fragments<TensorElement<Stored>, false>(
            acc.fragment[0][0],
            load_fragment<true, false>(resident_a().k_tile(0, k_tile).from_row(top), 0, 0,
                                       step * kFragment),
            load_packed_fragment<false>(fragments + step * kStepWeights));
      }
    }
    const Matrix<Half> target = channel_major(args_.side_output, args_.side_width);
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      const int channel = layout.column(s), row = top + layout.row(s);
      const float value = masked(row_terms(row).element[0], terms.value(acc, 0, 0, s));
      if (target.holds(channel, row)) {
        global_store(target.at(channel, row), from_float<Stored>(value));
      }
    }
  }

  template <class Result>
  VOLTUR_DEVICE void store_channel_major(const Accumulator& acc, const FragmentLayout& layout,
                                         const Matrix<Half>& target) const {
    using Tile = FragmentTile<kFragment, StagingTile::kColumns>;
    const auto tile = [&](int half) { return Tile{staging(warp_).base + half * Tile::kBytes}; };
    layout.store<Result>([&](auto put) {
#pragma unroll
      for (int r = 0; r < Accumulator::kFragments; ++r) {
        put(acc.fragment[r][0], tile(r / 2), 0, r % 2 * kFragment);
      }
    });
    sync_warp();
#pragma unroll
    for (int half = 0; half < kRows / Tile::kColumns; ++half) {
      const Matrix<Half> part = target.from(0, half * Tile::kColumns);
      target.pitch % kChunkElements == 0 ? store_tile<kWarpSize>(tile(half), part)
                                         : store_elements<kWarpSize>(tile(half), part, 0, 0);
    }
    sync_warp();
  }

  const LinearArguments& args_;
  ResidentABlock<Stored, kRows> block_;
  uint32_t warp_;
};

template <class Stored, bool kGated, int kRows>
VOLTUR_KERNEL(kGated || kRows < kWarpM ? kCardTiles.resident_a.gated_threads
                                       : kCardTiles.resident_a.linear_threads,
              1)
linear_kernel(const LinearArguments args) {
  LinearWarp<Stored, kGated, kRows>::run(args);
}

void launch_linear(const plan::Launch& shape, const LinearArguments& args, Stream stream) {
  const auto instance = [&](auto type) {
    using Stored = decltype(type);
    if (plan::tile_rows_for(args.depth) == plan::kWideM) {
      return args.gated ? linear_kernel<Stored, true, plan::kWideM>
                        : linear_kernel<Stored, false, plan::kWideM>;
    }
    return args.gated ? linear_kernel<Stored, true, kWarpM> : linear_kernel<Stored, false, kWarpM>;
  };
  launch(dispatch_dtype<Half, BFloat>(args.dtype, instance), shape, stream, args);
}

}  // namespace voltur
