// The resident-A GEMMs' mainloop. It has no barrier and copies nothing: the rows stay in
// shared memory, and no other warp needs this one's weights at the same time.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/gemm/resident_a/resident_a.h"
#include "cuda/scaling/amax.cuh"

namespace voltur {

using plan::kBlockK;
using plan::kFragment;
using plan::kWarpM;
using plan::kWarpN;

constexpr int kFragmentsM = kWarpM / kFragment;
constexpr int kFragmentsN = kWarpN / kFragment;

// M tiles of kRows rows in shared memory.
template <int kRows = kWarpM>
struct ResidentA {
  using Tile = FragmentTile<kRows, kBlockK>;
  static_assert(Tile::kBytes == plan::a_tile_bytes(kArchitecture, kRows));

  uint32_t base;
  int k_tiles;

  VOLTUR_DEVICE Tile k_tile(int m_tile, int index) const {
    return {base + (m_tile * k_tiles + index) * Tile::kBytes};
  }
  VOLTUR_DEVICE ResidentA from_m_tile(int m_tile) const {
    return {k_tile(m_tile, 0).base, k_tiles};
  }
};

// If channel-major, each fragment is transposed.
template <int kRows = kWarpM>
struct WarpAccumulator {
  static constexpr int kFragments = kRows / kFragment;
  Fragment fragment[kFragments][kFragmentsN];

  // Calls visit(row fragment, slot).
  template <class Visit>
  static VOLTUR_DEVICE void for_each_slot(Visit visit) {
#pragma unroll
    for (int n = 0; n < kFragments * 8; ++n) visit(n / 8, n % 8);
  }
};

constexpr int kKTileWeights = kBlockK * kWarpN;

constexpr int kStepWeights = kFragment * kWarpN;

// Where this lane starts to read an N tile.
VOLTUR_DEVICE const Half* n_tile_weights(const PackedLayer& layer, int group, int n_tile) {
  return layer.weights.data + group * layer.weights.group_stride +
         unhoisted(n_tile * layer.k_tiles * kKTileWeights + packed_fragment_start());
}

// Reads a warp's weights kAhead steps of depth before their use, from one N tile on into the next.
// If kByLeaps, all N tiles are of one layer, and an int leads to the next: that saves registers.
template <class Stored, bool kChannelMajor, bool kByLeaps = false>
class WeightStream {
  static constexpr int kSteps = kBlockK / kFragment, kAhead = 2;
  static_assert(kSteps % kAhead == 0);

 public:
  VOLTUR_DEVICE explicit WeightStream(const Half* first) : k_tile_(first) {
#pragma unroll
    for (int step = 0; step < kAhead; ++step) fetch(first, step);
  }

  // acc += resident A * the current N tile. The stream then stands at `next`.
  template <int kRows, int kTileRows>
  VOLTUR_DEVICE void mma(WarpAccumulator<kRows>& acc, const ResidentA<kTileRows>& resident_a,
                         const Half* next) {
    const int leap = kByLeaps ? next - k_tile_ - (resident_a.k_tiles - 1) * kKTileWeights : 0;
#pragma unroll 1
    for (int k_tile = 0; k_tile < resident_a.k_tiles; ++k_tile) {
      const bool last = k_tile + 1 >= resident_a.k_tiles;
      const Half* following = kByLeaps ? k_tile_ + (last ? leap : kKTileWeights)
                              : last   ? next
                                       : k_tile_ + kKTileWeights;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int r = 0; r < kRows / kFragment; ++r) {
          const OperandFragment rows = load_fragment<!kChannelMajor, kChannelMajor>(
              resident_a.k_tile(r * kFragment / kTileRows, k_tile), r * kFragment % kTileRows, 0,
              step * kFragment);
#pragma unroll
          for (int c = 0; c < kFragmentsN; ++c) {
            const OperandFragment& weights = ring_[step % kAhead][c];
            mma_fragments<TensorElement<Stored>, kChannelMajor>(
                acc.fragment[r][c], kChannelMajor ? weights : rows, kChannelMajor ? rows : weights);
          }
        }
        fetch(step + kAhead < kSteps ? k_tile_ : following, (step + kAhead) % kSteps);
      }
      k_tile_ = following;
    }
  }

 private:
  VOLTUR_DEVICE void fetch(const Half* k_tile, int step) {
#pragma unroll
    for (int c = 0; c < kFragmentsN; ++c) {
      ring_[step % kAhead][c] = load_packed_fragment<kChannelMajor>(k_tile + step * kStepWeights +
                                                                    c * kFragment * kFragment);
    }
  }

  const Half* k_tile_;
  OperandFragment ring_[kAhead][kFragmentsN];
};

// The biases, and the scales if any, of a lane's slots in an N tile.
template <class Stored, bool kChannelMajor = false>
class BiasAndScale {
 public:
  VOLTUR_DEVICE BiasAndScale(const PackedLayer& layer, int group, int n_tile,
                             const FragmentLayout& layout) {
    const auto channel = [&](int s) -> int {
      return kChannelMajor ? layout.row(s) : layout.column(s);
    };
    const float* first =
        layer.terms.data + group * layer.terms.group_stride + n_tile * kWarpN + channel(0);
#pragma unroll
    for (int n = 0; n < kFragmentsN * 8; ++n) {
      const int c = n / 8, s = n % 8;
      const float* bias = first + (channel(s) - channel(0) + c * kFragment);
      bias_[c][s] = global_load<float>(bias);
      scale_[c][s] = kIsRescaled<Stored> ? global_load<float>(bias + layer.n_tiles * kWarpN) : 1;
    }
  }

  VOLTUR_DEVICE void follow_row_scales() {
#pragma unroll
    for (int n = 0; n < kFragmentsN * 8; ++n)
      scale_[n / 8][n % 8] = as_second_scale(scale_[n / 8][n % 8]);
  }

  // The layer's value, from a sum.
  template <class Accumulator>
  VOLTUR_DEVICE float value(const Accumulator& acc, int r, int c, int s) const {
    return fmaf(acc.fragment[r][c].slot[s], scale_[c][s], bias_[c][s]);
  }

  template <class Accumulator, class Activate>
  VOLTUR_DEVICE void apply(Accumulator& acc, Activate activate) const {
    Accumulator::for_each_slot([&](int r, int s) {
#pragma unroll
      for (int c = 0; c < kFragmentsN; ++c) {
        acc.fragment[r][c].slot[s] = activate(value(acc, r, c, s));
      }
    });
  }

 private:
  float bias_[kFragmentsN][8], scale_[kFragmentsN][8];
};

}  // namespace voltur
