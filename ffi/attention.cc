// The attention handlers.
#include "attention_layout.h"

namespace voltur {
namespace {

using namespace attention_arrays;
using plan::Pass;

// The operands that come first in the forward and the backward calls, as AttentionArguments
// describes them. The bias and the masks broadcast over any axis, and the bias's rows may be padded
// to a multiple of 8.
// clang-format off
enum : size_t {
  kQuery, kKey, kValue, kBias, kMask, kKeyMask, kQueryLengths, kKeyLengths, kKeyAmaxes, kScale,
  kQueryOffset, kQuerySegments, kKeySegments, kSeeds, kKept, kRanges, kSection, kCommonOperands
};
// clang-format on

Regular regular_of(const AttentionArguments& args) {
  if (args.soft_cap != 0 || args.drops) {
    const bool suits =
        args.soft_cap != 0 ? is_usual_cap(args.soft_cap) : plan::keeps_order(args.scale);
    return suits ? Regular::kCappedOrDropped : Regular::kNothing;
  }
  const bool is_alone = args.mask.data == nullptr && args.query_segments.data == nullptr &&
                        args.ranges.data == nullptr;
  return is_alone && args.bias_has_pairs && args.bias_dtype == Dtype::kFloat32 ? Regular::kBiased
                                                                               : Regular::kNothing;
}

struct Common {
  Common(const Call& call, const Buffer& result, Dtype dtype)
      : call(call),
        query(slot_or_whole(call, kQuery, "query", kFloatDtypes, 0)),
        key(slot_or_whole(call, kKey, "key", kFloatDtypes, 1).required()),
        amaxes(call.operand(kKeyAmaxes, "key amaxes", kRank, {Dtype::kInt32})),
        layout(call, result, query) {
    const Buffer value = slot_or_whole(call, kValue, "value", {key.dtype()}, 2).required();
    const Buffer bias = call.operand(kBias, "bias", kRank, kFloatDtypes);
    problem = {layout.groups,     layout.batch,       layout.heads(query),
               layout.heads(key), layout.rows(query), layout.rows(key),
               query.size(4),     value.size(4),      static_cast<float>(call.number("scale"))};
    plan::check_limits(problem);
    require(problem.heads % problem.key_heads == 0, "the key heads must divide the query heads");

    args.groups = problem.groups;
    args.batch = problem.batch;
    args.heads = problem.heads;
    args.key_heads = problem.key_heads;
    args.heads_per_key_head = problem.heads / problem.key_heads;
    args.queries = problem.queries;
    args.keys = problem.keys;
    args.key_dim = problem.key_dim;
    args.value_dim = problem.value_dim;
    args.query = by_query<const Half>(query, args.key_dim);
    args.key = by_key<const Half>(key, args.key_dim);
    args.value = by_key<const Half>(value, args.value_dim);

    const int64_t padded_keys = plan::round_up(args.keys, plan::kChunkElements);
    const bool chunked_bias = bias.size(4) == padded_keys;
    args.bias = layout.table<const void>(
        bias, or_one(args.batch),
        {or_one(args.heads), or_one(args.queries), or_one(chunked_bias ? padded_keys : args.keys)});
    args.bias_has_pairs = bias.present() && bias.size(4) % 2 == 0;
    args.key_mask = layout.table<const uint8_t>(
        call.operand(kKeyMask, "key mask", kRank, {Dtype::kBool}), or_one(args.batch),
        {or_one(args.heads), {1}, or_one(args.keys)});
    args.query_lengths = layout.lengths(call, kQueryLengths, "query_seq_lengths");
    args.key_lengths = layout.lengths(call, kKeyLengths, "key_value_seq_lengths");
    args.key_amaxes = layout.amaxes<const uint32_t>(amaxes, args.key_heads, args.keys);
    args.section = layout.lengths(call, kSection, "section");
    args.section_columns = plan::kMaxAxis;
    args.scale = problem.scale;
    args.scale_factor = layout.table<const float>(
        call.operand(kScale, "scale", kRank, {Dtype::kFloat32}), {1}, {{1}, {1}, {1}});
    args.dtype = dtype;
    args.bias_dtype = bias.present() ? bias.dtype() : Dtype::kFloat32;
    args.soft_cap = call.number("soft_cap");
    args.band = {-call.integer("before", -plan::kMaxAxis, plan::kMaxAxis),
                 call.integer("after", -plan::kMaxAxis, plan::kMaxAxis)};
    read_general_terms();

    problem.is_bfloat16 = dtype == Dtype::kBFloat16;
    problem.is_float32 = dtype == Dtype::kFloat32;
    problem.has_bias = bias.present();
    problem.has_mixed_bias = dtype == Dtype::kFloat16 && args.bias_dtype == Dtype::kBFloat16;
    problem.bias_is_aligned = (bias.dtype() == dtype || problem.has_mixed_bias) &&
                              !problem.is_float32 && bias.size(3) == args.queries && chunked_bias;
    problem.bias_varies_by_batch = bias.size(1) > 1;
  }

