// The tiles of the sm80 library, planned for Ampere and newer. card_tiles.h explains the tables.
#pragma once

#include "plan/tiles/card_tiles.h"

namespace voltur::plan::sm80 {

// clang-format off
// At a head dim of 32, a fourth block hides more latency than it costs to read the queries again at
// each step.
inline constexpr AttentionTiles kAttention[] = {
  //                       res-  warp   row  resid.             in         fetch always batch
  // pass   dim  bias     caled  rows warps  blocks step pieces regs stages late mixed  rows slices
  {kForward,   8, kNone,      0,   32,    4,     3,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward,  16, kNone,      0,   32,    4,     3,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward,  32, kNone,      0,   32,    4,     4,  32,     1,   0,     2,   0,    0,    1,    1},
  {kForward,  32, kNone,      1,   32,    4,     3,  32,     1,   0,     2,   0,    0,    1,    1},
  {kForward,  64, kNone,      0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward, 128, kNone,      0,   32,    4,     2,  32,     1,   0,     2,   0,    0,    1,    1},
  {kForward, 128, kNone,      1,   16,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward, 256, kNone,      0,   16,    4,     2,  32,     1,   2,     2,   0,    0,    1,    2},
  {kForward,   8, kAligned,   0,   32,    2,     3,  32,     1,   2,     2,   0,    0,    2,    1},
  {kForward,  16, kAligned,   0,   32,    2,     3,  32,     1,   2,     2,   0,    0,    2,    1},
  {kForward,  32, kAligned,   0,   32,    2,     4,  32,     1,   0,     2,   0,    0,    2,    1},
  {kForward,  64, kAligned,   0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward,  32, kGeneral,   0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward,  64, kGeneral,   0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward, 128, kGeneral,   0,   16,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kForward, 256, kGeneral,   0,   16,    4,     2,  32,     1,   2,     2,   0,    0,    1,    2},
  {kBwdDq,    32, kNone,      0,   32,    4,     3,  32,     2,   2,     2,   0,    0,    1,    1},
  {kBwdDq,    64, kNone,      0,   32,    4,     2,  32,     2,   2,     2,   0,    0,    1,    1},
  {kBwdDq,   128, kNone,      0,   16,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDq,    32, kAligned,   0,   32,    4,     3,  32,     2,   2,     2,   0,    0,    1,    1},
  {kBwdDq,    64, kAligned,   0,   32,    4,     2,  32,     2,   2,     2,   0,    0,    1,    1},
  {kBwdDq,    32, kGeneral,   0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDq,    64, kGeneral,   0,   32,    4,     2,  32,     2,   2,     2,   0,    0,    1,    1},
  {kBwdDq,   128, kGeneral,   0,   16,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDq,   256, kGeneral,   0,   16,    4,     1,  16,     1,   0,     1,   0,    0,    1,    2},
  {kBwdDkv,   32, kNone,      0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDkv,   64, kNone,      0,   16,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDkv,  128, kNone,      0,   16,    4,     2,  32,     2,   1,     2,   0,    0,    1,    1},
  {kBwdDkv,   32, kAligned,   0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDkv,   64, kAligned,   0,   16,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDkv,   32, kGeneral,   0,   32,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDkv,   64, kGeneral,   0,   16,    4,     2,  32,     1,   2,     2,   0,    0,    1,    1},
  {kBwdDkv,  128, kGeneral,   0,   16,    4,     2,  32,     2,   1,     2,   1,    0,    1,    1},
  {kBwdDkv,  128, kGeneral,   1,   16,    4,     2,  16,     1,   0,     2,   0,    0,    1,    1},
  {kBwdDkv,  256, kGeneral,   0,   16,    4,     1,  16,     1,   0,     1,   0,    0,    1,    2},
};

// With few rows a block is one warp, and the many blocks on an SM hide each other's reads.
inline constexpr AttentionTiles kPagedDecode[] = {
  {kForward,  64, kNone,      0,   16,    1,     8,  16,     1,   1,     1,   0,    0,    1,    1},
  {kForward, 128, kNone,      0,   16,    1,     8,  16,     1,   1,     1,   0,    0,    1,    1},
  {kForward, 256, kNone,      0,   16,    1,     8,  16,     1,   0,     1,   0,    0,    1,    2},
};

inline constexpr AttentionTiles kPagedPrefill[] = {
  {kForward,  64, kNone,      0,   32,    4,     2,  32,     1,   1,     2,   0,    0,    1,    1},
  {kForward, 128, kNone,      0,   32,    4,     2,  32,     1,   0,     2,   0,    0,    1,    1},
  {kForward, 256, kNone,      0,   16,    4,     2,  16,     1,   0,     1,   0,    0,    1,    2},
};

constexpr CardTiles card_tiles() {
  CardTiles tiles{};
  tiles.attention = kAttention;
  tiles.paged_decode = kPagedDecode;
  tiles.paged_prefill = kPagedPrefill;
  // Two blocks overlap their phases better than one.
  tiles.bias_gradient = {32, 2, 2, 2};
  //                          statio- matri- warp  warp    row  chan.    row resid.   pad-    re-
  //                            nary    ces  rows  chan.  warps  warps passes blocks   ding  sults
  tiles.gated               = {    1,     2,   64,    16,     1,     4,     1,     3,     0,     1};
  tiles.deep_gated          = {    0,     2,   64,    32,     2,     2,     1,     2,     0,     1};
  tiles.gated_backward      = {    1,     2,   16,    16,     1,     4,     4,     3,     0,     2};
  tiles.deep_gated_backward = {    0,     2,   32,    32,     2,     2,     1,     2,     0,     2};
  tiles.single              = {    0,     1,   64,    32,     2,     4,     1,     2,     0,     1};
  tiles.resident_a = {512, 384, {384, 256}, 2, 8, 8};
  return tiles;
}
// clang-format on

}  // namespace voltur::plan::sm80
