// query, key, value, output: [group, batch, length, heads, dim], or heads before length.
// bias, mask: [group, batch, heads, queries, keys], broadcast over any axis. The bias's rows may be
// padded to a multiple of 8.
#include "cuda/attention/attention.h"

#include "handler.h"

namespace voltur {
namespace {

constexpr size_t kRank = 5;

AttentionStrides strides_of(const Buffer& buffer, size_t head_axis) {
  return {buffer.stride(0), buffer.stride(1), buffer.stride(head_axis),
          static_cast<int>(buffer.stride(kRank - head_axis)), static_cast<int>(buffer.stride(4))};
}

ffi::Error attention(Stream stream, ffi::AnyBuffer query_buffer, ffi::AnyBuffer key_buffer,
                     ffi::AnyBuffer value_buffer, ffi::AnyBuffer bias_buffer,
                     ffi::AnyBuffer mask_buffer, ffi::Result<ffi::AnyBuffer> output_buffer,
                     float scale, bool heads_first) {
  return guarded("attention", [&] {
    const Buffer query = Buffer::operand("query", query_buffer, kRank, {Dtype::kFloat16});
    const Buffer key = Buffer::operand("key", key_buffer, kRank, {Dtype::kFloat16});
    const Buffer value = Buffer::operand("value", value_buffer, kRank, {Dtype::kFloat16});
    const Buffer bias = Buffer::optional("bias", bias_buffer, kRank,
                                         {Dtype::kFloat16, Dtype::kBFloat16, Dtype::kFloat32});
    const Buffer mask = Buffer::optional("mask", mask_buffer, kRank, {Dtype::kBool});
    const Buffer output = Buffer::result("output", *output_buffer, kRank, Dtype::kFloat16);

    const size_t head_axis = heads_first ? 2 : 3, row_axis = kRank - head_axis;
    plan::AttentionProblem problem{
        output.size(0),     output.size(1), output.size(head_axis), output.size(row_axis),
        key.size(row_axis), query.size(4),  output.size(4),         scale};
    const int64_t key_heads = key.size(head_axis);
    const auto expect = [&](const Buffer& buffer, int64_t heads, int64_t rows, int64_t dim) {
      buffer.expect({or_one(problem.groups),
                     {problem.batch},
                     {heads_first ? heads : rows},
                     {heads_first ? rows : heads},
                     {dim}});
      require(dim == plan::stored_head_dim(dim), "head dims must be multiples of 8");
    };
    expect(query, problem.heads, problem.queries, problem.key_dim);
    expect(key, key_heads, problem.keys, problem.key_dim);
    expect(value, key_heads, problem.keys, problem.value_dim);
    require(problem.heads % key_heads == 0, "the key heads must divide the query heads");
    const auto expect_per_score = [&](const Buffer& buffer, int64_t keys) {
      buffer.expect({or_one(problem.groups), or_one(problem.batch), or_one(problem.heads),
                     or_one(problem.queries), or_one(keys)});
    };
    const int64_t padded_keys = plan::round_up(problem.keys, plan::kChunkHalves);
    const bool chunked_bias = bias.size(4) == padded_keys;
    expect_per_score(bias, chunked_bias ? padded_keys : problem.keys);
    expect_per_score(mask, problem.keys);
    problem.has_bias = bias.present();
    problem.bias_is_aligned =
        bias.dtype() == Dtype::kFloat16 && bias.size(3) == problem.queries && chunked_bias;
    problem.bias_varies_by_batch = bias.size(1) > 1;
    problem.mask_varies_by_query = mask.size(3) > 1;
    const plan::AttentionPlan plan = plan::plan_attention(kLibraryArchitecture, problem);

    AttentionArguments args{};
    args.query = query.data<const Half>();
    args.key = key.data<const Half>();
    args.value = value.data<const Half>();
    args.bias = bias.any();
    args.mask = mask.data<const uint8_t>();
    args.output = output.data<Half>();
    args.query_strides = strides_of(query, head_axis);
    args.key_strides = strides_of(key, head_axis);
    args.value_strides = strides_of(value, head_axis);
    args.output_strides = strides_of(output, head_axis);
    args.bias_strides = strides_of(bias, 2);
    args.mask_strides = strides_of(mask, 2);
    args.groups = problem.groups;
    args.batch = problem.batch;
    args.heads = problem.heads;
    args.heads_per_key_head = problem.heads / key_heads;
    args.queries = problem.queries;
    args.keys = problem.keys;
    args.key_dim = problem.key_dim;
    args.value_dim = problem.value_dim;
    args.scale = scale;
    args.heads_outermost = plan.heads_outermost;
    launch_attention(plan, args, stream);
  });
}

}  // namespace
}  // namespace voltur

VOLTUR_HANDLER(voltur_attention, voltur::attention,
               .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Ret<xla::ffi::AnyBuffer>()
                   .Attr<float>("scale")
                   .Attr<bool>("heads_first"));