  template <class T>
  Strided<const T> integers(size_t index, const char* name, const Sizes& sizes) const {
    return layout.table<const T>(call.operand(index, name, kRank, {Dtype::kInt32}),
                                 or_one(args.batch), sizes);
  }

  void read_general_terms() {
    const Sizes words{or_one(args.heads), or_one(plan::divide_up(args.queries, plan::kWarpSize)),
                      or_one(args.keys)};
    args.mask = integers<uint32_t>(kMask, "mask", words);
    args.kept = integers<uint32_t>(kKept, "kept weights", words);
    args.seeds = integers<uint32_t>(kSeeds, "seeds", {or_one(args.heads), {1}, {2}});
    args.query_segments = integers<int>(kQuerySegments, "segments", {{1}, {args.queries}, {1}});
    args.key_segments = integers<int>(kKeySegments, "segments", {{1}, {1}, {args.keys}});
    require(!args.query_segments.data == !args.key_segments.data, "segments come as a pair");
    args.query_offset = layout.lengths(call, kQueryOffset, "query_offset");

    const double rate = call.number("dropout_rate");
    args.drops = args.seeds.data != nullptr || args.kept.data != nullptr;
    require(rate >= 0 && rate <= 1 && (args.drops || rate == 0) &&
                (args.seeds.data == nullptr || args.kept.data == nullptr),
            "dropout takes a rate from 0 to 1, and either seeds or the kept weights");
    args.drop_below = std::min(rate * 0x1p32, 0x1p32 - 1);
    args.has_plain_tiles = args.soft_cap == 0 && !args.drops && plan::keeps_order(args.scale);
    problem.needs_general_path = args.soft_cap != 0 || args.drops || args.mask.data != nullptr ||
                                 args.query_segments.data != nullptr ||
                                 args.query_offset.data != nullptr;
  }

  template <class T>
  Strided<T> by_query(const Buffer& buffer, int dim) const {
    return layout.vectors<T>(buffer, args.heads, args.queries, dim);
  }
  template <class T>
  Strided<T> by_key(const Buffer& buffer, int dim) const {
    return layout.vectors<T>(buffer, args.key_heads, args.keys, dim);
  }

  // The tiled kernels take the keys, and in the backward pass the queries, as the tensor cores do.
  void expect_dtypes(bool tiled, bool backward) const {
    const Dtype element = tiled ? tensor_dtype(args.dtype) : args.dtype;
    require(key.dtype() == element && query.dtype() == (backward ? element : args.dtype),
            "query or key is not in the dtype that the kernel takes");
    require(amaxes.present() == (element != args.dtype), "amaxes must come with rescaled arrays");
  }

  plan::AttentionPlan plan_for(Pass pass) {
    const bool bwd_dkv = pass == Pass::kBwdDkv;
    const int rows = bwd_dkv ? args.keys : args.queries;
    args.ranges = integers<int>(
        kRanges, "ranges", {or_one(args.heads), {plan::divide_up(rows, plan::kWarpSize)}, {4}});
    args.regular = regular_of(args);
    problem.needs_general_path |= args.ranges.data != nullptr;
    require(!bwd_dkv || args.heads_per_key_head == 1 || args.key_mask.head == 0 ||
                args.mask.data != nullptr,
            "heads that share a key and differ in seeing it need the whole mask");
    const plan::AttentionPlan plan = plan::plan_attention(kLibraryArchitecture, pass, problem);
    expect_dtypes(plan.tiled, pass != Pass::kForward);
    if (args.section.data != nullptr) {
      require(plan.tiled, "this kernel takes no section");
      args.section_columns =
          plan::section_columns(kLibraryArchitecture, pass, args.heads_per_key_head);
    }
    if (!plan.tiled) return plan;
    const FastDivmod heads(bwd_dkv ? args.key_heads : args.heads);
    args.grid = {FastDivmod(plan::divide_up(rows, plan.tiles.rows())),
                 plan.heads_outermost ? FastDivmod() : heads,
                 FastDivmod(plan::divide_up(args.batch, plan.tiles.batch_rows)),
                 plan.heads_outermost ? heads : FastDivmod()};
    return plan;
  }

