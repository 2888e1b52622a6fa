// What the attention handlers hand to the kernels.
#pragma once

#include "cuda/common/types.h"
#include "plan/bias_gradient.h"

namespace voltur {

// Strides count elements, and are zero along an axis that is broadcast.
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
struct WalkGrid {
  Radix row_tiles, inner_heads, batch_tiles, outer_heads;
};

struct AttentionArguments {
  Strided<const Half> query, key, value;
  Strided<const void> bias;
  Strided<const uint8_t> mask;
  Strided<const int> query_lengths, key_lengths;
  Dtype dtype, bias_dtype;  // the first is that of the results
  int groups, batch, heads, key_heads, heads_per_key_head, queries, keys, key_dim, value_dim;
  float soft_cap;       // zero for none
  Band band;            // with queries as rows
  bool mask_per_query;  // false if it is the same for all the queries that read a key
  WalkGrid grid;
};

// A query's weights are exp(logit - top) / total. The total is zero if it sees nothing.
struct alignas(8) RowStatistics {
  float top, total;
};

struct ForwardArguments : AttentionArguments {
  float scale;
  Strided<const float> sinks;
  Strided<const float> key_peaks, value_peaks;  // of bfloat16 that came as float16; see rescale.cuh
  Strided<const Half> gate, gate_bias;  // the output is multiplied by the sigmoid of their sum
  Strided<Half> output;
  Strided<float> statistics;  // a RowStatistics per query
};

// The backward kernels take a score's weight as w = 2^((logit - top) log2(e) + shift), and its
// logit's gradient as w (cotangent . value * HeadFactors::slope - delta). The caller scales these
// into float16's range, and undoes that through the other factors.
struct alignas(16) QueryTerms {
  float top, shift, delta;
};

struct HeadFactors {
  float logit, slope;             // from the two products
  float bias, query, key, value;  // to the gradients
};

struct BackwardArguments : AttentionArguments {
  Strided<const Half> cotangent;
  Strided<const float> terms;    // a QueryTerms per query
  Strided<const float> factors;  // a HeadFactors per key head
  Strided<Half> gradient;        // of the queries or the keys
  Strided<Half> value_gradient;
};

struct BiasGradientArguments : BackwardArguments {
  void* sums;  // [group, split, batch, head, query, key], with size 1 where the bias has it
  Dtype sum_dtype;
  int sum_rows;
  plan::BiasGradientPlan plan;
};

struct RescaleArguments {
  Strided<const Half> source;
  Strided<const int> lengths;
  Strided<Half> target;
  float* peaks;  // [group, batch, key head]
  Dtype dtype;
  int groups, batch, key_heads, heads_per_key_head, rows, dim;
};

// The instances lie in several files, so that they compile side by side.
void launch_narrow_attention(const plan::AttentionPlan&, const ForwardArguments&, Stream);
void launch_wide_attention(const plan::AttentionPlan&, const ForwardArguments&, Stream);
void launch_small_attention(const plan::AttentionPlan&, const ForwardArguments&, Stream);
void launch_backward_by_queries(const plan::AttentionPlan&, const BackwardArguments&, Stream);
void launch_backward_by_keys(const plan::AttentionPlan&, const BackwardArguments&, Stream);
void launch_small_backward(const plan::AttentionPlan&, const BackwardArguments&, Stream);
void launch_bias_gradient(const BiasGradientArguments&, Stream);
void launch_rescale(const RescaleArguments&, Stream);

}  // namespace voltur
