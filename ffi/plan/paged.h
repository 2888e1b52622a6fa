// Tiles and grids of paged attention. A block's rows are the (token, query head) pairs that read
// one key head, so a group of heads shares one read of the keys.
#pragma once

#include "plan/attention.h"

namespace voltur::plan {

constexpr int kPageMultiple = 16;  // page sizes are multiples of this
constexpr int kLeastSplitKeys = 128;

// After the tiles: the amaxes of a step's keys and values, for two stages.
constexpr int kAmaxBytes = 2 * kWarpSize * 4;

constexpr int kMaxLatentDim = 512, kMaxRopeDim = 64;

struct PagedProblem {
  int64_t groups, batch, tokens, heads, key_heads, key_dim, value_dim, page_size, table_pages;
  // A dense cache has one page of any size for each sequence, and always takes the decoding tiles.
  bool is_dense = false;
  // Of a latent cache, whose one key head is the values and then this many rotated numbers.
  int64_t rope_dim = 0;
  // Sparse attention: the keys in a selection, and whether each token has its own.
  int64_t selected_keys = 0;
  bool selects_by_token = false;

  bool gathers() const { return rope_dim > 0 || selected_keys > 0; }
  // Rows that share their keys.
  int64_t rows() const { return (selects_by_token ? 1 : tokens) * (heads / key_heads); }
};

inline void check_limits(const PagedProblem& p) {
  const bool is_latent = p.rope_dim > 0;
  check_limits(AttentionProblem{p.groups, p.batch, p.heads, p.key_heads, p.tokens, 1,
                                is_latent ? 1 : p.key_dim, is_latent ? 1 : p.value_dim, 1});
  if (is_latent) {
    require_within("the latent dim", p.key_dim, kMaxLatentDim);
    require_within("the rotary dim", p.rope_dim, kMaxRopeDim);
  }
  require_within("the number of key heads", p.key_heads, p.heads);
  require_within("a sequence's queries in all heads", p.tokens * p.heads, kMaxAxis);
  require_within("the page size", p.page_size, kMaxAxis / kMaxHeadDim / p.key_heads);
  require_within("the slots in a row of the page table", p.table_pages * p.page_size, kMaxAxis);
  if (p.selected_keys > 0) require_within("the keys in a selection", p.selected_keys, kMaxAxis);
  if ((p.key_dim | p.value_dim | p.rope_dim) % kChunkElements != 0 ||
      (p.is_dense ? p.table_pages != 1 : p.page_size % kPageMultiple != 0)) {
    throw std::invalid_argument(
        "the kernels take head dims that are multiples of 8, in pages of a multiple of 16 slots");
  }
}

// The gathering kernel, for sparse attention and latent caches. Each warp takes one slice of the
// head dim, in tiles of its own, and the warps add up their parts of the scores.
struct GatherTiles {
  static constexpr int kStep = 16, kRopeSlice = 16;
  Architecture architecture;
  bool is_latent;
  int slice, warps;

  constexpr int rows() const { return architecture == Architecture::kSm70 ? 32 : 16; }
  constexpr bool queries_in_registers() const { return rows() == 16; }
  constexpr int stages() const { return architecture == Architecture::kSm80 ? 2 : 1; }
  constexpr int threads() const { return warps * kWarpSize; }

