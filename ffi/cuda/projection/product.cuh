// The product loop that projections are made of. A block takes a tile of rows and walks the
// channels a tile at a time; after each, an epilogue turns the sums into results.
//
// For channel-major results the transposed product is computed, so that either way a patch's rows
// are rows of the output.
#pragma once

#include "cuda/common/tile_copy.cuh"
#include "cuda/projection/projection.h"

namespace voltur {

using plan::kPatch;

template <class Config, bool kChannelMajor>
class ProductBlock {
  static constexpr plan::ProjectionTiles kTiles = Config::kTiles;
  static constexpr int kMatrices = kTiles.matrices;
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kDepthStep = kTiles.depth_step;
  static constexpr int kSlabs = kTiles.slabs;
  static constexpr int kWarpRows = kTiles.warp_rows;
  static constexpr int kWarpChannels = kTiles.warp_channels;
  static constexpr int kChannelWarps = kTiles.channel_warps;
  static constexpr int kRowPatches = kWarpRows / kPatch;
  static constexpr int kChannelPatches = kWarpChannels / kPatch;
  static constexpr uint32_t kWeightOffset = kTiles.weight_offset();
  static constexpr uint32_t kStripOffset = kTiles.strip_offset();
  static constexpr uint32_t kStripBytes = kTiles.strip_bytes();
  static constexpr uint32_t kFactorOffset = kTiles.factor_offset();
  static constexpr uint32_t kBiasOffset = kTiles.bias_offset();

  using Slab = PatchTile<kTiles.rows(), kDepthStep>;
  using WeightTile = PatchTile<kDepthStep, kTiles.channels()>;
  using Strip = PatchTile<kPatch, kChannelMajor ? kWarpRows : kWarpChannels>;
  using SlabCopy = TileCopy<Slab, kThreads, Edge::kZero>;
  using WeightCopy = TileCopy<WeightTile, kThreads, Edge::kZero>;
  static constexpr int kRows = Slab::kRows;
  static constexpr int kChannels = WeightTile::kColumns;

  static_assert(kTiles.shared_bytes() <= plan::planned_card(kArchitecture).shared_bytes);
  static_assert(Slab::kBytes == kTiles.slab_bytes() && WeightTile::kBytes == kTiles.weight_bytes());
  static_assert(kMatrices == 2 && kSlabs >= 2 && kRows <= kThreads && 2 * kChannels <= kThreads);
  static_assert(PatchLayout::kScratchBytes <= kStripBytes);

 public:
  struct Sums {
    Patch patch[kMatrices][kRowPatches][kChannelPatches];
  };

  VOLTUR_DEVICE explicit ProductBlock(const ProductArguments& args)
      : args_(args),
        warp_(warp_index()),
        warp_row_(warp_ / kChannelWarps * kWarpRows),
        warp_channel_(warp_ % kChannelWarps * kWarpChannels),
        layout_(strip().base) {
    uint32_t index = block_index();
    const int spans = (args.channels + args.block_channels - 1) / args.block_channels;
    channel_ = take_digit(index, spans) * args.block_channels;
    row_ = take_digit(index, (args.rows + kRows - 1) / kRows) * kRows;
    group_ = index;
  }

