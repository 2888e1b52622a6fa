// The paged handlers. But for paged_combine, their operands start with the keys' and the values'
// pages [group, page, slot, key head, dim], the table [group, batch, pages], the lengths and the
// optional query lengths [group, batch], and for int8 pages two scales [group, key head].
#include "cuda/paged/paged.h"

#include <array>

#include "handler.h"

namespace voltur {
namespace {

constexpr size_t kCommonOperands = 7;

// `queries` is a result or an operand [group, batch, tokens, heads, dim].
struct Common {
  Common(const Call& call, const Buffer& queries, int64_t groups, bool is_dense = false)
      : call(call),
        keys(call.operand(0, "k_pages", 5, {queries.dtype(), Dtype::kInt8}).required()),
        values(call.operand(1, "v_pages", 5, {keys.dtype()}).required()) {
    const Buffer table = call.operand(2, "page_table", 3, {Dtype::kInt32}).required();
    problem = {groups,          queries.size(1), queries.size(2), queries.size(3), keys.size(3),
               queries.size(4), values.size(4),  keys.size(2),    table.size(2),   is_dense};
    plan::check_limits(problem);
    plan::require_within("the number of pages", keys.size(1), plan::kMaxAxis);
    require(problem.heads % problem.key_heads == 0, "the key heads must divide the query heads");
    const Axis group = or_one(groups);
    expect_pages(keys, group, problem.key_dim);
    expect_pages(values, group, problem.value_dim);
    const auto lengths = [&](size_t index, const char* name) {
      return call.operand(index, name, 2, {Dtype::kInt32}).expect({group, {problem.batch}});
    };
    sequences = {table.expect({group, {problem.batch}}).grouped<const int>(),
                 lengths(3, "lengths").required().grouped<const int>(),
                 lengths(4, "query_lengths").grouped<const int>(),
                 floats(5, "k_scale", problem.key_heads),
                 floats(6, "v_scale", problem.key_heads),
                 queries.dtype(),
                 keys.dtype(),
                 int(problem.batch),
                 int(problem.tokens),
                 int(problem.heads),
                 int(problem.key_heads),
                 int(problem.key_dim),
                 int(problem.value_dim),
                 int(keys.size(1)),
                 int(problem.table_pages),
                 FastDivmod(problem.page_size)};
  }

  const Buffer& expect_pages(const Buffer& pages, Axis group, int64_t dim) const {
    return pages.expect({group, {keys.size(1)}, {problem.page_size}, {problem.key_heads}, {dim}});
  }

  Grouped<const float*> floats(size_t index, const char* name, int64_t size) const {
    return call.operand(index, name, 2, {Dtype::kFloat32})
        .expect({or_one(problem.groups), {size}})
        .grouped<const float>();
  }

  // Of a dense cache. It broadcasts over all axes but the keys.
  template <class T>
  Strided<const T> per_key(size_t index, const char* name, Dtype dtype, int64_t heads,
                           int64_t rows) const {
    const Buffer array = call.operand(index, name, 5, {dtype});
    require(problem.is_dense || !array.present(), "only a dense cache takes a mask or a bias");
    array.expect({or_one(problem.groups),
                  or_one(problem.batch),
                  or_one(heads),
                  or_one(rows),
                  {problem.page_size}});
    return {array.data<const T>(), array.stride(0),      array.stride(1),
            array.stride(2),       int(array.stride(3)), 1};
  }

