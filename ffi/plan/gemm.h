// The grid of a GEMM: x [rows, depth] times weight matrices [depth, channels].
#pragma once

#include <algorithm>

#include "plan/tiles.h"

namespace voltur::plan {

constexpr GemmTiles gated_tiles(Architecture architecture, bool stationary, bool backward) {
  const CardTiles tiles = card_tiles(architecture);
  if (backward) return stationary ? tiles.gated_backward : tiles.deep_gated_backward;
  return stationary ? tiles.gated : tiles.deep_gated;
}

// Whether the gated kernels take a bfloat16 x as it is. Otherwise Python rescales it.
constexpr bool rescales_rows(int64_t depth) { return depth <= kStationaryDepth; }

// Weight rows are read 16 bytes at a time, so Python pads them to this many channels.
constexpr int64_t stored_channels(int64_t channels) { return round_up(channels, kChunkElements); }

struct GemmPlan {
  bool stationary;
  int row_blocks;  // that take turns at the row tiles of one tile of channels
  Launch launch;
};

inline GemmPlan plan_gemm(const GemmTiles& tiles, int multiprocessors, int64_t groups, int64_t rows,
                          int64_t depth, int64_t channels) {
  require_within("the number of rows", rows, kMaxAxis);
  require_within("the input width", depth, kMaxAxis);
  require_within("the output width", channels, kMaxAxis);
  const int64_t columns = groups * divide_up(channels, tiles.channels());
  int64_t row_blocks = divide_up(rows, tiles.rows());
  if (tiles.stationary) {
    // Loading the weights is costly, so start no more blocks than the GPU runs at once.
    const int at_once = std::min(multiprocessors, kMostMultiprocessors) * tiles.resident_blocks;
    row_blocks = std::clamp<int64_t>(at_once / columns, 1, row_blocks);
  }
  return {tiles.stationary, static_cast<int>(row_blocks),
          checked({columns * row_blocks, tiles.threads(), tiles.shared_bytes()})};
}

inline GemmPlan plan_gated(Architecture architecture, bool backward, int multiprocessors,
                           int64_t groups, int64_t rows, int64_t depth, int64_t channels) {
  return plan_gemm(gated_tiles(architecture, depth <= kStationaryDepth, backward), multiprocessors,
                   groups, rows, depth, channels);
}

inline GemmPlan plan_single(Architecture architecture, int64_t groups, int64_t rows, int64_t depth,
                            int64_t channels) {
  return plan_gemm(card_tiles(architecture).single, 1, groups, rows, depth, channels);
}

}  // namespace voltur::plan
