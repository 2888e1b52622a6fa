// What the paged handlers hand to the kernels. An array that is absent, or not wanted, is null.
#pragma once

#include "cuda/attention/attention.h"
#include "plan/paged.h"

namespace voltur {

// The sequences, and where their slots are. Pages are [page, slot, key head, dim].
struct Sequences {
  Grouped<const int*> table, lengths, query_lengths;
  Grouped<const float*> key_scales, value_scales;  // for each key head
  Dtype dtype, page_dtype;
  int batch, tokens, heads, key_heads, key_dim, value_dim, pages, table_pages;
  FastDivmod page_size;
  bool has_own_slots = true;  // the new tokens are the sequence's last, and not from another
};

struct PagedResults {
  Grouped<const float*> sinks;
  void* output;  // [query, value_dim], a query being a (group, sequence, token, head)
  float* lse;    // [query]
};

struct PagedArguments : Sequences {
  Grouped<const Half*> query;
  Grouped<const void*> keys, values;
  Grouped<const float*> slopes;
  // Only for a dense cache, in which each sequence has one page.
  Strided<const uint8_t> key_mask;  // by key head; false for a key that none of its rows sees
  Strided<const float> bias;        // by head and token
  // A tree's [batch, token, token] says which new keys a token sees, whatever their positions.
  // Those, [batch, token], come with it if anything depends on them.
  Grouped<const uint8_t*> tree;
  Grouped<const int*> positions;
  bool is_causal;  // false for a tree too
  // Only for the gathering kernel.
  Strided<const int> selected;  // by key head and token
  int selected_keys, selections;
  FastDivmod selected_size;
  Grouped<const Half*> rope_query;
  int rope_dim;
  PagedResults results;  // if there is one split, and they are not bytes
  float* partial;        // else [query, split, value_dim], unwritten where the row_sum is zero,
  RowStatistics* statistics;  // and [query, split]
  float scale, soft_cap;
  int window, sink_tokens;
  FastDivmod chunk, heads_per_key_head, key_heads_divmod, row_tiles, splits, batch_divmod;
};

struct CombineArguments {
  Grouped<const float*> partial, statistics;
  PagedResults results;
  Dtype dtype;
  int queries, heads, splits, value_dim, warps;  // the first in one group
};

struct AppendArguments : Sequences {
  Grouped<const Half*> parts[3];   // q, k and v
  int pitches[3];                  // from token to token
  Grouped<const float*> cos, sin;  // [angles, rotated / 2]
  Grouped<const int*> positions;   // [batch, token], the rows of those; by default the slots
  Half* query;
  void *keys, *values;
  int key_pitch, value_pitch;  // from slot to slot
  int groups, angles, rotated;
  bool interleaved;
};

void launch_paged_decoding(const plan::PagedPlan&, const PagedArguments&, Stream);
void launch_paged_prefill(const plan::PagedPlan&, const PagedArguments&, Stream);
void launch_paged_gather(const plan::PagedPlan&, const PagedArguments&, Stream);
void launch_combine(const plan::Launch&, const CombineArguments&, Stream);
void launch_append(const plan::Launch&, const AppendArguments&, Stream);

}  // namespace voltur
