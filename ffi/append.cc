// The handlers that write to a paged cache. paged_cache.h has their first operands, and their last
// are optional: cos and sin [group, angles, pairs], and the tokens' rows of those.
//
// The pools are updated in place. Unlike other arrays, they have their groups merged into their
// first axis.
#include "paged_cache.h"

namespace voltur {
namespace {

void split_groups(RawBuffer& pool, int64_t groups) {
  std::vector<int64_t>& shape = pool.shape;
  require(!shape.empty() && shape[0] % groups == 0, "each group needs pages of its own");
  shape[0] /= groups;
  shape.insert(shape.begin(), groups);
}

char* updated_pages(const PagedCache& cache, size_t index, const Buffer& operand) {
  const Buffer result = cache.call.result(index, "pages", 5, {operand.dtype()});
  require(result.data<void>() == operand.data<void>(), "the pages must be updated in place");
  return cache.expect_pages(result, {cache.problem.groups}, operand.size(4)).data<char>();
}

// All but the new tokens and the pools. `dim` is what may be rotated.
AppendArguments with_rotation(const PagedCache& cache, int64_t dim) {
  const Call& call = cache.call;
  const size_t first = call.operands.size() - 3;
  const Buffer cos = call.operand(first, "cos", 3, {Dtype::kFloat32});
  const Buffer sin = call.operand(first + 1, "sin", 3, {Dtype::kFloat32});
  require(cos.present() == sin.present() && 2 * cos.size(2) <= dim,
          "cos and sin must come together, and fit in a head");
  const Axis group = or_one(cache.problem.groups);
  AppendArguments args{};
  static_cast<Sequences&>(args) = cache.sequences;
  args.cos = cos.expect({group}).grouped<const float>();
  args.sin = sin.expect({group, {cos.size(1)}, {cos.size(2)}}).grouped<const float>();
  args.positions = cache.positions(first + 2);
  args.groups = cache.problem.groups;
  args.angles = cos.present() ? std::min(cos.size(1), plan::kMaxAxis) : plan::kMaxAxis;
  args.rotated = cos.present() ? 2 * cos.size(2) : 0;
  args.interleaved = call.flag("interleaved");
  return args;
}

}  // namespace

// Further operands: q, k and v, each [group, batch, tokens, its width], or all three as the first.
// Results: the query, and the two pools.
void append_kv(const Call& given) {
  given.expect_counts(kCacheOperands + 6, 3);
  const Buffer query = given.result(0, "query", 5, kHalfDtypes).required();
  Call call = given;
  for (RawBuffer* pool :
       {&call.operands[0], &call.operands[1], &call.results[1], &call.results[2]}) {
    split_groups(*pool, query.size(0));
  }
  const PagedCache cache(call, query, query.size(0));
  const plan::PagedProblem& problem = cache.problem;
  const int64_t widths[] = {problem.heads * problem.key_dim, problem.key_heads * problem.key_dim,
                            problem.key_heads * problem.value_dim};
  AppendArguments args = with_rotation(cache, problem.key_dim);
  args.query = query.data<Half>();
  args.keys = updated_pages(cache, 1, cache.keys);
  args.values = updated_pages(cache, 2, cache.values);
  args.key_pitch = widths[1];
  args.value_pitch = widths[2];

  const bool fused = call.operands[kCacheOperands + 1].data == nullptr;
  int64_t first = 0;
  for (size_t i = 0; i < 3; first += widths[i++]) {
    args.pitches[i] = fused ? widths[0] + widths[1] + widths[2] : widths[i];
    const Buffer part =
        call.operand(kCacheOperands + (fused ? 0 : i), "q, k or v", 4, {query.dtype()}).required();
    part.expect({or_one(problem.groups), {problem.batch}, {problem.tokens}, {args.pitches[i]}});
    args.parts[i] = {part.data<const Half>() + (fused ? first : 0), part.stride(0)};
  }
  launch_append(plan::plan_append(problem), args, call.stream);
}

// Further operands: the latent and the rotary key, each [group, batch, tokens, 1, its dim].
// Results: the pool, which has no axis of heads here; and [group], unwritten, for its size.
//
// To the kernel these are a value and a key that lie side by side, with no query.
void append_latent(const Call& given) {
  given.expect_counts(kCacheOperands + 5, 2);
  const int64_t groups = given.result(1, "the groups", 1, {Dtype::kInt32}).required().size(0);
  const Buffer latent = given.operand(kCacheOperands, "latent", 5, kHalfDtypes).required();
  const Buffer rope = given.operand(kCacheOperands + 1, "rope_key", 5, {latent.dtype()}).required();
  Call call = given;
  for (RawBuffer* pool : {&call.operands[0], &call.results[0]}) {
    split_groups(*pool, groups);
    pool->shape.insert(pool->shape.end() - 1, 1);
  }
  const PagedCache cache(call, latent, groups, false, rope.size(4));
  const plan::PagedProblem& problem = cache.problem;
  for (const Buffer& part : {latent, rope}) {
    part.expect({or_one(problem.groups), {problem.batch}, {problem.tokens}, {1}});
  }
  AppendArguments args = with_rotation(cache, problem.rope_dim);
  args.heads = 0;
  args.key_dim = args.pitches[1] = problem.rope_dim;
  args.pitches[2] = problem.value_dim;
  args.parts[1] = rope.grouped<const Half>();
  args.parts[2] = latent.grouped<const Half>();
  char* pages = updated_pages(cache, 0, cache.keys);
  args.values = pages;
  args.keys = pages + problem.value_dim * (cache.keys.dtype() == latent.dtype() ? 2 : 1);
  args.key_pitch = args.value_pitch = cache.keys.size(4);
  launch_append(plan::plan_append(problem), args, call.stream);
}

}  // namespace voltur
