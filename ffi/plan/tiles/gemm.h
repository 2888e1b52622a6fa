// The tiles of the GEMM kernels.
#pragma once

#include <algorithm>

#include "plan/card.h"

namespace voltur::plan {

constexpr int kFragment = 16;  // a GEMM is made of 16 x 16 fragments
// Up to this depth a warp keeps its weights in registers, and only x moves.
constexpr int kStationaryDepth = 128;
constexpr int kDepthStep = 32;  // rows of the weights that pass through shared memory at a time

struct GemmTiles {
  bool stationary;
  int matrices;  // weight matrices that multiply the same x
  int warp_rows, warp_channels;
  int row_warps, channel_warps;
  int row_passes;       // over one tile of x; more of them make the accumulator smaller
  int resident_blocks;  // on one multiprocessor; this caps the registers
  int padding;          // elements after each shared row, where the tile cannot swizzle
  int results;          // matrices whose results go on to shared memory

  constexpr int rows() const { return warp_rows * row_warps * row_passes; }
  constexpr int channels() const { return warp_channels * channel_warps; }
  constexpr int warps() const { return row_warps * channel_warps; }
  constexpr int threads() const { return kWarpSize * warps(); }
  constexpr int x_depth() const { return stationary ? kStationaryDepth : kDepthStep; }

  // Shared memory: two stages of x; the weights or the results; and float32 tables of the biases
  // and scales, and of two stages of a RowFactors per row.
  constexpr int tile_bytes(int rows, int columns) const { return rows * (columns + padding) * 2; }
  constexpr int result_bytes() const {
    return results * std::max(tile_bytes(rows(), channels()), tile_bytes(channels(), rows()));
  }
  constexpr int weight_offset() const { return 2 * tile_bytes(rows(), x_depth()); }
  constexpr int bias_offset() const {
    const int weights = matrices * tile_bytes(kDepthStep, channels());
    return weight_offset() + std::max((stationary ? 1 : 2) * weights, result_bytes());
  }
  constexpr int factor_offset() const { return bias_offset() + matrices * channels() * 8; }
  constexpr int shared_bytes() const { return factor_offset() + 2 * rows() * 8; }
};

// For the resident-A GEMMs, whose warps all have the same tile; see plan/resident_a.h.
struct ResidentATiles {
  // The threads that an SM should hold, which cap the registers. The last two are for kernels with
  // two accumulators, of which the second has one M tile or two.
  int linear_threads, gated_threads, two_layer_threads[2];
  int max_m_tiles;  // two halve the weights' traffic, where shared memory and registers allow
  int deep_warps, wide_warps;  // of a linear layer with over 2 K tiles, or at least 8 N tiles
};

}  // namespace voltur::plan
