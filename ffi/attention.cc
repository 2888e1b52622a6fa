// The attention handlers. Arrays are [group, batch, heads, rows, columns], except that in query,
// key, value, the output and their like, the attribute `layout` orders the three axes in the
// middle.
#include "cuda/attention/attention.h"

#include "handler.h"

namespace voltur {
namespace {

using plan::Pass;

constexpr size_t kRank = 5;
constexpr size_t kCommonOperands = 7;

// An array's sizes after the group and batch axes.
struct Sizes {
  Axis heads, rows, columns;
};

// Query, key, value and a gate may each come as slot 0 to 3 of one packed array, whose slots are an
// axis before the last two.
Buffer slot_or_whole(const Call& call, size_t index, const char* name, const Dtypes& dtypes,
                     int slot) {
  const bool packed = call.operands.at(index).shape.size() == kRank + 1;
  const Buffer buffer = call.operand(index, name, kRank + packed, dtypes);
  return packed ? buffer.part(3, slot) : buffer;
}

struct Order {
  size_t batch, heads, rows;
};

constexpr Order kOrders[] = {{1, 3, 2}, {1, 2, 3}, {2, 3, 1}};  // seq, heads, columns

// The axes of one call's arrays.
class Layout {
  const Order order_;

 public:
  Layout(const Call& call, const Buffer& result, const Buffer& operand)
      : order_(kOrders[call.integer("layout", 0, std::size(kOrders) - 1)]),
        groups(result.required().size(0)),
        batch(operand.required().size(order_.batch)) {}

  int64_t heads(const Buffer& buffer) const { return buffer.size(order_.heads); }
  int64_t rows(const Buffer& buffer) const { return buffer.size(order_.rows); }

  // For query and its like.
  template <class T>
  Strided<T> vectors(const Buffer& buffer, int64_t heads, int64_t rows, int64_t dim) const {
    require(dim == plan::stored_head_dim(dim), "head dims must be multiples of 8");
    const auto axis = [&](size_t index) {
      return Axis{index == order_.batch ? batch : index == order_.heads ? heads : rows};
    };
    buffer.expect({group_axis<T>(), axis(1), axis(2), axis(3), {dim}});
    require(buffer.stride(order_.rows) <= plan::kMaxAxis, "the rows lie too far apart");
    return strided<T>(buffer, order_);
  }

  template <class T>
  Strided<T> table(const Buffer& buffer, Axis batch_axis, const Sizes& sizes) const {
    buffer.expect({group_axis<T>(), batch_axis, sizes.heads, sizes.rows, sizes.columns});
    return strided<T>(buffer, {1, 2, 3});
  }

  Strided<const int> lengths(const Call& call, size_t index, const char* name) const {
    return table<const int>(call.operand(index, name, kRank, {Dtype::kInt32}), or_one(batch),
                            {{1}, {1}, {1}});
  }

  const int64_t groups, batch;

 private:
  template <class T>
  Axis group_axis() const {
    return {groups, std::is_const_v<T>};
  }

  template <class T>
  static Strided<T> strided(const Buffer& buffer, const Order& order) {
    return {buffer.data<T>(),
            buffer.stride(0),
            buffer.stride(order.batch),
            buffer.stride(order.heads),
            static_cast<int>(buffer.stride(order.rows)),
            static_cast<int>(buffer.stride(4))};
  }
};

// The operands that come first in the forward and the backward calls: query, key, value, bias,
// mask, and the lengths of the queries and the keys. The bias and the mask broadcast over any axis,
// and the bias's rows may be padded to a multiple of 8.
struct Common {
  Common(const Call& call, const Buffer& result, Dtype dtype, Dtype query_dtype)
      : query(slot_or_whole(call, 0, "query", {query_dtype}, 0)),
        key(slot_or_whole(call, 1, "key", kHalfDtypes, 1).required()),
        layout(call, result, query) {
    const Buffer value = slot_or_whole(call, 2, "value", {key.dtype()}, 2).required();
    const Buffer bias = call.operand(3, "bias", kRank, kFloatDtypes);
    const Buffer mask = call.operand(4, "mask", kRank, {Dtype::kBool});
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

    const int64_t padded_keys = plan::round_up(args.keys, plan::kChunkHalves);
    const bool chunked_bias = bias.size(4) == padded_keys;
    const auto per_score = [&](int64_t keys) {
      return Sizes{or_one(args.heads), or_one(args.queries), or_one(keys)};
    };
    args.bias = layout.table<const void>(bias, or_one(args.batch),
                                         per_score(chunked_bias ? padded_keys : args.keys));
    args.mask = layout.table<const uint8_t>(mask, or_one(args.batch), per_score(args.keys));
    args.query_lengths = layout.lengths(call, 5, "query_seq_lengths");
    args.key_lengths = layout.lengths(call, 6, "key_value_seq_lengths");
    args.dtype = dtype;
    args.bias_dtype = bias.dtype();
    args.soft_cap = call.number("soft_cap");
    args.band = {-call.integer("before", -plan::kMaxAxis, plan::kMaxAxis),
                 call.integer("after", -plan::kMaxAxis, plan::kMaxAxis)};
    args.mask_per_query = mask.size(3) > 1;

    problem.is_capped = args.soft_cap != 0;
    problem.has_bias = bias.present();
    problem.bias_is_aligned = bias.dtype() == dtype && bias.size(3) == args.queries && chunked_bias;
    problem.bias_varies_by_batch = bias.size(1) > 1;
  }

