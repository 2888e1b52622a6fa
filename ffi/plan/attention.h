// Which attention kernel serves a problem, with what tiles and on what grid.
#pragma once

#include <algorithm>

#include "plan/card.h"

namespace voltur::plan {

constexpr int kMaxHeadDim = 128;
constexpr int kKeyTile = 32;  // keys between two barriers; their visibility is one 32-bit word

// How the terms that differ from query to query reach the scores. A key mask works with all three.
enum class BiasPath {
  kNone,
  kAligned,  // float16 rows that start on 16-byte boundaries
  kGeneral,  // any dtype and broadcast, or a mask per query: merged into a float32 tile
};

struct AttentionTiles {
  int head_dim;
  BiasPath bias;
  int warp_queries;     // queries of one warp
  int query_warps;      // warps that share a batch row's keys and values
  int batch_rows;       // batch rows that share one bias tile
  int resident_blocks;  // on one multiprocessor; this caps the registers
  bool queries_in_registers = true;

  constexpr int queries() const { return warp_queries * query_warps; }
  constexpr int threads() const { return kWarpSize * query_warps * batch_rows; }

  // Shared memory holds two stages, each [keys, values] per batch row and then the bias. Queries
  // that move on to registers only borrow the second stage.
  constexpr int key_bytes() const { return kKeyTile * head_dim * 2; }
  constexpr int bias_offset() const { return 2 * key_bytes() * batch_rows; }
  constexpr int stage_bytes() const {
    const int element = bias == BiasPath::kNone ? 0 : bias == BiasPath::kGeneral ? 4 : 2;
    return bias_offset() + queries() * kKeyTile * element;
  }
  constexpr int query_offset() const { return stage_bytes() * (queries_in_registers ? 1 : 2); }
  constexpr int shared_bytes() const {
    return std::max(2 * stage_bytes(), query_offset() + batch_rows * queries() * head_dim * 2);
  }
};

// Narrow heads do so little work per score that the bias traffic decides their speed.
constexpr bool is_narrow(int head_dim) { return head_dim <= 32; }

constexpr AttentionTiles attention_tiles(Architecture architecture, int head_dim, BiasPath bias) {
  const bool volta = architecture == Architecture::kSm70;
  if (is_narrow(head_dim)) {
    const int resident_blocks = volta && head_dim == 32 && bias == BiasPath::kAligned ? 2 : 3;
    if (bias == BiasPath::kNone || bias == BiasPath::kGeneral) {
      return {head_dim, bias, 32, 4, 1, resident_blocks};
    }
    return {head_dim, bias, 32, 2, 2, resident_blocks};
  }
  if (head_dim == 64) return {head_dim, bias, 32, 4, 1, 2};
  // Volta's tile has 32 rows, whose sums at this width leave no registers for the queries.
  if (volta) return {head_dim, bias, 32, bias == BiasPath::kNone ? 8 : 4, 1, 1, false};
  return {head_dim, bias, 16, 4, 1, 2};
}

// Volta's widest heads lack the registers to hold a bias tile on its way in.
constexpr bool has_instance(Architecture architecture, int head_dim, BiasPath bias) {
  return bias != BiasPath::kAligned || architecture != Architecture::kSm70 || head_dim <= 64;
}

struct AttentionProblem {
  int64_t groups, batch, heads, queries, keys, key_dim, value_dim;
  float scale;
  bool has_bias = false;
  bool bias_is_aligned =
      false;  // float16, broadcast over neither queries nor keys, in whole chunks
  bool bias_varies_by_batch = false;
  bool mask_varies_by_query = false;
};

struct AttentionPlan {
  bool tiled;            // false: too few scores for a tile, so each query takes a few threads
  AttentionTiles tiles;  // only head_dim matters when not tiled
  bool heads_outermost;  // finish a head before the next, so that its bias stays in L2
  Launch launch;
};

// Rows are read 16 bytes at a time. Python pads a head to this width and the kernel to the tile's.
constexpr int64_t stored_head_dim(int64_t head_dim) { return round_up(head_dim, kChunkHalves); }

// Python also pads a float16 bias's rows to whole chunks, if that copy is no larger than the
// queries, so that extra memory stays linear in the length. AlphaFold's pair bias is 1/32 of them.
constexpr int64_t stored_bias_keys(int64_t keys, int64_t bias_elements, int64_t query_elements) {
  return keys > 1 && bias_elements <= query_elements ? round_up(keys, kChunkHalves) : keys;
}

inline BiasPath choose_bias_path(Architecture architecture, const AttentionProblem& problem,
                                 int head_dim) {
  if (problem.mask_varies_by_query) return BiasPath::kGeneral;
  if (!problem.has_bias) {
    // Without a bias the scale is applied after the maximum, so it must keep the order.
    return problem.scale > 1e-30f && problem.scale < 1e30f ? BiasPath::kNone : BiasPath::kGeneral;
  }
  const bool aligned = problem.bias_is_aligned &&
                       !(is_narrow(head_dim) && problem.bias_varies_by_batch) &&
                       has_instance(architecture, head_dim, BiasPath::kAligned);
  return aligned ? BiasPath::kAligned : BiasPath::kGeneral;
}

inline AttentionPlan plan_attention(Architecture architecture, const AttentionProblem& problem) {
  require_within("the query and key head dim", problem.key_dim, kMaxHeadDim);
  require_within("the value head dim", problem.value_dim, kMaxHeadDim);
  require_within("the query length", problem.queries, kMaxAxis);
  require_within("the key length", problem.keys, kMaxAxis);
  require_within("the number of heads", problem.heads, kMaxAxis / kMaxHeadDim);
  require_within("the batch size", problem.batch, kMaxAxis);
  const int head_dim =
      power_of_two_from(stored_head_dim(std::max(problem.key_dim, problem.value_dim)));
  const AttentionTiles tiles =
      attention_tiles(architecture, head_dim, choose_bias_path(architecture, problem, head_dim));
  const int64_t heads = problem.groups * problem.heads;

  if (problem.keys <= kKeyTile && problem.queries * problem.keys <= 128) {
    const int threads = 128;
    const int64_t lanes = heads * problem.batch * problem.queries * (head_dim / kChunkHalves);
    return {false, tiles, false, checked({divide_up(lanes, threads), threads, 0})};
  }
  const double bias_bytes = 2.0 * problem.heads * problem.queries * problem.keys;
  const bool heads_outermost =
      problem.has_bias && bias_bytes > planned_card(architecture).l2_bytes / 2;
  const int64_t blocks = heads * divide_up(problem.batch, tiles.batch_rows) *
                         divide_up(problem.queries, tiles.queries());
  return {true, tiles, heads_outermost, checked({blocks, tiles.threads(), tiles.shared_bytes()})};
}

}  // namespace voltur::plan
