// What the attention handler hands to the kernels.
#pragma once

#include "cuda/common/types.h"
#include "plan/attention.h"

namespace voltur {

// In elements; zero along an axis that is broadcast. `row` steps to the next query or key.
struct AttentionStrides {
  int64_t group, batch, head;
  int row, column;
};

struct AttentionArguments {
  const Half *query, *key, *value;
  AnyArray bias;
  const uint8_t* mask;  // null if absent
  Half* output;
  AttentionStrides query_strides, key_strides, value_strides, bias_strides, mask_strides,
      output_strides;
  int groups, batch, heads, heads_per_key_head, queries, keys, key_dim, value_dim;
  float scale;
  bool heads_outermost;
};

// The instances, in files of their own so that they compile side by side.
void launch_narrow_attention(const plan::AttentionPlan&, const AttentionArguments&, Stream);
void launch_wide_attention(const plan::AttentionPlan&, const AttentionArguments&, Stream);
void launch_small_attention(const plan::AttentionPlan&, const AttentionArguments&, Stream);

inline void launch_attention(const plan::AttentionPlan& plan, const AttentionArguments& args,
                             Stream stream) {
  if (!plan.tiled) return launch_small_attention(plan, args, stream);
  if (plan::is_narrow(plan.tiles.head_dim)) return launch_narrow_attention(plan, args, stream);
  launch_wide_attention(plan, args, stream);
}

}  // namespace voltur
