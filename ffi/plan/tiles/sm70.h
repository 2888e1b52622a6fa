// The tiles of the sm70 library, planned for a V100. card_tiles.h explains the tables.
#pragma once

#include "plan/tiles/card_tiles.h"

namespace voltur::plan::sm70 {

// clang-format off
// m8n8k4's tile has 32 rows. From a head dim of 128 on, their accumulators leave no registers for
// the queries.
inline constexpr AttentionTiles kAttention[] = {
  //                       res-  warp   row  resid.             in         fetch always batch
  // pass   dim  bias     caled  rows warps  blocks step pieces regs stages late mixed  rows slices
  {kForward,   8, kNone,      0,   32,    4,     3,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward,  16, kNone,      0,   32,    4,     3,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward,  32, kNone,      0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward,  64, kNone,      0,   32,    4,     2,  32,     1,   2,     2,   1,    0,    1,    1},
  {kForward, 128, kNone,      0,   32,    8,     1,  32,     1,   0,     2,   1,    0,    1,    1},
  {kForward, 256, kNone,      0,   32,    4,     1,  16,     1,   0,     2,   1,    0,    1,    2},
  {kForward,   8, kAligned,   0,   32,    2,     3,  32,     1,   2,     2,   0,    0,    2,    1},
  {kForward,  16, kAligned,   0,   32,    2,     3,  32,     1,   2,     2,   0,    0,    2,    1},
  {kForward,  32, kAligned,   0,   32,    2,     2,  32,     1,   2,     2,   0,    0,    2,    1},
  {kForward,  64, kAligned,   0,   32,    4,     2,  32,     1,   2,     2,   1,    0,    1,    1},
  {kForward,  32, kGeneral,   0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward,  64, kGeneral,   0,   32,    4,     2,  32,     1,   2,     2,   1,    0,    1,    1},
  {kForward, 128, kGeneral,   0,   32,    8,     1,  16,     1,   0,     2,   1,    0,    1,    1},
  {kForward, 256, kGeneral,   0,   32,    4,     1,  16,     1,   0,     1,   1,    0,    1,    2},
  {kBwdDq,    32, kNone,      0,   32,    4,     2,  16,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDq,    64, kNone,      0,   32,    4,     2,  16,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDq,   128, kNone,      0,   32,    4,     1,  16,     1,   0,     2,   0,    0,    1,    2},
  {kBwdDq,    32, kAligned,   0,   32,    4,     2,  16,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDq,    64, kAligned,   0,   32,    4,     2,  16,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDq,    32, kGeneral,   0,   32,    4,     2,  16,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDq,    64, kGeneral,   0,   32,    4,     2,  16,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDq,   128, kGeneral,   0,   32,    4,     1,  16,     1,   0,     2,   0,    0,    1,    2},
  {kBwdDq,   256, kGeneral,   0,   32,    1,     2,  16,     1,   0,     1,   0,    0,    1,    4},
  {kBwdDkv,   32, kNone,      0,   32,    4,     2,  16,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDkv,   64, kNone,      0,   32,    4,     2,  16,     1,   0,     2,   0,    0,    1,    1},
  {kBwdDkv,  128, kNone,      0,   32,    4,     1,  16,     1,   0,     2,   0,    0,    1,    2},
  {kBwdDkv,   32, kAligned,   0,   32,    4,     2,  16,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDkv,   64, kAligned,   0,   32,    8,     1,  16,     2,   0,     2,   0,    1,    1,    1},
  {kBwdDkv,   64, kAligned,   1,   32,    4,     2,  16,     2,   0,     2,   0,    0,    1,    1},
  {kBwdDkv,   32, kGeneral,   0,   32,    4,     2,  16,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDkv,   64, kGeneral,   0,   32,    4,     2,  16,     1,   0,     2,   0,    0,    1,    1},
  {kBwdDkv,  128, kGeneral,   0,   32,    4,     1,  16,     1,   0,     1,   0,    0,    1,    2},
  {kBwdDkv,  128, kGeneral,   1,   32,    4,     1,  16,     1,   0,     2,   0,    0,    1,    2},
  {kBwdDkv,  256, kGeneral,   0,   32,    1,     2,  16,     1,   0,     1,   0,    0,    1,    4},
  {kBwdDkv,  256, kGeneral,   1,   32,    1,     2,  16,     2,   0,     1,   0,    1,    1,    4},
};

// With few rows a block is one warp, and the many blocks on an SM hide each other's reads.
// At a head dim of 256, one warp would lack the registers.
inline constexpr AttentionTiles kPagedDecode[] = {
  {kForward,  64, kNone,      0,   32,    1,     8,  16,     1,   1,     1,   0,    0,    1,    1},
  {kForward, 128, kNone,      0,   32,    1,     8,  16,     1,   0,     1,   0,    0,    1,    1},
  {kForward, 256, kNone,      0,   32,    4,     2,  16,     1,   0,     1,   0,    0,    1,    2},
};

inline constexpr AttentionTiles kPagedPrefill[] = {
  {kForward,  64, kNone,      0,   32,    4,     2,  16,     1,   1,     1,   0,    0,    1,    1},
  {kForward, 128, kNone,      0,   32,    4,     2,  16,     1,   0,     1,   0,    0,    1,    1},
  {kForward, 256, kNone,      0,   32,    4,     2,  16,     1,   0,     1,   0,    0,    1,    2},
};

constexpr CardTiles card_tiles() {
  CardTiles tiles{};
  tiles.attention = kAttention;
  tiles.paged_decode = kPagedDecode;
  tiles.paged_prefill = kPagedPrefill;
  // Two blocks would overlap their phases better, but their copies need too many registers.
  tiles.bias_gradient = {32, 4, 2, 1};
  // A wmma operand takes twice the registers.
  //                          statio- matri- warp  warp    row  chan.    row resid.   pad-    re-
  //                            nary    ces  rows  chan.  warps  warps passes blocks   ding  sults
  tiles.gated               = {    1,     2,   16,    16,     1,     4,     4,     2,     8,     1};
  tiles.deep_gated          = {    0,     2,   64,    32,     2,     2,     1,     2,     8,     1};
  tiles.gated_backward      = {    1,     2,   16,    16,     1,     4,     2,     2,     8,     2};
  tiles.deep_gated_backward = {    0,     2,   32,    32,     2,     2,     1,     2,     8,     2};
  tiles.single              = {    0,     1,   64,    32,     2,     4,     1,     1,     8,     1};
  tiles.resident_a = {256, 384, {256, 256}, 1, 4, 4};
  return tiles;
}
// clang-format on

}  // namespace voltur::plan::sm70