  // Calls epilogue(sums) for each tile of channels.
  template <class Epilogue>
  VOLTUR_DEVICE void run(Epilogue epilogue) {
    const int last_channel = std::min(channel_ + args_.block_channels, args_.channels);
    const int steps = (args_.depth + kDepthStep - 1) / kDepthStep;
    const bool resident = steps <= kSlabs;
    WeightCopy weights[kMatrices] = {WeightCopy(weight_matrix(0)), WeightCopy(weight_matrix(1))};
    const auto each_matrix = [&](auto act) {
#pragma unroll
      for (int m = 0; m < kMatrices; ++m) act(m);
    };

    each_matrix([&](int m) { weights[m].fetch(weight_tile(0, m)); });
    load_first_slabs(resident ? steps : 1);
    each_matrix([&](int m) { weights[m].land(weight_tile(0, m)); });
    sync_transfers();

    uint32_t stage = 0;
#pragma unroll 1
    for (; channel_ < last_channel; channel_ += kChannels, bias_stage_ ^= 1) {
      const float bias = fetch_bias();
      Sums sums{};
#pragma unroll 1
      for (int step = 0; step < steps; ++step, stage ^= 1) {
        const int next = step + 1 < steps ? step + 1 : 0;
        const bool more = next != 0 || channel_ + kChannels < last_channel;
        const bool stream_x = more && !resident;
        if (more) {
          each_matrix([&](int m) {
            weights[m].move((next - step) * kDepthStep, next == 0 ? kChannels : 0);
            weights[m].fetch(weight_tile(stage ^ 1, m));
          });
        }
        SlabCopy x(x_matrix(next));
        if (stream_x && x_is_chunked()) x.fetch(slab(stage ^ 1));
        multiply(sums, slab(resident ? step : stage), stage);
        if (more) each_matrix([&](int m) { weights[m].land(weight_tile(stage ^ 1, m)); });
        if (stream_x) land_slab(x, slab(stage ^ 1), next);
        if (next == 0) land_bias(bias);
        sync_transfers();
      }
      epilogue(sums);
    }
  }

  // Replaces each sum of matrix 0 by combine(the matrices' sums plus biases, the row's factor).
  template <class Combine>
  VOLTUR_DEVICE void combine(Sums& sums, Combine combine) const {
#pragma unroll
    for (int c = 0; c < kChannelPatches; ++c) {
#pragma unroll
      for (int s = 0; s < 8; ++s) {
        const uint32_t row = warp_row_ + (kChannelMajor ? layout_.column(s) : layout_.row(s));
        const uint32_t channel =
            warp_channel_ + (kChannelMajor ? layout_.row(s) : layout_.column(s));
#pragma unroll
        for (int r = 0; r < kRowPatches; ++r) {
          float values[kMatrices];
#pragma unroll
          for (int m = 0; m < kMatrices; ++m) {
            values[m] = sums.patch[m][r][c].slot[s] +
                        shared_load<float>(bias_entry(channel) + 4 * (m * kChannels + c * kPatch));
          }
          sums.patch[0][r][c].slot[s] =
              combine(values, shared_load<float>(kFactorOffset + 4 * row + 4 * r * kPatch));
        }
      }
    }
  }

  // Writes the sums of matrix 0, 16 rows of the output at a time.
  VOLTUR_DEVICE void store(const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < (kChannelMajor ? kChannelPatches : kRowPatches); ++i) {
#pragma unroll
      for (int j = 0; j < Strip::kColumns / kPatch; ++j) {
        layout_.store(kChannelMajor ? sums.patch[0][j][i] : sums.patch[0][i][j], strip(),
                      j * kPatch);
      }
      sync_warp();
      store_strip(row_ + warp_row_ + (kChannelMajor ? 0 : i * kPatch),
                  channel_ + warp_channel_ + (kChannelMajor ? i * kPatch : 0));
      sync_warp();
    }
  }

 private:
  static VOLTUR_DEVICE Slab slab(uint32_t index) { return {index * Slab::kBytes}; }
  static VOLTUR_DEVICE WeightTile weight_tile(uint32_t stage, int matrix) {
    return {kWeightOffset + (stage * kMatrices + matrix) * WeightTile::kBytes};
  }
  VOLTUR_DEVICE Strip strip() const { return {kStripOffset + warp_ * kStripBytes}; }
  VOLTUR_DEVICE uint32_t bias_entry(uint32_t index) const {
    return kBiasOffset + 4 * (bias_stage_ * kMatrices * kChannels + index);
  }

  VOLTUR_DEVICE Matrix<const Half> x_matrix(int step) const {
    const Half* x = args_.x.data + group_ * args_.x.group_stride;
    return Matrix<const Half>{x, args_.depth, args_.rows, args_.depth}.from(row_,
                                                                            step * kDepthStep);
  }

  VOLTUR_DEVICE Matrix<const Half> weight_matrix(int m) const {
    const Half* weights = args_.weights[m].data + group_ * args_.weights[m].group_stride;
    const int pitch = plan::stored_channels(args_.channels);
    return Matrix<const Half>{weights, pitch, args_.depth, pitch}.from(0, channel_);
  }

  VOLTUR_DEVICE bool x_is_chunked() const { return args_.depth % kChunkHalves == 0; }