  template <class T>
  Strided<T> by_query(const Buffer& buffer, int dim) const {
    return layout.vectors<T>(buffer, args.heads, args.queries, dim);
  }
  template <class T>
  Strided<T> by_key(const Buffer& buffer, int dim) const {
    return layout.vectors<T>(buffer, args.key_heads, args.keys, dim);
  }

  plan::AttentionPlan plan_for(Pass pass) {
    // A key's gradient sums over the heads that share it.
    args.mask_per_query |=
        pass == Pass::kByKeys && args.heads_per_key_head > 1 && args.mask.head != 0;
    problem.mask_varies_by_query = args.mask_per_query;
    const plan::AttentionPlan plan = plan::plan_attention(kLibraryArchitecture, pass, problem);
    const bool by_keys = pass == Pass::kByKeys;
    const Radix heads(by_keys ? args.key_heads : args.heads);
    args.grid = {Radix(plan::divide_up(by_keys ? args.keys : args.queries, plan.tiles.rows())),
                 plan.heads_outermost ? Radix() : heads,
                 Radix(plan::divide_up(args.batch, plan.tiles.batch_rows)),
                 plan.heads_outermost ? heads : Radix()};
    return plan;
  }

  Buffer query, key;
  Layout layout;
  plan::AttentionProblem problem{};
  AttentionArguments args{};
};

Buffer floats(const Call& call, size_t index, const char* name) {
  return call.operand(kCommonOperands + index, name, kRank, {Dtype::kFloat32});
}

// After the common operands: the cotangent, a QueryTerms per query and a HeadFactors per key head.
BackwardArguments backward_arguments(const Call& call, const Common& common) {
  const Dtype dtype = common.query.dtype();
  require(common.key.dtype() == dtype, "key must have query's dtype");
  BackwardArguments args{common.args, {}, {}, {}, {}, {}};
  args.cotangent = common.by_query<const Half>(
      call.operand(kCommonOperands, "cotangent", kRank, {dtype}).required(), args.value_dim);
  args.terms = common.layout.table<const float>(
      floats(call, 1, "terms").required(), {args.batch},
      {{args.heads}, {args.queries}, {sizeof(QueryTerms) / sizeof(float)}});
  args.factors = common.layout.table<const float>(
      floats(call, 2, "factors").required(), {args.batch},
      {{args.key_heads}, {1}, {sizeof(HeadFactors) / sizeof(float)}});
  return args;
}

}  // namespace

// After the common operands: sinks, the peaks of the keys and the values if they were rescaled, and
// optionally a gate like the output with its bias [group, 1, heads, 1, value dim] in that dtype.
// Results: the output and, optionally, a RowStatistics per query.
void attention(const Call& call) {
  call.expect_counts(kCommonOperands + 5, 2);
  const Buffer output = call.result(0, "output", kRank, kHalfDtypes);
  Common common(call, output, output.dtype(), output.dtype());
  const plan::AttentionPlan plan = common.plan_for(Pass::kForward);
  const Layout& layout = common.layout;
  ForwardArguments args{common.args, common.problem.scale, {}, {}, {}, {}, {}, {}, {}};
  const Dtype key_dtype = plan.tiled ? tensor_dtype(args.dtype) : args.dtype;
  require(common.key.dtype() == key_dtype, "key is not in the dtype that the kernel takes");
  const auto peaks = [&](size_t index, const char* name) {
    const Buffer buffer = floats(call, index, name);
    require(buffer.present() == (key_dtype != args.dtype), "peaks must come with rescaled arrays");
    return layout.table<const float>(buffer, {args.batch}, {{args.key_heads}, {1}, {1}});
  };
  args.sinks = layout.table<const float>(floats(call, 0, "sinks"), {1}, {{args.heads}, {1}, {1}});
  args.key_peaks = peaks(1, "key peaks");
  args.value_peaks = peaks(2, "value peaks");
  const Buffer gate = slot_or_whole(call, kCommonOperands + 3, "gate", {args.dtype}, 3);
  require(!gate.present() || plan::takes_gate(common.problem), "this kernel takes no gate");
  args.gate = common.by_query<const Half>(gate, args.value_dim);
  args.gate_bias =
      layout.table<const Half>(call.operand(kCommonOperands + 4, "gate bias", kRank, {args.dtype}),
                               {1}, {{args.heads}, {1}, {args.value_dim}});
  args.output = common.by_query<Half>(output, args.value_dim);
  args.statistics = layout.table<float>(call.result(1, "statistics", kRank, {Dtype::kFloat32}),
                                        {args.batch}, {{args.heads}, {args.queries}, {2}});
  if (!plan.tiled) return launch_small_attention(plan, args, call.stream);
  if (plan::is_narrow(plan.tiles.head_dim)) return launch_narrow_attention(plan, args, call.stream);
  launch_wide_attention(plan, args, call.stream);
}

// Results: the queries' gradient, or else those of the keys and the values, of which one may be
// empty.
void attention_backward(const Call& call) {
  const bool by_keys = call.results.size() == 2;
  call.expect_counts(kCommonOperands + 3, by_keys ? 2 : 1);
  const Buffer gradient = call.result(0, "gradient", kRank, kHalfDtypes);
  const Buffer last = call.result(by_keys, "gradient", kRank,
                                  gradient.present() ? Dtypes{gradient.dtype()} : kHalfDtypes);
  const Buffer& some = gradient.present() ? gradient : last;
  Common common(call, some, some.dtype(), tensor_dtype(some.required().dtype()));
  const plan::AttentionPlan plan = common.plan_for(by_keys ? Pass::kByKeys : Pass::kByQueries);
  BackwardArguments args = backward_arguments(call, common);
  if (by_keys) {
    args.gradient = common.by_key<Half>(gradient, args.key_dim);
    args.value_gradient = common.by_key<Half>(last, args.value_dim);
  } else {
    args.gradient = common.by_query<Half>(gradient, args.key_dim);
  }
  if (!plan.tiled) return launch_small_backward(plan, args, call.stream);
  (by_keys ? launch_backward_by_keys : launch_backward_by_queries)(plan, args, call.stream);
}

// The result is partial sums, each in the bias's shape before padding, on an axis after the groups.
void attention_bias_gradient(const Call& call) {
  call.expect_counts(kCommonOperands + 3, 1);
  const Buffer sums = call.result(0, "gradient", kRank + 1, kFloatDtypes);
  const Buffer bias = call.operand(3, "bias", kRank, kFloatDtypes).required();
  const Dtype dtype =
      tensor_dtype(slot_or_whole(call, 0, "query", kHalfDtypes, 0).required().dtype());
  const Common common(call, sums, dtype, dtype);
  sums.expect({{sums.size(0)},
               {sums.size(1)},
               {bias.size(1)},
               {bias.size(2)},
               {bias.size(3)},
               {common.args.keys}});
  launch_bias_gradient({backward_arguments(call, common), sums.data<void>(), sums.dtype(),
                        static_cast<int>(bias.size(3)),
                        plan::plan_bias_gradient(plan::bias_gradient_tiles(kLibraryArchitecture),
                                                 common.problem, bias.size(1) > 1, bias.size(2) > 1,
                                                 bias.size(3) > 1, sums.size(1))},
                       call.stream);
}

// Operands: an array like query, and its lengths. Results: a peak for each run of heads and,
// optionally for bfloat16, the array in float16.
void attention_rescale(const Call& call) {
  call.expect_counts(2, 2);
  const Buffer source = slot_or_whole(call, 0, "source", kHalfDtypes, call.integer("slot", 0, 2));
  const Buffer peaks = call.result(0, "peaks", kRank, {Dtype::kFloat32});
  const Buffer target = call.result(1, "target", kRank, {Dtype::kFloat16});
  const Layout layout(call, peaks, source);
  const int64_t heads = layout.heads(source), rows = layout.rows(source), dim = source.size(4);
  const int64_t key_heads = peaks.size(2);
  plan::check_limits({layout.groups, layout.batch, heads, key_heads, rows, rows, dim, dim, 1});
  require(heads % key_heads == 0, "the peaks must divide the heads");
  require(!target.present() || source.dtype() == Dtype::kBFloat16, "only bfloat16 is converted");
  launch_rescale(
      {layout.vectors<const Half>(source, heads, rows, dim), layout.lengths(call, 1, "lengths"),
       layout.vectors<Half>(target, heads, rows, dim),
       layout.table<float>(peaks, {layout.batch}, {{key_heads}, {1}, {1}}).data, source.dtype(),
       int(layout.groups), int(layout.batch), int(key_heads), int(heads / key_heads), int(rows),
       int(dim)},
      call.stream);
}

}  // namespace voltur
