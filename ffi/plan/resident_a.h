// Tiles and grids of the resident-A GEMMs. A block keeps some rows of x, the A operand, in shared
// memory. Each warp multiplies them by weights that it reads straight into registers.
#pragma once

#include <array>

#include "plan/gemm.h"

namespace voltur::plan {

// M counts rows, N channels and K depth. An M tile, an N tile and a K tile have these sizes.
constexpr int kWarpM = 64, kWarpN = 32, kBlockK = 64;
constexpr int kMaxResidentK = 256;
// Past that, a block takes half the rows, so that they still fit a T4's shared memory.
constexpr int kWideM = kWarpM / 2, kMaxWideK = 2 * kMaxResidentK;
constexpr int kMaxSideChannels = kFragment;

// Python packs weights as [N tile, depth / 16, fragment of the N tile, 256]. In a fragment, the
// depth has digits 0 to 2 of radices (2, 4, 2) and the channel digits 3 and 4 of (2, 8). This is
// their order, slowest first: for mma, that of the lanes' registers.
constexpr std::array<int, 5> fragment_order(Architecture architecture, bool channel_major) {
  if (architecture == Architecture::kSm70) return {0, 1, 2, 3, 4};
  return channel_major ? std::array{4, 1, 0, 3, 2} : std::array{4, 1, 3, 0, 2};
}

constexpr int a_tile_bytes(Architecture architecture, int rows = kWarpM) {
  return rows * (kBlockK + row_padding(architecture)) * 2;
}

// A warp's results leave through a tile of 32 rows of an N tile.
constexpr int staging_bytes(Architecture architecture) {
  return 32 * (kWarpN + row_padding(architecture)) * 2;
}

struct ResidentAPlan {
  int tile_rows;         // of an M tile: kWarpM or kWideM
  int m_tiles, n_warps;  // a block's warps: each M tile has this many, which take turns at N tiles
  Launch launch;
};

inline ResidentAPlan resident_a_plan(int64_t groups, int64_t rows, int tile_rows, int m_tiles,
                                     int n_warps, int bytes) {
  require_within("the number of rows", rows, kMaxAxis);
  const int64_t blocks = groups * divide_up(rows, m_tiles * tile_rows);
  return {tile_rows, m_tiles, n_warps, checked({blocks, m_tiles * n_warps * kWarpSize, bytes})};
}

inline int k_tiles_of(int64_t depth, int64_t most = kMaxResidentK) {
  require_within("the width", depth, most);
  return divide_up(depth, kBlockK);
}

constexpr int tile_rows_for(int64_t widest) { return widest > kMaxResidentK ? kWideM : kWarpM; }

// For a result of this width. A warp keeps one N tile of it, or two of half the rows.
constexpr int warps_for(int64_t width) { return width > 128 ? 8 : 4; }

// Shared memory: the resident A, each warp's staging tile, and two floats for each row.
inline ResidentAPlan plan_linear(Architecture architecture, int64_t groups, int64_t rows,
                                 int64_t depth, int64_t n_tiles, bool gated) {
  const int k_tiles = k_tiles_of(depth, kMaxWideK), tile_rows = tile_rows_for(depth);
  const ResidentATiles tiles = card_tiles(architecture).resident_a;
  const int warps =
      std::max(k_tiles > 2 ? tiles.deep_warps : 4, n_tiles >= 8 && !gated ? tiles.wide_warps : 4);
  return resident_a_plan(groups, rows, tile_rows, 1, warps,
                         k_tiles * a_tile_bytes(architecture, tile_rows) +
                             warps * staging_bytes(architecture) + tile_rows * 8);
}

// Each warp keeps its N tiles of the result in all M tiles. Shared memory: the resident A, and as
// much of the hidden layer as the warps make in one turn, where they stage their results too.
inline ResidentAPlan plan_transition(Architecture architecture, int64_t groups, int64_t rows,
                                     int64_t depth, int64_t width, bool gated) {
  k_tiles_of(width, kMaxWideK);
  const int k_tiles = k_tiles_of(depth, kMaxWideK), warps = warps_for(width);
  const int tile_rows = tile_rows_for(std::max(depth, width));
  const int m_tiles =
      warps == 8 && tile_rows == kWarpM ? card_tiles(architecture).resident_a.max_m_tiles : 1;
  const int hidden_k_tiles = warps / m_tiles * (gated ? kFragment : kWarpN) / kBlockK;
  const int k_tile_bytes = m_tiles * a_tile_bytes(architecture, tile_rows);
  return resident_a_plan(groups, rows, tile_rows, m_tiles, warps / m_tiles,
                         k_tiles * k_tile_bytes + std::max(hidden_k_tiles * k_tile_bytes,
                                                           warps * staging_bytes(architecture)));
}

// Shared memory: the resident A tiles of the product and of x, which then stage the results.
inline ResidentAPlan plan_triangle_output(Architecture architecture, int64_t groups, int64_t rows,
                                          int64_t product_width, int64_t depth, int64_t width) {
  k_tiles_of(width, kMaxWideK);
  const int k_tiles = k_tiles_of(product_width, kMaxWideK) + k_tiles_of(depth, kMaxWideK);
  const int64_t widest = std::max({product_width, depth, width});
  const int tile_rows = tile_rows_for(widest), warps = warps_for(widest);
  return resident_a_plan(groups, rows, tile_rows, 1, warps,
                         std::max(k_tiles * a_tile_bytes(architecture, tile_rows),
                                  warps * staging_bytes(architecture)));
}

}  // namespace voltur::plan
