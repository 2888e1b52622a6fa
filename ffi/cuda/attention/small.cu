// Attention with too few scores to fill a tile, such as one query on four templates.
// A query takes one lane for every eight columns of its head, and no tensor core.
#include "cuda/attention/head.cuh"

namespace voltur {

struct SmallAttentionArguments {
  AttentionArguments attention;
  int query_lanes, block_threads;
};

using HalfChunk = Vector<Half, kChunkHalves>;

VOLTUR_DEVICE HalfChunk load_chunk(const Matrix<const Half>& matrix, int row, int column) {
  return matrix.holds(row, column) ? global_load<HalfChunk>(matrix.at(row, column)) : HalfChunk{};
}

VOLTUR_KERNEL(128, 4) small_attention_kernel(const SmallAttentionArguments small) {
  const AttentionArguments& args = small.attention;
  uint64_t index = uint64_t{block_index()} * small.block_threads + thread_index();
  const int column = take_digit(index, small.query_lanes) * kChunkHalves;
  const int query = take_digit(index, args.queries);
  Head head;
  head.head = take_digit(index, args.heads);
  head.batch = take_digit(index, args.batch);
  // Lanes past the end still take part in the shuffles.
  const bool live = index < static_cast<uint64_t>(args.groups);
  head.group = live ? index : 0;

  const HalfChunk q = load_chunk(head.queries(args), query, column);
  const Matrix<const Half> keys = head.keys(args), values = head.values(args);
  float top = kLowest, sum = 0, output[kChunkHalves] = {};
#pragma unroll 2
  for (int key = 0; key < args.keys; ++key) {
    const HalfChunk k = load_chunk(keys, key, column), v = load_chunk(values, key, column);
    const float bias = load_any(args.bias, head.offset(args.bias_strides, query, key), 0);
    const bool visible =
        load_any({args.mask, Dtype::kBool}, head.offset(args.mask_strides, query, key), 1) != 0;
    float product = 0;
#pragma unroll
    for (int c = 0; c < kChunkHalves; ++c) {
      product = fmaf(to_float(q.element[c]), to_float(k.element[c]), product);
    }
    const float logit = fmaf(sum_over_lanes(product, small.query_lanes), args.scale, bias);
    if (!visible) continue;
    const float new_top = fmaxf(top, logit);
    const float factor = fast_exp2((top - new_top) * kLog2E);
    const float weight = fast_exp2((logit - new_top) * kLog2E);
    top = new_top;
    sum = fmaf(sum, factor, weight);
#pragma unroll
    for (int c = 0; c < kChunkHalves; ++c) {
      output[c] = fmaf(output[c], factor, weight * to_float(v.element[c]));
    }
  }

  const float factor = sum == 0 ? 0 : fast_reciprocal(sum);
#pragma unroll
  for (int c = 0; c < kChunkHalves; ++c) output[c] *= factor;
  const Matrix<Half> target = head.output(args);
  if (live && target.holds(query, column))
    global_store(target.at(query, column), round_to<Half>(output));
}

void launch_small_attention(const plan::AttentionPlan& plan, const AttentionArguments& args,
                            Stream stream) {
  launch(small_attention_kernel, plan.launch, stream,
         SmallAttentionArguments{args, plan.tiles.head_dim / kChunkHalves, plan.launch.threads});
}

}  // namespace voltur
