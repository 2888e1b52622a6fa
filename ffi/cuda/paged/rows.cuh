// A warp's rows in paged attention: who they are, which keys they see, and their queries.
//
// A kernel's Place is PagedRows that it makes from its block's index. Functions that take one as a
// template argument find it again, which costs less than the registers to keep it.
#pragma once

#include "cuda/attention/mainloop.cuh"
#include "cuda/common/byte_format.cuh"
#include "cuda/paged/sequence.cuh"

namespace voltur {

// A position sees the keys up to itself in its chunk, if they are in its window or sink tokens.
VOLTUR_DEVICE Mask paged_mask(const PagedArguments& args, int position) {
  uint32_t index = std::max(position, 0);
  const int chunk_start = std::max(position, 0) - divmod(index, args.chunk);
  return {position - args.window + 1, position, true, chunk_start, args.sink_tokens};
}

// The last key that a token may see. Its position is no later.
VOLTUR_DEVICE int last_key(const PagedArguments& args, int length, int token) {
  return args.is_causal ? length - args.tokens + token : length - 1;
}

// What the tokens from one on have in common.
struct Reach {
  int least_position;
  int shared_keys;  // they all see the keys before this one, but for windows and chunks

  VOLTUR_DEVICE Reach(const PagedArguments& args, const Sequence& sequence, int token) {
    const bool is_tree = args.tree.data != nullptr;
    least_position =
        is_tree ? sequence.position(sequence.first_token) : last_key(args, sequence.length, token);
    shared_keys = least_position + !is_tree;
  }
};

// The rows are the (token, query head) pairs of one key head. They end before `rows`.
struct PagedRows {
  int first_column, key_head, warp_row, split, sequence, group, rows;

  VOLTUR_DEVICE int token(const PagedArguments& args, uint32_t row) const {
    divmod(row, args.heads_per_key_head);
    return row;
  }
  VOLTUR_DEVICE int head(const PagedArguments& args, uint32_t row) const {
    return key_head * args.heads_per_key_head.value + divmod(row, args.heads_per_key_head);
  }
  // These two count within the group.
  VOLTUR_DEVICE int64_t token_index(const PagedArguments& args, int token) const {
    return int64_t{sequence} * args.tokens + token;
  }
  VOLTUR_DEVICE int64_t query(const PagedArguments& args, int row) const {
    return token_index(args, token(args, row)) * args.heads + head(args, row);
  }

  // The lane's i-th row, or the last if that is past the end.
  template <class Scores>
  VOLTUR_DEVICE int own_row(int i) const {
    return std::min<int>(warp_row + Scores::first_row() + Scores::row(i), rows - 1);
  }

  VOLTUR_DEVICE int position(const PagedArguments& args, int length, int token) const {
    const int last = last_key(args, length, token);
    if (args.positions.data == nullptr) return last;
    return std::min(std::max(entry(args.positions, group, token_index(args, token), 0), 0), last);
  }

  // From products of queries and stored keys to logits.
  VOLTUR_DEVICE float scale(const PagedArguments& args) const {
    return args.scale * byte_unit(args.page_dtype) * entry(args.key_scales, group, key_head, 1.0f);
  }
};

// Whether the queries are bfloat16 or float32 that meet float16 keys.
template <class Page>
VOLTUR_DEVICE bool converts(const PagedArguments& args) {
  return kIsRescaled<Page> || (sizeof(Page) == 1 && args.dtype == Dtype::kBFloat16);
}

template <class Page, int kLaneRows>
VOLTUR_DEVICE SoftmaxFor<Page, kLaneRows> start_softmax(const PagedArguments& args,
                                                        float score_scale) {
  if constexpr (kIsRescaled<Page>) {
    return {};
  } else {
    // Bytes have no amaxes, so for a bfloat16 result the weights keep all the range they can.
    const float lift = Format<TensorElement<Page>>::kFitsFp16 ? kWeightLift : 0;
    return OnlineSoftmax<kLaneRows>(score_scale, converts<Page>(args) ? 11 : lift);
  }
}

// Fills a tile with the rows of queries that have this dim, from a column on. Converted rows each
// have a scale, which this gives, dealt to the lanes in order.
template <class Page, class Tile>
VOLTUR_DEVICE float load_queries(const PagedArguments& args, const PagedRows& place,
                                 const Sequence& sequence, const Tile& tile,
                                 const Grouped<const Half*>& queries, int dim, int first_column) {
  using Grid = ChunkGrid<Tile, kWarpSize>;
  using Query = std::conditional_t<sizeof(Page) == 4, float, Half>;
  const int column = first_column + Grid::column();
  const Query* query =
      reinterpret_cast<const Query*>(queries.data) + place.group * queries.group_stride + column;
  const auto load = [&](int below) {
    const int row = place.warp_row + Grid::row() + below;
    const bool real =
        row < place.rows && place.token(args, row) >= sequence.first_token && column < dim;
    return real ? Eight<Query>::load(query + place.query(args, row) * dim) : Eight<Query>{};
  };
  if constexpr (sizeof(Query) == 4) {
    return row_scale(load_rescaled_rows(tile, load));
  } else {
#pragma unroll 4
    for (int below = 0; below < Tile::kRows; below += Grid::kPassRows) {
      shared_store(tile.at(Grid::row() + below, Grid::column()), load(below).chunk[0]);
    }
    sync_warp();
    if (!converts<Page>(args)) return 1;
    const float amax = rescale_rows(tile);
    return kIsRescaled<Page> ? row_scale(amax) : amax / kFp16Amax;
  }
}

// key_of(j) is the key in a lane's j-th column.
template <class Place, class Scores, class KeyOf>
VOLTUR_DEVICE void add_alibi(const PagedArguments& args, Scores& logits, int length, KeyOf key_of) {
  const Place place(args);
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    const int row = place.template own_row<Scores>(i);
    const float slope = entry(args.slopes, place.group, place.head(args, row), 0.0f);
    const float ahead = key_of(0) - place.position(args, length, place.token(args, row));
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) {
      logits.at[i][j] = fmaf(slope, ahead + (key_of(j) - key_of(0)), logits.at[i][j]);
    }
  }
}

// Hides what the rows do not see, a key at a time, where an absent key is negative. In a tree it
// also moves the new keys' ALiBi terms from their slots to their positions.
template <class Place, class Scores, class KeyOf>
VOLTUR_DEVICE void hide_each(const PagedArguments& args, Scores& logits, KeyOf key_of) {
  const Place place(args);
  const Sequence sequence(args, place.group, place.sequence);
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    const int row = place.template own_row<Scores>(i), token = place.token(args, row);
    const Mask mask = paged_mask(args, place.position(args, sequence.length, token));
    const float slope = entry(args.slopes, place.group, place.head(args, row), 0.0f);
    const int64_t tree_row = place.token_index(args, token) * args.tokens;
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) {
      const int key = key_of(j), other = key - sequence.position(0);
      const bool is_new = args.tree.data != nullptr && key >= 0 && other >= sequence.first_token;
      const bool seen = is_new ? entry(args.tree, place.group, tree_row + other, uint8_t{0}) != 0
                               : key >= 0 && mask.bits(key) & 1;
      if (is_new && slope != 0) {
        logits.at[i][j] += slope * (place.position(args, sequence.length, other) - key);
      }
      if (!seen) logits.at[i][j] = -kInfinity;
    }
  }
}

}  // namespace voltur