  // A stage holds the keys, and then the values or, in a latent cache, the keys' rotated part.
  constexpr int stage_bytes() const {
    return kStep * (slice + (is_latent ? kRopeSlice : slice)) * 2;
  }
  // On their way to registers, the queries borrow the last stage.
  constexpr int query_offset() const { return (stages() - queries_in_registers()) * stage_bytes(); }
  constexpr int query_bytes() const { return rows() * (slice + is_latent * kRopeSlice) * 2; }
  constexpr int amax_offset() const {
    return std::max(stages() * stage_bytes(), query_offset() + query_bytes());
  }
  constexpr int warp_bytes() const { return amax_offset() + 128; }
  // After all the warps' own memory: two turns of each one's part of the scores.
  constexpr int score_bytes() const { return warps > 1 ? rows() * kStep * 4 : 0; }
  constexpr int shared_bytes() const { return warps * (warp_bytes() + 2 * score_bytes()); }
};

constexpr GatherTiles gather_tiles(Architecture architecture, bool is_latent, int dim) {
  if (is_latent) return {architecture, true, dim <= 256 ? 64 : 128, 4};
  return {architecture, false, dim <= 64 ? 64 : 128, dim <= 128 ? 1 : 2};
}

struct PagedPlan {
  bool decodes;  // the tiles are for few rows
  AttentionTiles tiles;
  GatherTiles gather_tiles;  // in their place, if the problem gathers
  int row_tiles;             // of the rows that share their keys
  int splits;                // of the keys; with more than one, each leaves a partial result
  Launch launch;
};

// The splits follow the table's size, because the lengths are not known yet. There are enough to
// fill any GPU, as long as their partial results stay small beside the keys, and enough that
// none is longer than a section. `splits` overrides that number.
inline PagedPlan plan_paged(Architecture architecture, const PagedProblem& problem,
                            int64_t splits = 0) {
  check_limits(problem);
  const int64_t rows = problem.rows(), dim = std::max(problem.key_dim, problem.value_dim);
  PagedPlan plan{rows <= 32 || problem.is_dense, {}, {}, 0, 0, {}};
  int tile_rows, slices = 1;
  if (problem.gathers()) {
    const GatherTiles tiles = gather_tiles(architecture, problem.rope_dim > 0, dim);
    plan.gather_tiles = tiles;
    plan.launch = {0, tiles.threads(), tiles.shared_bytes()};
    tile_rows = tiles.rows();
  } else {
    const CardTiles card = card_tiles(architecture);
    const AttentionTable table = plan.decodes ? card.paged_decode : card.paged_prefill;
    plan.tiles = table.row(table.find(kForward, dim, kNone));
    plan.launch = {0, plan.tiles.threads(), plan.tiles.shared_bytes() + kAmaxBytes};
    tile_rows = plan.tiles.rows();
    slices = divide_up(problem.value_dim, plan.tiles.slice());
  }
  plan.row_tiles = divide_up(rows, tile_rows);
  const int64_t selections = problem.selects_by_token ? problem.tokens : 1;
  const int64_t blocks = problem.batch * problem.key_heads * selections * plan.row_tiles * slices;
  require_within("the number of thread blocks", blocks, kMaxBlocks / problem.groups);
  if (splits == 0) {
    const int64_t keys =
        problem.selected_keys > 0 ? problem.selected_keys : problem.table_pages * problem.page_size;
    const int64_t least_keys =
        std::max<int64_t>(kLeastSplitKeys, 8 * std::min<int64_t>(rows, tile_rows));
    // Past a full GPU, more blocks only even out unequal lengths, and make the splits slow to join.
    // A latent cache's partial results are large, so it stops there.
    const int64_t filling = plan.launch.threads <= 2 * kWarpSize ? 1024 : 128;
    const int64_t wanted =
        problem.rope_dim > 0
            ? 256 / blocks
            : std::max(filling / blocks, std::min<int64_t>(4 * filling / blocks, 32));
    splits = std::max(std::min(wanted, keys / least_keys),
                      divide_up(keys, section_columns(architecture, Pass::kForward)));
  }
  require_within("the number of splits", splits, 1 << 20);
  plan.splits = splits;
  plan.launch.blocks = problem.groups * blocks * splits;
  checked(plan.launch);
  return plan;
}

// A block for each query, whose warps take turns at its splits.
constexpr int kMaxCombineWarps = 16;
inline Launch plan_combine(int64_t queries, int64_t splits, int64_t value_dim) {
  require_within("the value head dim", value_dim, kMaxLatentDim);
  const int warps = std::clamp<int64_t>(splits / 4, 1, kMaxCombineWarps);
  return checked({queries, warps * kWarpSize, warps * static_cast<int>(value_dim) * 4});
}

// A thread for each eight numbers of q, k and v.
constexpr int kAppendThreads = 256;
inline Launch plan_append(const PagedProblem& problem) {
  check_limits(problem);
  const int64_t width = problem.rope_dim > 0
                            ? problem.key_dim + problem.rope_dim
                            : (problem.heads + problem.key_heads) * problem.key_dim +
                                  problem.key_heads * problem.value_dim;
  const int64_t chunks = problem.groups * problem.batch * problem.tokens * width / kChunkElements;
  return checked({divide_up(chunks, kAppendThreads), kAppendThreads, 0});
}

}  // namespace voltur::plan
