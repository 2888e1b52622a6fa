// What the attention handlers hand to the kernels.
#pragma once

#include "cuda/common/types.h"
#include "plan/bias_gradient.h"

namespace voltur {

// Strides count elements, and are zero along an axis that is broadcast. An array of Half may hold
// any of the floats.
template <class T>
struct Strided {
  T* data;  // null if absent
  int64_t group, batch, head;
  int row, column;
};

// A row of the scores sees the columns from its own number + low to its own number + high.
struct Band {
  int low, high;
  int width = high - low;  // given, so that a kernel need keep only one edge in a register
};

// What 32 rows of the scores see, in whole tiles of 32 columns. Outside the first range they see
// nothing. In the plain one the mask and the segments hide nothing, and the bias is zero.
struct alignas(16) ColumnRange {
  int begin, end, plain_begin, plain_end;

  constexpr bool is_plain(int column) const { return column >= plain_begin && column < plain_end; }
};

// How a block's index is taken apart, fastest first; see locate().
struct AttentionGrid {
  FastDivmod row_tiles, inner_heads, batch_tiles, outer_heads;
};

// What the general path's forward pass has a loop of its own for, beside plain tiles.
enum class Regular : uint8_t {
  kNothing,
  kBiased,           // a float32 bias in pairs of keys, and no other term
  kCappedOrDropped,  // in a run of tiles without terms
};

// Those for which a short formula is within 3e-5 of the logit.
constexpr bool is_usual_cap(float cap) { return cap >= 4 && cap <= 128; }

struct AttentionArguments {
  Strided<const Half> query, key, value;
  Strided<const void> bias;
  // A word for each key and each 32 queries: those that see it, and those that keep its weight.
  Strided<const uint32_t> mask, kept;
  Strided<const uint8_t> key_mask;  // false for a key that no query of the head sees
  Strided<const int> query_lengths, key_lengths, query_offset, query_segments, key_segments;
  Strided<const int> ranges;           // a ColumnRange for each 32 rows of this pass
  Strided<const uint32_t> seeds;       // of dropout, for a head's queries and its keys
  Strided<const uint32_t> key_amaxes;  // a KeyAmaxes per key, if the keys and values are rescaled
  Strided<const float> scale_factor;   // positive, and known only at run time
  // A call sums over the columns from this one on, and at most section_columns of them.
  Strided<const int> section;
  Dtype dtype, bias_dtype;  // the first is that of the results
  int groups, batch, heads, key_heads, heads_per_key_head, queries, keys, key_dim, value_dim;
  int section_columns;
  float scale, soft_cap;  // zero for no cap
  Band band;              // with queries as rows
  AttentionGrid grid;
  uint32_t drop_below;  // see dropout.cuh; Python scales up what is kept
  bool drops;
  bool bias_has_pairs;   // neighbouring keys can be read together
  bool has_plain_tiles;  // the logits there are a positive multiple of the products
  Regular regular;
};

// A query's weights are exp(logit - row_max) / row_sum. The row_sum is zero if it sees nothing.
struct alignas(8) RowStatistics {
  float row_max, row_sum;
};

struct ForwardArguments : AttentionArguments {
  Strided<const float> sinks;
  Strided<const Half> gate, gate_bias;  // the output is multiplied by the sigmoid of their sum
  Strided<Half> output;
  Strided<float> statistics;  // a RowStatistics per query
};

// The backward kernels take a score's weight as w = 2^((logit - row_max) log2(e) + shift), and its
// logit's gradient as w (cotangent . value - delta). A rescaled cotangent is divided by its amax,
// and so is delta, while w is multiplied by it.
struct alignas(16) QueryTerms {
  float row_max, shift, delta;
  // Of a rescaled query, or else 1. It is negative throughout a mixed tile: one whose queries have
  // different amaxes, or in which a row_max is not zero. All but huge maxima are folded into the
  // shift.
  float amax;
};

struct BackwardArguments : AttentionArguments {
  Strided<const Half> cotangent;
  Strided<const float> terms;  // a QueryTerms per query
  Strided<Half> gradient;      // of the queries or the keys
  Strided<Half> value_gradient;
  Strided<float>
      row_sums;  // of each query's logits' gradients, which only rounding keeps from zero
};

struct BiasGradientArguments : BackwardArguments {
  void* sums;  // [group, split, batch, head, query, key], with size 1 where the bias has it
  Dtype sum_dtype;
  int sum_rows;
  plan::BiasGradientPlan plan;
};

struct PrepareArguments {
  Strided<const int> lengths;
  FastDivmod heads, tiles, batch;
  int groups, rows, key_dim, value_dim;
  int lanes_log2, tile_rows_log2;  // see plan::PreparePlan
};

struct PrepareKeysArguments : PrepareArguments {
  Strided<const Half> key, value;
  Strided<Half> fp16_key, fp16_value;
  Strided<uint32_t> amaxes;
  Dtype dtype;
};

struct PrepareQueriesArguments : PrepareArguments {
  Strided<const Half> query, cotangent, output;
  Strided<const Half> upstream;  // what meets the output in delta, if not the cotangent
  Strided<const float> statistics;
  Strided<Half> fp16_query, fp16_cotangent;
  Strided<float> terms;
  Dtype dtype;
};

// The instances lie in several files, so that they compile side by side.
void launch_narrow_attention(const plan::AttentionPlan&, const ForwardArguments&, Stream);
void launch_wide_attention(const plan::AttentionPlan&, const ForwardArguments&, Stream);
void launch_small_attention(const plan::AttentionPlan&, const ForwardArguments&, Stream);
void launch_bwd_dq(const plan::AttentionPlan&, const BackwardArguments&, Stream);
void launch_bwd_dkv(const plan::AttentionPlan&, const BackwardArguments&, Stream);
void launch_small_backward(const plan::AttentionPlan&, const BackwardArguments&, Stream);
void launch_bwd_dbias(const BiasGradientArguments&, bool general, Stream);
void launch_prepare_keys(const plan::Launch&, const PrepareKeysArguments&, Stream);
void launch_prepare_queries(const plan::Launch&, const PrepareQueriesArguments&, Stream);

}  // namespace voltur
