// Tiles and grid of the product loop: x [rows, depth] times weight matrices [depth, channels].
#pragma once

#include <algorithm>

#include "plan/card.h"

namespace voltur::plan {

constexpr int kPatch = 16;  // a product is made of 16 x 16 patches

struct ProjectionTiles {
  int matrices;  // weight matrices that multiply the same x
  int warp_rows, warp_channels;
  int row_warps, channel_warps;
  int depth_step;       // between two barriers
  int slabs;            // depth steps of x that shared memory holds; an x that fits is read once
  int resident_blocks;  // on one multiprocessor; this caps the registers
  int padding;          // halves after each shared row, where the tile cannot swizzle

  constexpr int rows() const { return warp_rows * row_warps; }
  constexpr int channels() const { return warp_channels * channel_warps; }
  constexpr int warps() const { return row_warps * channel_warps; }
  constexpr int threads() const { return kWarpSize * warps(); }

  // Shared memory: slabs of x, two stages of weights, a strip per warp that results leave through,
  // and float32 tables of a factor per row and two stages of biases.
  constexpr int tile_bytes(int rows, int columns) const { return rows * (columns + padding) * 2; }
  constexpr int slab_bytes() const { return tile_bytes(rows(), depth_step); }
  constexpr int weight_bytes() const { return tile_bytes(depth_step, channels()); }
  constexpr int strip_bytes() const {
    return tile_bytes(kPatch, std::max(warp_rows, warp_channels));
  }
  constexpr int weight_offset() const { return slabs * slab_bytes(); }
  constexpr int strip_offset() const { return weight_offset() + 2 * matrices * weight_bytes(); }
  constexpr int factor_offset() const { return strip_offset() + warps() * strip_bytes(); }
  constexpr int bias_offset() const { return factor_offset() + rows() * 4; }
  constexpr int shared_bytes() const { return bias_offset() + 2 * matrices * channels() * 4; }
};

constexpr ProjectionTiles gated_tiles(Architecture architecture) {
  if (architecture == Architecture::kSm70) return {2, 32, 32, 4, 2, 32, 4, 1, 8};
  if (architecture == Architecture::kSm75) return {2, 32, 32, 4, 2, 32, 4, 2, 0};
  return {2, 32, 32, 4, 2, 64, 2, 2, 0};
}

// Weight rows are read 16 bytes at a time, so Python pads them to this many channels.
constexpr int64_t stored_channels(int64_t channels) { return round_up(channels, kChunkHalves); }

struct ProjectionPlan {
  int block_channels;  // that one block walks through, a tile at a time
  Launch launch;
};

inline ProjectionPlan plan_gated(Architecture architecture, int64_t groups, int64_t rows,
                                 int64_t depth, int64_t channels) {
  require_within("the number of rows", rows, kMaxAxis);
  require_within("the input width", depth, kMaxAxis);
  require_within("the output width", channels, kMaxAxis);
  const ProjectionTiles tiles = gated_tiles(architecture);
  const int64_t row_tiles = groups * divide_up(rows, tiles.rows());
  const int64_t channel_tiles = divide_up(channels, tiles.channels());
  // A block takes all channels of its rows, unless that leaves too few blocks to fill the card.
  const int64_t wanted = 8 * planned_card(architecture).multiprocessors;
  const int64_t block_tiles = divide_up(channel_tiles, divide_up(wanted, row_tiles));
  const int64_t blocks = row_tiles * divide_up(channel_tiles, block_tiles);
  return {static_cast<int>(block_tiles * tiles.channels()),
          checked({blocks, tiles.threads(), tiles.shared_bytes()})};
}

}  // namespace voltur::plan
