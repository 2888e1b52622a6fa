// Which attention kernel serves a problem, and on what grid.
#pragma once

#include "plan/tiles.h"

namespace voltur::plan {

constexpr int kMaxHeadDim = 256;
// With an offset, this also bounds the lengths, so that an open side of the band stays open.
constexpr int kMaxQueryOffset = kMaxAxis / 2;

struct AttentionProblem {
  int64_t groups, batch, heads, key_heads, queries, keys, key_dim, value_dim;
  float scale;
  bool needs_general_path = false;  // for anything but its bias and its scale
  bool has_bias = false;
  bool bias_is_aligned = false;  // see BiasPath; broadcast over neither queries nor keys
  bool bias_varies_by_batch = false;
  bool is_bfloat16 = false;
  bool is_float32 = false;
  bool has_mixed_bias = false;  // a bfloat16 one beside float16 arrays
};

// Modules that keep bfloat16 in float16 between their kernels leave the bias as it is.
constexpr bool aligns_mixed_bias(Architecture architecture, Pass pass) {
  return pass == Pass::kForward && !has_bfloat16(architecture);
}

// Whether the arrays reach the tensor cores as float16 times a power of two.
constexpr bool is_rescaled(Architecture architecture, const AttentionProblem& problem) {
  return problem.is_float32 || (problem.is_bfloat16 && !has_bfloat16(architecture));
}

struct AttentionPlan {
  bool tiled;            // false: each row takes a few threads
  AttentionTiles tiles;  // only pass and head_dim matter when not tiled
  bool heads_outermost;  // finish a head before the next, so that its bias stays in L2
  Launch launch;
};

// Rows are read 16 bytes at a time. Python pads a head to this width and the kernel to the tile's.
constexpr int64_t stored_head_dim(int64_t head_dim) { return round_up(head_dim, kChunkElements); }

// Python also pads a 16-bit bias's rows to whole chunks, if that copy is no larger than the
// queries, so that extra memory stays linear in the length. AlphaFold's pair bias is 1/32 of them.
constexpr int64_t stored_bias_keys(int64_t keys, int64_t bias_elements, int64_t query_elements) {
  return keys > 1 && bias_elements <= query_elements ? round_up(keys, kChunkElements) : keys;
}

constexpr bool fills_a_tile(int64_t queries, int64_t keys) {
  return keys > 32 || queries * keys > 128;
}

// Whether the forward kernel can multiply its output by a gate.
constexpr bool takes_gate(const AttentionProblem& problem) {
  return !problem.is_float32 && fills_a_tile(problem.queries, problem.keys) &&
         is_narrow(std::max(problem.key_dim, problem.value_dim));
}

inline void check_limits(const AttentionProblem& problem) {
  require_within("the query and key head dim", problem.key_dim, kMaxHeadDim);
  require_within("the value head dim", problem.value_dim, kMaxHeadDim);
  require_within("the query length", problem.queries, kMaxAxis);
  require_within("the key length", problem.keys, kMaxAxis);
  require_within("the number of heads", problem.heads, kMaxAxis / kMaxHeadDim);
  require_within("the batch size", problem.batch, kMaxAxis);
  require_within("the number of groups", problem.groups, kMaxAxis);
}

// Without a bias the scale is applied after the mask, so it must keep the order.
constexpr bool keeps_order(float scale) { return scale > 1e-30f && scale < 1e30f; }

inline AttentionTiles choose_tiles(Architecture architecture, Pass pass,
                                   const AttentionProblem& problem, int head_dim) {
  const AttentionTable table = card_tiles(architecture).attention;
  const bool rescaled = is_rescaled(architecture, problem);
  AttentionTiles general = table.tiles(table.find(pass, head_dim, kGeneral), rescaled);
  if (trims(architecture)) general = general.trimmed(head_dim);
  const int fast = table.find(pass, head_dim, problem.has_bias ? kAligned : kNone);
  if (fast < 0 || problem.needs_general_path) return general;
  const AttentionTiles tiles = table.tiles(fast, rescaled);
  const bool aligned =
      problem.bias_is_aligned && (!problem.has_mixed_bias || aligns_mixed_bias(architecture, pass));
  const bool suits = problem.has_bias
                         ? aligned && !(tiles.batch_rows > 1 && problem.bias_varies_by_batch)
                         : keeps_order(problem.scale) && tiles.depth <= general.depth;
  return suits ? tiles : general;
}

// The general path takes any problem.
constexpr bool has_general_path(Architecture architecture) {
  for (Pass pass : {kForward, kBwdDq, kBwdDkv}) {
    if (card_tiles(architecture).attention.find(pass, kMaxHeadDim, kGeneral) < 0) return false;
  }
  return true;
}
static_assert(has_general_path(Architecture::kSm70) && has_general_path(Architecture::kSm75) &&
              has_general_path(Architecture::kSm80));

inline AttentionPlan plan_attention(Architecture architecture, Pass pass,
                                    const AttentionProblem& problem) {
  check_limits(problem);
  const int stored = stored_head_dim(std::max(problem.key_dim, problem.value_dim));
  const int head_dim = power_of_two_from(stored);
  const bool bwd_dkv = pass == Pass::kBwdDkv;
  const int64_t heads = problem.groups * (bwd_dkv ? problem.key_heads : problem.heads);
  const int64_t rows = bwd_dkv ? problem.keys : problem.queries;

  if (!fills_a_tile(problem.queries, problem.keys)) {
    const int threads = 128;
    const int64_t lanes = heads * problem.batch * rows * (head_dim / kChunkElements);
    AttentionTiles tiles{};
    tiles.pass = pass;
    tiles.head_dim = head_dim;
    return {false, tiles, false, checked({divide_up(lanes, threads), threads, 0})};
  }
  const AttentionTiles tiles = choose_tiles(architecture, pass, problem, stored);
  const double bias_bytes = 2.0 * problem.heads * problem.queries * problem.keys;
  const bool heads_outermost =
      problem.has_bias && bias_bytes > planned_card(architecture).l2_bytes / 2;
  const int64_t blocks = heads * divide_up(problem.batch, tiles.batch_rows) *
                         divide_up(rows, tiles.rows()) *
                         (tiles.forward() ? divide_up(problem.value_dim, tiles.slice()) : 1);
  return {true, tiles, heads_outermost, checked({blocks, tiles.threads(), tiles.shared_bytes()})};
}

// Tensor cores truncate: each step of a sum loses about 2^-24 of it, always toward zero. So a
// call sums over a section of at most this many columns, and sections are added in float32. The
// loss then stays within half of float16's tolerance.
constexpr int64_t section_columns(Architecture architecture, Pass pass,
                                  int64_t heads_per_key_head = 1) {
  const int64_t depth = planned_card(architecture).mma_depth;
  const int64_t steps = pass == Pass::kForward ? 4096 : 12288;
  const int64_t heads = pass == Pass::kBwdDkv ? heads_per_key_head : 1;
  return round_up(divide_up(steps * depth, heads), kWarpSize);
}

// The rows of a tile share an amax if the least of theirs is at least this share of the largest.
constexpr int kAmaxRows = 32;
constexpr float kSharedAmaxRange = 0x1p-8f;

// The pass ahead of attention. A block takes kAmaxRows rows: one tile, or if a head has few rows
// and they need no amaxes, the smaller tiles of several heads.
struct PreparePlan {
  int row_lanes, tile_rows, tiles;
  Launch launch;
};

inline PreparePlan plan_prepare(int64_t heads, int64_t rows, int64_t dim, bool converts) {
  const int row_lanes = power_of_two_from(divide_up(dim, kChunkElements));
  const int tile_rows = converts || rows > kAmaxRows ? kAmaxRows : power_of_two_from(rows);
  const int tiles = divide_up(rows, tile_rows);
  require_within("the number of row tiles", heads * tiles, kMaxBlocks - kAmaxRows);
  return {
      row_lanes,
      tile_rows,
      tiles,
      {divide_up(heads * tiles, kAmaxRows / tile_rows), kAmaxRows * row_lanes, 2 * kAmaxRows * 4}};
}

}  // namespace voltur::plan
