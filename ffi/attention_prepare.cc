// The handlers that run ahead of attention's. Their operands start with the rows' lengths.
#include "attention_layout.h"

namespace voltur {
namespace {

using namespace attention_arrays;

// `first` is like query or key, and `second` like the output or value.
struct Rows {
  Rows(const Call& call, const Buffer& result, const Buffer& first, const Buffer& second,
       bool converts)
      : layout(call, result, first), heads(layout.heads(first)) {
    const int64_t rows = layout.rows(first), key_dim = first.size(4);
    const int64_t value_dim = second.required().size(4);
    plan::check_limits(
        {layout.groups, layout.batch, heads, heads, rows, rows, key_dim, value_dim, 1});
    const plan::PreparePlan plan = plan::plan_prepare(layout.groups * layout.batch * heads, rows,
                                                      std::max(key_dim, value_dim), converts);
    launch = plan.launch;
    args = {layout.lengths(call, 0, "lengths"),
            FastDivmod(heads),
            FastDivmod(plan.tiles),
            FastDivmod(layout.batch),
            int(layout.groups),
            int(rows),
            int(key_dim),
            int(value_dim),
            __builtin_ctz(plan.row_lanes),
            __builtin_ctz(plan.tile_rows)};
  }

  template <class T>
  Strided<T> like_first(const Buffer& buffer) const {
    return layout.vectors<T>(buffer, heads, args.rows, args.key_dim);
  }
  template <class T>
  Strided<T> like_second(const Buffer& buffer) const {
    return layout.vectors<T>(buffer, heads, args.rows, args.value_dim);
  }

  Layout layout;
  int64_t heads;
  plan::Launch launch;
  PrepareArguments args;
};

}  // namespace

// Further operands: bfloat16 or float32 keys and values. Results: their amaxes, and both in
// float16.
void attention_prepare_keys(const Call& call) {
  call.expect_counts(3, 3);
  const Buffer key =
      slot_or_whole(call, 1, "key", {Dtype::kBFloat16, Dtype::kFloat32}, 1).required();
  const Buffer value = slot_or_whole(call, 2, "value", {key.dtype()}, 2);
  const Buffer amaxes = call.result(0, "amaxes", kRank, {Dtype::kInt32});
  const Rows rows(call, amaxes, key, value, true);
  const auto fp16 = [&](size_t index, const char* name) {
    return call.result(index, name, kRank, {Dtype::kFloat16}).required();
  };
  launch_prepare_keys(
      rows.launch,
      {rows.args, rows.like_first<const Half>(key), rows.like_second<const Half>(value),
       rows.like_first<Half>(fp16(1, "key")), rows.like_second<Half>(fp16(2, "value")),
       rows.layout.amaxes<uint32_t>(amaxes, rows.heads, rows.args.rows), key.dtype()},
      call.stream);
}

// Further operands: the query, the cotangent, the output, optionally what meets the output in
// place of the cotangent, and a RowStatistics per query. Results: a QueryTerms per query and,
// optionally for bfloat16 and float32, the query and the cotangent in float16.
void attention_prepare_queries(const Call& call) {
  call.expect_counts(6, 3);
  const Buffer query = slot_or_whole(call, 1, "query", kFloatDtypes, 0).required();
  const auto like_output = [&](size_t index, const char* name) {
    return call.operand(index, name, kRank, {query.dtype()});
  };
  const Buffer cotangent = like_output(2, "cotangent");
  const Buffer terms = call.result(0, "terms", kRank, {Dtype::kFloat32});
  const Buffer fp16_query = call.result(1, "query", kRank, {Dtype::kFloat16});
  const Buffer fp16_cotangent = call.result(2, "cotangent", kRank, {Dtype::kFloat16});
  const bool converts = fp16_query.present();
  require(fp16_cotangent.present() == converts && (!converts || query.dtype() != Dtype::kFloat16),
          "float16 is not converted, and otherwise both arrays are or neither");
  const Rows rows(call, terms, query, cotangent, converts);
  const Buffer statistics = call.operand(5, "statistics", kRank, {Dtype::kFloat32}).required();
  launch_prepare_queries(
      rows.launch,
      {rows.args, rows.like_first<const Half>(query), rows.like_second<const Half>(cotangent),
       rows.like_second<const Half>(like_output(3, "output").required()),
       rows.like_second<const Half>(like_output(4, "upstream")),
       rows.layout.per_query<RowStatistics, const float>(statistics, rows.heads, rows.args.rows),
       rows.like_first<Half>(fp16_query), rows.like_second<Half>(fp16_cotangent),
       rows.layout.per_query<QueryTerms, float>(terms, rows.heads, rows.args.rows), query.dtype()},
      call.stream);
}

}  // namespace voltur