  // An x whose rows are not whole chunks is not fetched ahead, but read here.
  VOLTUR_DEVICE void land_slab(const SlabCopy& copy, const Slab& tile, int step) const {
    if (x_is_chunked()) return copy.land(tile);
    load_elements<kThreads>(tile, x_matrix(step));
  }

  // Has all the reads in flight together, the row factors' too.
  template <int kIndex = 0>
  VOLTUR_DEVICE void load_first_slabs(int count) const {
    if constexpr (kIndex == kSlabs) {
      const Grouped<AnyArray>& factors = args_.row_factors;
      const int row = std::min<int>(row_ + thread_index(), args_.rows - 1);
      if (thread_index() < kRows) {
        shared_store(kFactorOffset + 4 * thread_index(),
                     load_any(factors.data, group_ * factors.group_stride + row, 1));
      }
    } else {
      SlabCopy copy(x_matrix(kIndex));
      if (kIndex < count && x_is_chunked()) copy.fetch(slab(kIndex));
      load_first_slabs<kIndex + 1>(count);
      if (kIndex < count) land_slab(copy, slab(kIndex), kIndex);
    }
  }

  // A thread carries one entry of the bias table.
  VOLTUR_DEVICE float fetch_bias() const {
    const int channel = channel_ + thread_index() % kChannels;
    if (thread_index() >= kMatrices * kChannels || channel >= args_.channels) return 0;
    const Grouped<AnyArray> bias = thread_index() < kChannels ? args_.biases[0] : args_.biases[1];
    return load_any(bias.data, group_ * bias.group_stride + channel, 0);
  }

  VOLTUR_DEVICE void land_bias(float bias) const {
    if (thread_index() < kMatrices * kChannels) shared_store(bias_entry(thread_index()), bias);
  }

  VOLTUR_DEVICE void multiply(Sums& sums, const Slab& x, uint32_t stage) const {
#pragma unroll
    for (int k = 0; k < kDepthStep; k += kPatch) {
      PatchOperand rows[kRowPatches];
#pragma unroll
      for (int r = 0; r < kRowPatches; ++r) {
        rows[r] =
            load_patch<!kChannelMajor, kChannelMajor>(x.from_row(warp_row_), r * kPatch, 0, k);
      }
#pragma unroll
      for (int n = 0; n < kMatrices * kChannelPatches; ++n) {
        const int m = n / kChannelPatches, c = n % kChannelPatches;
        const PatchOperand channels = load_patch<kChannelMajor, kChannelMajor>(
            weight_tile(stage, m), k, warp_channel_, c * kPatch);
#pragma unroll
        for (int r = 0; r < kRowPatches; ++r) {
          multiply_patches<kChannelMajor>(sums.patch[m][r][c], kChannelMajor ? channels : rows[r],
                                          kChannelMajor ? rows[r] : channels);
        }
      }
    }
  }

  // A strip may straddle the two parts, and then goes to both.
  VOLTUR_DEVICE void store_strip(int row, int channel) const {
    constexpr int kStripChannels = kChannelMajor ? kPatch : kWarpChannels;
    const int width = args_.part_channels;
    const int end = std::min(channel + kStripChannels, args_.channels);
#pragma unroll 1
    for (int first = channel < width ? 0 : width; first < end; first += width) {
      Half* part =
          (first == 0 ? args_.parts[0] : args_.parts[1]) + int64_t{group_} * args_.rows * width;
      const int skip = std::max(first - channel, 0);
      const Matrix<Half> target =
          kChannelMajor
              ? Matrix<Half>{part, args_.rows, width, args_.rows}.from(channel - first, row)
              : Matrix<Half>{part, width, args_.rows, width}.from(row, channel - first);
      if (skip == 0 && target.pitch % kChunkHalves == 0) {
        store_tile(strip(), target);
      } else {
        store_elements(strip(), target, kChannelMajor ? skip : 0, kChannelMajor ? 0 : skip);
      }
    }
  }

  const ProductArguments& args_;
  uint32_t warp_, warp_row_, warp_channel_;
  PatchLayout layout_;
  int group_, row_, channel_;
  uint32_t bias_stage_ = 0;
};

}  // namespace voltur