  const Call& call;
  Buffer query, key, amaxes;
  Layout layout;
  plan::AttentionProblem problem{};
  AttentionArguments args{};
};

Buffer floats(const Call& call, size_t index, const char* name) {
  return call.operand(kCommonOperands + index, name, kRank, {Dtype::kFloat32});
}

// After the common operands: the cotangent, and a QueryTerms per query.
BackwardArguments backward_arguments(const Call& call, const Common& common) {
  const Dtype dtype = common.query.dtype();
  BackwardArguments args{common.args, {}, {}, {}, {}, {}};
  args.cotangent = common.by_query<const Half>(
      call.operand(kCommonOperands, "cotangent", kRank, {dtype}).required(), args.value_dim);
  args.terms = common.layout.per_query<QueryTerms, const float>(floats(call, 1, "terms").required(),
                                                                args.heads, args.queries);
  return args;
}

}  // namespace

// After the common operands: sinks, and optionally a gate like the output with its bias [group, 1,
// heads, 1, value dim] in that dtype. Results: the output and, optionally, a RowStatistics per
// query.
void attention(const Call& call) {
  call.expect_counts(kCommonOperands + 3, 2);
  const Buffer output = call.result(0, "output", kRank, kFloatDtypes);
  Common common(call, output, output.dtype());
  const plan::AttentionPlan plan = common.plan_for(Pass::kForward);
  const Layout& layout = common.layout;
  ForwardArguments args{common.args, {}, {}, {}, {}, {}};
  args.sinks = layout.table<const float>(floats(call, 0, "sinks"), {1}, {{args.heads}, {1}, {1}});
  const Buffer gate = slot_or_whole(call, kCommonOperands + 1, "gate", {args.dtype}, 3);
  require(!gate.present() || plan::takes_gate(common.problem), "this kernel takes no gate");
  args.gate = common.by_query<const Half>(gate, args.value_dim);
  args.gate_bias =
      layout.table<const Half>(call.operand(kCommonOperands + 2, "gate bias", kRank, {args.dtype}),
                               {1}, {{args.heads}, {1}, {args.value_dim}});
  args.output = common.by_query<Half>(output, args.value_dim);
  args.statistics = layout.per_query<RowStatistics, float>(
      call.result(1, "statistics", kRank, {Dtype::kFloat32}), args.heads, args.queries);
  if (!plan.tiled) return launch_small_attention(plan, args, call.stream);
  if (plan::is_narrow(plan.tiles.head_dim)) return launch_narrow_attention(plan, args, call.stream);
  launch_wide_attention(plan, args, call.stream);
}

// Results: with `bwd_dkv`, the gradients of the keys and the values, of which one may be empty.
// Otherwise that of the queries and, optionally, the sum of each one's logits' gradients.
void attention_backward(const Call& call) {
  const bool bwd_dkv = call.flag("bwd_dkv");
  call.expect_counts(kCommonOperands + 2, 2);
  const Buffer gradient = call.result(0, "gradient", kRank, kFloatDtypes);
  const Buffer last = call.result(bwd_dkv, "gradient", kRank,
                                  gradient.present() ? Dtypes{gradient.dtype()} : kFloatDtypes);
  const Buffer& some = gradient.present() ? gradient : last;
  Common common(call, some, some.required().dtype());
  const plan::AttentionPlan plan = common.plan_for(bwd_dkv ? Pass::kBwdDkv : Pass::kBwdDq);
  BackwardArguments args = backward_arguments(call, common);
  if (bwd_dkv) {
    args.gradient = common.by_key<Half>(gradient, args.key_dim);
    args.value_gradient = common.by_key<Half>(last, args.value_dim);
  } else {
    const Buffer sums = call.result(1, "row sums", kRank, {Dtype::kFloat32});
    require(!sums.present() || !plan.tiled || plan::sums_rows(plan.tiles),
            "this kernel gives no row sums");
    args.gradient = common.by_query<Half>(gradient, args.key_dim);
    args.row_sums = common.layout.per_query<float, float>(sums, args.heads, args.queries);
  }
  if (!plan.tiled) return launch_small_backward(plan, args, call.stream);
  (bwd_dkv ? launch_bwd_dkv : launch_bwd_dq)(plan, args, call.stream);
}

// The result is partial sums, each in the bias's shape before padding, on an axis after the groups.
void attention_bias_gradient(const Call& call) {
  call.expect_counts(kCommonOperands + 2, 1);
  const Buffer sums = call.result(0, "gradient", kRank + 1, kFloatDtypes);
  const Buffer bias = call.operand(kBias, "bias", kRank, kFloatDtypes).required();
  const bool rescaled = call.operands[kKeyAmaxes].data != nullptr;
  // Once they are rescaled, bfloat16 and float32 are alike.
  const Dtype dtype =
      rescaled ? Dtype::kFloat32
               : slot_or_whole(call, kQuery, "query", kFloatDtypes, 0).required().dtype();
  const Common common(call, sums, dtype);
  common.expect_dtypes(true, true);
  sums.expect({{sums.size(0)},
               {sums.size(1)},
               {bias.size(1)},
               {bias.size(2)},
               {bias.size(3)},
               {common.args.keys}});
  launch_bwd_dbias({backward_arguments(call, common), sums.data<void>(), sums.dtype(),
                    static_cast<int>(bias.size(3)),
                    plan::plan_bias_gradient(plan::card_tiles(kLibraryArchitecture).bias_gradient,
                                             common.problem, bias.size(1) > 1, bias.size(2) > 1,
                                             bias.size(3) > 1, sums.size(1))},
                   common.problem.needs_general_path, call.stream);
}

}  // namespace voltur
