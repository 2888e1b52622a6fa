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

// How a block's index is taken apart, fastest first; see locate().
struct AttentionGrid {
  FastDivmod row_tiles, inner_heads, batch_tiles, outer_heads;
};

struct AttentionArguments {
  Strided<const Half> query, key, value;
  Strided<const void> bias;
  Strided<const uint8_t> mask;      // only one that differs among the queries that read a key
  Strided<const uint8_t> key_mask;  // false for a key that no query of the head sees
  Strided<const int> query_lengths, key_lengths;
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
void launch_bwd_dbias(const BiasGradientArguments&, Stream);
void launch_prepare_keys(const plan::Launch&, const PrepareKeysArguments&, Stream);
void launch_prepare_queries(const plan::Launch&, const PrepareQueriesArguments&, Stream);

}  // namespace voltur