  const Call& call;
  Buffer keys, values;
  plan::PagedProblem problem;
  Sequences sequences;
};

// The output [group, batch, tokens, heads, dim] and the optional lse, which lacks the dim.
PagedResults final_results(const Call& call, Grouped<const float*> sinks, Dtype dtype,
                           const std::array<int64_t, 5>& shape) {
  const auto [groups, batch, tokens, heads, dim] = shape;
  const Buffer output = call.result(0, "output", 5, {dtype}).required();
  const Buffer lse = call.result(1, "lse", 4, {Dtype::kFloat32});
  return {sinks, output.expect({{groups}, {batch}, {tokens}, {heads}, {dim}}).data<void>(),
          lse.expect({{groups}, {batch}, {tokens}, {heads}}).data<float>()};
}

// [group, batch, tokens, heads, splits, last]
const Buffer& expect_partial(const Buffer& buffer, Axis group, const std::array<int64_t, 5>& shape,
                             int64_t splits, int64_t last) {
  return buffer.required().expect({group, {shape[1]}, {shape[2]}, {shape[3]}, {splits}, {last}});
}

}  // namespace

// Further operands: the query, the sinks and ALiBi's slopes; and with `is_dense`, optionally a mask
// [group, batch, key heads, 1, keys] and a bias [group, batch, heads, tokens, keys]. Results: the
// final ones if the plan has one split, else the partial outputs and their statistics.
void paged_attention(const Call& call) {
  call.expect_counts(kCommonOperands + 5, 2);
  const bool is_dense = call.flag("is_dense");
  const Buffer query =
      call.operand(kCommonOperands, "query", 5, is_dense ? kFloatDtypes : kHalfDtypes).required();
  require(!call.results[0].shape.empty(), "the output is empty");
  const Common common(call, query, call.results[0].shape[0], is_dense);
  require(!is_dense || common.keys.dtype() == query.dtype(), "a dense cache has the query's dtype");
  const plan::PagedProblem& problem = common.problem;
  const plan::PagedPlan plan = plan::plan_paged(kLibraryArchitecture, problem);
  const int64_t sharing = problem.heads / problem.key_heads;
  PagedArguments args{
      common.sequences,
      query.expect({or_one(problem.groups)}).grouped<const Half>(),
      common.keys.grouped<const void>(),
      common.values.grouped<const void>(),
      common.floats(kCommonOperands + 2, "alibi_slopes", problem.heads),
      common.per_key<uint8_t>(kCommonOperands + 3, "key mask", Dtype::kBool, problem.key_heads, 1),
      common.per_key<float>(kCommonOperands + 4, "bias", Dtype::kFloat32, problem.heads,
                            problem.tokens),
      {},
      nullptr,
      nullptr,
      static_cast<float>(call.number("scale")),
      static_cast<float>(call.number("soft_cap")),
      call.integer("window", 1, plan::kMaxAxis),
      call.integer("sink_tokens", 0, plan::kMaxAxis),
      FastDivmod(call.integer("chunk_size", 1, plan::kMaxAxis)),
      FastDivmod(sharing),
      FastDivmod(problem.key_heads),
      FastDivmod(plan::divide_up(problem.tokens * sharing, plan.tiles.rows())),
      FastDivmod(plan.splits),
      FastDivmod(problem.batch)};
  const auto sinks = common.floats(kCommonOperands + 1, "sinks", problem.heads);
  const std::array shape{problem.groups, problem.batch, problem.tokens, problem.heads,
                         problem.value_dim};
  if (plan.splits == 1) {
    args.results = final_results(call, sinks, query.dtype(), shape);
  } else {
    const auto partial = [&](size_t index, const char* name, int64_t last) {
      return expect_partial(call.result(index, name, 6, {Dtype::kFloat32}), {problem.groups}, shape,
                            plan.splits, last);
    };
    args.partial = partial(0, "partial outputs", problem.value_dim).data<float>();
    args.statistics = partial(1, "statistics", 2).data<RowStatistics>();
  }
  (plan.decodes ? launch_paged_decoding : launch_paged_prefill)(plan, args, call.stream);
}

// Operands: paged_attention's partial results, and the sinks. Results: the final ones.
void paged_combine(const Call& call) {
  call.expect_counts(3, 2);
  const Buffer output = call.result(0, "output", 5, kFloatDtypes).required();
  const std::array shape{output.size(0), output.size(1), output.size(2), output.size(3),
                         plan::stored_head_dim(output.size(4))};
  const Buffer partial = call.operand(0, "partial outputs", 6, {Dtype::kFloat32});
  const Buffer statistics = call.operand(1, "statistics", 6, {Dtype::kFloat32});
  const Buffer sinks = call.operand(2, "sinks", 2, {Dtype::kFloat32});
  const Axis group = or_one(shape[0]);
  const int64_t splits = partial.size(4), queries = shape[1] * shape[2] * shape[3];
  plan::require_within("the number of splits", splits, 1 << 20);
  const plan::Launch launch = plan::plan_combine(shape[0] * queries, splits, shape[4]);
  launch_combine(launch,
                 {expect_partial(partial, group, shape, splits, shape[4]).grouped<const float>(),
                  expect_partial(statistics, group, shape, splits, 2).grouped<const float>(),
                  final_results(call, sinks.expect({group, {shape[3]}}).grouped<const float>(),
                                output.dtype(), shape),
                  output.dtype(), int(queries), int(shape[3]), int(splits), int(shape[4]),
                  launch.threads / plan::kWarpSize},
                 call.stream);
}

// Further operands: q, k and v, each [group, batch, tokens, its width], or all three as the first;
// and optionally cos and sin. Results: the query, and the pages, which alias the first two
// operands.
// Unlike other arrays, those have their groups merged into their first axis.
void append_kv(const Call& given) {
  given.expect_counts(kCommonOperands + 5, 3);
  const Buffer query = given.result(0, "query", 5, kHalfDtypes).required();
  Call call = given;
  for (RawBuffer* pool :
       {&call.operands[0], &call.operands[1], &call.results[1], &call.results[2]}) {
    std::vector<int64_t>& shape = pool->shape;
    require(!shape.empty() && shape[0] % query.size(0) == 0, "each group needs pages of its own");
    shape[0] /= query.size(0);
    shape.insert(shape.begin(), query.size(0));
  }
  const Common common(call, query, query.size(0));
  const plan::PagedProblem& problem = common.problem;
  const Axis group = or_one(problem.groups);
  const auto pages = [&](size_t index, const Buffer& operand) {
    const Buffer result = call.result(index, "pages", 5, {operand.dtype()});
    require(result.data<void>() == operand.data<void>(), "the pages must be updated in place");
    return common.expect_pages(result, {problem.groups}, operand.size(4)).data<void>();
  };
  const Buffer cos = call.operand(kCommonOperands + 3, "cos", 3, {Dtype::kFloat32});
  const Buffer sin = call.operand(kCommonOperands + 4, "sin", 3, {Dtype::kFloat32});
  require(cos.present() == sin.present() && 2 * cos.size(2) <= problem.key_dim,
          "cos and sin must come together, and fit in a head");
  AppendArguments args{common.sequences,
                       {},
                       {},
                       cos.expect({group}).grouped<const float>(),
                       sin.expect({group, {cos.size(1)}, {cos.size(2)}}).grouped<const float>(),
                       query.data<Half>(),
                       pages(1, common.keys),
                       pages(2, common.values),
                       int(problem.groups),
                       int(cos.present() ? std::min(cos.size(1), plan::kMaxAxis) : plan::kMaxAxis),
                       int(cos.present() ? 2 * cos.size(2) : 0),
                       call.flag("interleaved")};

  const int64_t widths[] = {problem.heads * problem.key_dim, problem.key_heads * problem.key_dim,
                            problem.key_heads * problem.value_dim};
  const bool fused = call.operands[kCommonOperands + 1].data == nullptr;
  int64_t first = 0;
  for (size_t i = 0; i < 3; first += widths[i++]) {
    args.pitches[i] = fused ? widths[0] + widths[1] + widths[2] : widths[i];
    const Buffer part =
        call.operand(kCommonOperands + (fused ? 0 : i), "q, k or v", 4, {query.dtype()}).required();
    part.expect({group, {problem.batch}, {problem.tokens}, {args.pitches[i]}});
    args.parts[i] = {part.data<const Half>() + (fused ? first : 0), part.stride(0)};
  }
  launch_append(plan::plan_append(problem), args, call.stream);
}

}  // namespace voltur
