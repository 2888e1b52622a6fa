// The handlers of paged attention. paged_cache.h has their first operands.
#include <array>

#include "paged_cache.h"

namespace voltur {
namespace {

enum Operand : size_t {
  kQuery = kCacheOperands,
  kSinks,
  kSlopes,
  kRopeQuery,  // of a latent cache; like the query
  kTree,       // [group, batch, tokens, tokens]
  kPositions,  // of a tree's tokens
  kSelected,   // [group, batch, tokens, key heads, entries]
  kKeyMask,    // of a dense cache: [group, batch, key heads, 1, keys]
  kBias,       // of a dense cache: [group, batch, heads, tokens, keys]
  kOperands,
};

// Of a dense cache. It broadcasts over all axes but the keys.
template <class T>
Strided<const T> per_key(const PagedCache& cache, size_t index, const char* name, Dtype dtype,
                         int64_t heads, int64_t rows) {
  const plan::PagedProblem& problem = cache.problem;
  const Buffer array = cache.call.operand(index, name, 5, {dtype});
  require(problem.is_dense || !array.present(), "only a dense cache takes a mask or a bias");
  array.expect({or_one(problem.groups),
                or_one(problem.batch),
                or_one(heads),
                or_one(rows),
                {problem.page_size}});
  return {array.data<const T>(), array.stride(0),      array.stride(1),
          array.stride(2),       int(array.stride(3)), 1};
}

// Puts any selection into both the problem and the arguments.
void select_keys(PagedCache& cache, PagedArguments& args) {
  plan::PagedProblem& problem = cache.problem;
  const Buffer selected = cache.call.operand(kSelected, "selected", 5, {Dtype::kInt32});
  const int size = cache.call.integer("selected_size", 1, plan::kMaxAxis);
  args.selections = 1;
  if (!selected.present()) return;
  selected.expect(
      {or_one(problem.groups), {problem.batch}, or_one(problem.tokens), or_one(problem.key_heads)});
  plan::require_within("a token's selected entries", selected.size(3) * selected.size(4),
                       plan::kMaxAxis);
  problem.selected_keys = selected.size(4) * size;
  problem.selects_by_token = selected.size(2) > 1;
  args.selected = {selected.data<const int>(), selected.stride(0),      selected.stride(1),
                   selected.stride(3),         int(selected.stride(2)), 1};
  args.selected_keys = problem.selected_keys;
  args.selections = selected.size(2);
  args.selected_size = FastDivmod(size);
}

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

// Results: the final ones, or for paged_combine the partial outputs and their statistics, whose
// shape gives the number of splits.
void paged_attention(const Call& call) {
  call.expect_counts(kOperands, 2);
  const bool is_dense = call.flag("is_dense"), is_causal = call.flag("is_causal");
  const Buffer query =
      call.operand(kQuery, "query", 5, is_dense ? kFloatDtypes : kHalfDtypes).required();
  const Buffer rope = call.operand(kRopeQuery, "query_rope", 5, {query.dtype()});
  const Buffer tree = call.operand(kTree, "tree_mask", 4, {Dtype::kBool});
  const std::vector<int64_t>& result = call.results[0].shape;
  require(!result.empty(), "the output is empty");
  PagedCache cache(call, query, result[0], is_dense, rope.present() ? rope.size(4) : 0);
  require(!is_dense || cache.keys.dtype() == query.dtype(), "a dense cache has the query's dtype");
  const plan::PagedProblem& problem = cache.problem;
  const Axis group = or_one(problem.groups), batch{problem.batch}, tokens{problem.tokens};

  PagedArguments args{};
  static_cast<Sequences&>(args) = cache.sequences;
  args.query = query.expect({group}).grouped<const Half>();
  args.rope_query = rope.expect({group, batch, tokens, {problem.heads}}).grouped<const Half>();
  args.rope_dim = problem.rope_dim;
  args.keys = cache.keys.grouped<const void>();
  args.values = cache.values.grouped<const void>();
  args.slopes = cache.floats(kSlopes, "alibi_slopes", problem.heads);
  args.key_mask = per_key<uint8_t>(cache, kKeyMask, "key mask", Dtype::kBool, problem.key_heads, 1);
  args.bias = per_key<float>(cache, kBias, "bias", Dtype::kFloat32, problem.heads, problem.tokens);
  args.tree = tree.expect({group, batch, tokens, tokens}).grouped<const uint8_t>();
  args.positions = cache.positions(kPositions);
  args.has_own_slots = is_causal;
  args.is_causal = is_causal && !tree.present();
  args.scale = call.number("scale");
  args.soft_cap = call.number("soft_cap");
  args.window = call.integer("window", 1, plan::kMaxAxis);
  args.sink_tokens = call.integer("sink_tokens", 0, plan::kMaxAxis);
  args.chunk = FastDivmod(call.integer("chunk_size", 1, plan::kMaxAxis));
  select_keys(cache, args);
  require(is_causal || !tree.present(), "a tree needs causal attention");
  if (problem.gathers()) {
    require(!is_dense, "a dense cache takes no selection, and is not latent");
    plan::require_within("the slots in the pool", cache.keys.size(1) * problem.page_size,
                         INT32_MAX);
  }

  const bool is_partial = result.size() == 6;
  const plan::PagedPlan plan =
      plan::plan_paged(kLibraryArchitecture, problem, is_partial ? result[4] : 1);
  args.heads_per_key_head = FastDivmod(problem.heads / problem.key_heads);
  args.key_heads_divmod = FastDivmod(problem.key_heads);
  args.row_tiles = FastDivmod(plan.row_tiles);
  args.splits = FastDivmod(plan.splits);
  args.batch_divmod = FastDivmod(problem.batch);
  const auto sinks = cache.floats(kSinks, "sinks", problem.heads);
  const std::array shape{problem.groups, problem.batch, problem.tokens, problem.heads,
                         problem.value_dim};
  if (is_partial) {
    const auto partial = [&](size_t index, const char* name, int64_t last) {
      return expect_partial(call.result(index, name, 6, {Dtype::kFloat32}), {problem.groups}, shape,
                            plan.splits, last);
    };
    args.partial = partial(0, "partial outputs", problem.value_dim).data<float>();
    args.statistics = partial(1, "statistics", 2).data<RowStatistics>();
  } else {
    args.results = final_results(call, sinks, query.dtype(), shape);
  }
  const auto launcher = plan.decodes ? launch_paged_decoding : launch_paged_prefill;
  (problem.gathers() ? launch_paged_gather : launcher)(plan, args, call.stream);
}

// Operands: paged_attention's partial results, and the sinks. Results: the final ones, which
// may be bytes.
void paged_combine(const Call& call) {
  call.expect_counts(3, 2);
  const Buffer output = call.result(0, "output", 5, PagedCache::or_bytes(kFloatDtypes)).required();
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

}  // namespace voltur
