// Tiles and grids of paged attention. A block's rows are the (token, query head) pairs that read
// one key head, so a group of heads shares one read of the keys.
#pragma once

#include "plan/attention.h"

namespace voltur::plan {

constexpr int kPageMultiple = 16;  // page sizes are multiples of this
constexpr int kLeastSplitKeys = 128;

// After the tiles: the amaxes of a step's keys and values, for two stages.
constexpr int kAmaxBytes = 2 * kWarpSize * 4;

struct PagedProblem {
  int64_t groups, batch, tokens, heads, key_heads, key_dim, value_dim, page_size, table_pages;
  // A dense cache has one page of any size for each sequence, and always takes the decoding tiles.
  bool is_dense = false;
};

struct PagedPlan {
  bool decodes;  // the tiles are for few rows
  AttentionTiles tiles;
  int splits;  // of the keys; with more than one, each leaves a partial result
  Launch launch;
};

inline void check_limits(const PagedProblem& problem) {
  const auto& [groups, batch, tokens, heads, key_heads, key_dim, value_dim, page_size, pages,
               is_dense] = problem;
  check_limits(AttentionProblem{groups, batch, heads, key_heads, tokens, 1, key_dim, value_dim, 1});
  require_within("the number of key heads", key_heads, heads);
  require_within("a sequence's queries in all heads", tokens * heads, kMaxAxis);
  require_within("the page size", page_size, kMaxAxis / kMaxHeadDim / key_heads);
  require_within("the slots in a row of the page table", pages * page_size, kMaxAxis);
  if ((key_dim | value_dim) % kChunkElements != 0 ||
      (is_dense ? pages != 1 : page_size % kPageMultiple != 0)) {
    throw std::invalid_argument(
        "the kernels take head dims that are multiples of 8, in pages of a multiple of 16 slots");
  }
}

// The splits follow the table's size, because the lengths are not known yet. There are enough to
// fill any GPU, as long as their partial results stay small beside the keys, and enough that
// none is longer than a section.
inline PagedPlan plan_paged(Architecture architecture, const PagedProblem& problem) {
  check_limits(problem);
  const int64_t rows = problem.tokens * (problem.heads / problem.key_heads);
  const bool decodes = rows <= 32 || problem.is_dense;
  const CardTiles card = card_tiles(architecture);
  const AttentionTable table = decodes ? card.paged_decode : card.paged_prefill;
  const AttentionTiles tiles =
      table.row(table.find(kForward, std::max(problem.key_dim, problem.value_dim), kNone));
  const int64_t blocks = problem.batch * problem.key_heads * divide_up(rows, tiles.rows()) *
                         divide_up(problem.value_dim, tiles.slice());
  const int64_t least_keys =
      std::max<int64_t>(kLeastSplitKeys, 8 * std::min<int64_t>(rows, tiles.rows()));
  const int64_t most = std::max<int64_t>(problem.table_pages * problem.page_size / least_keys, 1);
  // Past a full GPU, more blocks only even out unequal lengths, and make the splits slow to join.
  const int64_t filling = tiles.warps() == 1 ? 1024 : 128;
  const int64_t wanted = std::max(filling / blocks, std::min<int64_t>(4 * filling / blocks, 32));
  const int splits =
      std::max(std::min(wanted, most), divide_up(problem.table_pages * problem.page_size,
                                                 section_columns(architecture, Pass::kForward)));
  return {decodes, tiles, splits,
          checked({problem.groups * blocks * splits, tiles.threads(),
                   tiles.shared_bytes() + kAmaxBytes})};
}

// A block for each query, whose warps take turns at its splits.
constexpr int kMaxCombineWarps = 16;
inline Launch plan_combine(int64_t queries, int64_t splits, int64_t value_dim) {
  require_within("the value head dim", value_dim, kMaxHeadDim);
  const int warps = std::clamp<int64_t>(splits / 4, 1, kMaxCombineWarps);
  return checked({queries, warps * kWarpSize, warps * static_cast<int>(value_dim) * 4});
}

// A thread for each eight numbers of q, k and v.
constexpr int kAppendThreads = 256;
inline Launch plan_append(const PagedProblem& problem) {
  check_limits(problem);
  const int64_t width =
      (problem.heads + problem.key_heads) * problem.key_dim + problem.key_heads * problem.value_dim;
  const int64_t chunks = problem.groups * problem.batch * problem.tokens * width / kChunkElements;
  return checked({divide_up(chunks, kAppendThreads), kAppendThreads, 0});
}

}  // namespace voltur::plan
