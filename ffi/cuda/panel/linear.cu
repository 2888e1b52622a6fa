// One linear layer on x or its normalised rows: mask * (x w + b) + residual, or, gated and
// channel-major, mask * (x wp + bp) * sigmoid(x wg + bg).
#include "cuda/common/sigmoid.cuh"
#include "cuda/panel/block.cuh"

namespace voltur {

template <class Stored, bool kGated>
class LinearWarp {
  using Sums = StripSums<1>;
  using RowTerms = Vector<float, 2>;  // the mask, and the unit of a rescaled row

 public:
  static VOLTUR_DEVICE void run(const LinearArguments& args) {
    const LinearWarp warp(args);
    int strip = warp.warp_ - warp.band_ * args.strip_warps;
    const PatchLayout layout(warp.staging(warp.warp_).base);
    warp.block_.prefetch_residual(warp.band_, strip);
    warp.fill_panel();
    WeightStream<Stored, kGated, 2> stream(warp.weights(strip));
    sync_block();
    const bool live = any_lane(warp.row_terms(lane_index()).element[0] != 0 ||
                               warp.row_terms(lane_index() + kWarpSize).element[0] != 0);
#pragma unroll 1
    for (; strip < args.layer.strips; strip += args.strip_warps) {
      Sums sums{};
      if (live) {
        stream.multiply(sums, warp.panel().from_band(warp.band_),
                        warp.weights(strip + args.strip_warps));
      }
      const LinearWarp again(args);  // which costs less than the registers for its addresses
      again.combine(sums, strip, layout.afresh());
      again.store(sums, strip, layout.afresh());
      again.block_.prefetch_residual(again.band_, strip + args.strip_warps);
    }
  }

 private:
  VOLTUR_DEVICE explicit LinearWarp(const LinearArguments& args)
      : args_(args),
        block_(args, args.bands),
        warp_(unhoisted(thread_index()) / kWarpSize),
        band_(warp_ >= uint32_t(args.strip_warps)) {}

  VOLTUR_DEVICE Panel panel() const { return {0, args_.layer.slabs}; }
  VOLTUR_DEVICE StagingTile staging(uint32_t warp) const {
    return {panel().from_band(args_.bands).base + warp * StagingTile::kBytes};
  }
  VOLTUR_DEVICE uint32_t row_entry(uint32_t row) const {
    return staging(args_.bands * args_.strip_warps).base + row * uint32_t{sizeof(RowTerms)};
  }
  VOLTUR_DEVICE RowTerms row_terms(uint32_t row) const {
    return shared_load<RowTerms>(row_entry(band_ * kBand + row));
  }
  VOLTUR_DEVICE const Half* weights(int strip) const {
    return strip_weights(args_.layer, block_.group(), std::min(strip, args_.layer.strips - 1));
  }

  VOLTUR_DEVICE void fill_panel() const {
    const bool has_row = thread_index() < uint32_t(args_.bands * kBand);
    const float mask = has_row ? block_.mask(thread_index()) : 0;
    with_rows(block_.x(args_.pitch, args_.first_column), args_.bands, [&](const auto& rows) {
      if (kGated || args_.normalise) {
        rows.template land_normalised<TensorElement<Stored>>(panel(), args_.eps);
      } else {
        rows.land(panel(),
                  [&](uint32_t row, float unit) { shared_store(row_entry(row) + 4, unit); });
      }
    });
    if (!has_row) return;
    shared_store(row_entry(thread_index()), mask);
    if (args_.normalise) shared_store(row_entry(thread_index()) + 4, 1.0f);
  }

  VOLTUR_DEVICE void combine(Sums& sums, int strip, const PatchLayout& layout) const {
    const StripTerms<Stored, kGated> terms(args_.layer, block_.group(), strip, layout);
    Sums::for_each_slot([&](int r, int s) {
      const RowTerms row = row_terms((kGated ? layout.column(s) : layout.row(s)) + r * kPatch);
      const float unit = kIsRescaled<Stored> && !kGated ? row.element[1] : 1;
      const float first = terms.value(sums, r, 0, s, unit),
                  second = terms.value(sums, r, 1, s, unit);
      sums.patch[r][0].slot[s] = row.element[0] * first * (kGated ? sigmoid(second).value : 1);
      sums.patch[r][1].slot[s] = row.element[0] * second;
    });
  }

  VOLTUR_DEVICE void store(const Sums& sums, int strip, const PatchLayout& layout) const {
    if (!kGated && args_.side_output != nullptr && strip == args_.layer.strips - 1) {
      return store_side(sums, layout);
    }
    const bool second = strip >= args_.output_strips;
    Half* output = second ? args_.second_output : args_.output;
    if (second) strip -= args_.output_strips;
    if constexpr (kGated) {
      store_channel_major(sums, layout, channel_major(output, args_.width).from(strip * kPatch, 0));
    } else {
      block_.store(sums, layout, staging(warp_), output, band_, strip, [](int) { return ~0u; });
    }
  }

  // From the band's first row on.
  VOLTUR_DEVICE Matrix<Half> channel_major(Half* output, int width) const {
    const int rows = args_.rows;
    return Matrix<Half>{output + int64_t{block_.group()} * rows * width, rows, width, rows}.from(
        0, block_.first_row() + band_ * kBand);
  }

  VOLTUR_DEVICE void store_side(const Sums& sums, const PatchLayout& layout) const {
    const Matrix<Half> target = channel_major(args_.side_output, args_.side_width);
    Sums::for_each_slot([&](int r, int s) {
      const int channel = layout.column(s), row = layout.row(s) + r * kPatch;
      if (target.holds(channel, row)) {
        global_store(target.at(channel, row), from_float<Stored>(sums.patch[r][0].slot[s]));
      }
    });
  }

  VOLTUR_DEVICE void store_channel_major(const Sums& sums, const PatchLayout& layout,
                                         const Matrix<Half>& target) const {
    using Tile = PatchTile<kPatch, StagingTile::kColumns>;
    const auto tile = [&](int half) { return Tile{staging(warp_).base + half * Tile::kBytes}; };
#pragma unroll
    for (int r = 0; r < kBandPatches; ++r) {
      layout.store<Stored>(sums.patch[r][0], tile(r / 2), 0, r % 2 * kPatch);
    }
    sync_warp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrix<Half> part = target.from(0, half * Tile::kColumns);
      target.pitch % kChunkHalves == 0 ? store_tile<kWarpSize>(tile(half), part)
                                       : store_elements<kWarpSize>(tile(half), part, 0, 0);
    }
    sync_warp();
  }

  const LinearArguments& args_;
  PanelBlock<Stored> block_;
  uint32_t warp_, band_;
};

template <class Stored, bool kGated>
VOLTUR_KERNEL(plan::resident_panel_threads(kArchitecture, 1), 1)
linear_kernel(const LinearArguments args) {
  LinearWarp<Stored, kGated>::run(args);
}

void launch_linear(const plan::Launch& shape, const LinearArguments& args, Stream stream) {
  const auto instance = [&](auto type) {
    return args.gated ? linear_kernel<decltype(type), true> : linear_kernel<decltype(type), false>;
  };
  launch(args.dtype == Dtype::kFloat16 ? instance(Half{}) : instance(BFloat{}), shape, stream,
         args);
}

}  // namespace voltur
