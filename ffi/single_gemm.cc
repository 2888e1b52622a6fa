// The handlers of GEMMs with one weight matrix. Their operands start with x [group, rows,
// depth], the weights [group, depth, spans, span] and, if those are rescaled bfloat16, the float32
// scales of x's rows and of the weights' channels.
#include "cuda/gemm/gemm.h"
#include "handler.h"

namespace voltur {
namespace {

constexpr size_t kCommonOperands = 4;
const int kTile = plan::card_tiles(kLibraryArchitecture).single.channels();

struct Common {
  Common(const Call& call, const Buffer& result, int64_t spans, int64_t span)
      : call(call), groups(result.size(0)), rows(result.size(1)), dtype(result.dtype()) {
    const Dtype element = tensor_dtype(dtype);
    const Buffer x = call.operand(0, "x", 3, {element}).required();
    const Buffer weights = call.operand(1, "weights", 4, {element}).required();
    const int64_t depth = x.size(2);
    plan = plan::plan_single(kLibraryArchitecture, groups, rows, depth, spans * span);
    const Axis group = or_one(groups);
    const Buffer scales = floats(3, "weight scales", {group, {spans}, {span}});
    require(scales.present() == (element != dtype), "scales must come with rescaled arrays");
    gemm = {x.expect({group, {rows}, {depth}}).grouped<const Half>(),
            {weights.expect({group, {depth}, {spans}, {span}}).grouped<const Half>()},
            {},
            {},
            floats(2, "row scales", {group, {rows}}).grouped<const float>(),
            scales.grouped<const float>(),
            static_cast<int>(rows),
            static_cast<int>(depth),
            static_cast<int>(spans * span),
            plan.row_blocks,
            static_cast<int>(span)};
  }

  Buffer floats(size_t index, const char* name, std::initializer_list<Axis> shape) const {
    return call.operand(index, name, shape.size(), {Dtype::kFloat32}).expect(shape);
  }

  const Call& call;
  int64_t groups, rows;
  Dtype dtype;
  plan::GemmPlan plan;
  GemmArguments gemm;
};

}  // namespace

// Further operands: float32 biases [group, spans, span] and factors [group, spans, rows], and a
// residual like the output [group, rows, spans, span].
void outer_update(const Call& call) {
  call.expect_counts(kCommonOperands + 3, 1);
  const Buffer output = call.result(0, "output", 4, kHalfDtypes).required();
  const int64_t spans = output.size(2), span = plan::round_up(output.size(3), kTile);
  Common common(call, output, spans, span);
  const Axis group = or_one(common.groups), rows{common.rows};
  common.gemm.biases[0] =
      common.floats(kCommonOperands, "biases", {group, {spans}, {span}}).grouped_any();
  common.gemm.row_factors =
      common.floats(kCommonOperands + 1, "factors", {group, {spans}, rows}).grouped_any();
  const Buffer residual = call.operand(kCommonOperands + 2, "residual", 4, {common.dtype});
  launch_update(
      common.plan,
      {common.gemm, residual.expect({group, rows, {spans}, {span}}).grouped<const Half>(),
       output.expect({{common.groups}, rows, {spans}, {span}}).data<Half>(), common.dtype},
      call.stream);
}

// One more operand: the float32 gates [group, cube width]. Results: queries, keys and, optionally,
// values, each [group, rows, a multiple of 8].
void morpho_projection(const Call& call) {
  call.expect_counts(kCommonOperands + 1, 3);
  const Buffer queries = call.result(0, "queries", 3, kHalfDtypes).required();
  const int64_t cube = plan::stored_channels(queries.size(2));
  const Buffer last = call.result(2, "values", 3, kHalfDtypes);
  const int64_t values = last.present() ? plan::stored_channels(last.size(2)) : 0;
  const Common common(call, queries, plan::divide_up(cube, kTile) + plan::divide_up(values, kTile),
                      kTile);
  const auto result = [&](size_t index, const char* name, int64_t width) {
    const Buffer buffer = call.result(index, name, 3, {common.dtype});
    if (width > 0) buffer.required();
    return buffer.expect({{common.groups}, {common.rows}, {width}}).data<Half>();
  };
  const Buffer gates = common.floats(kCommonOperands, "gates", {or_one(common.groups), {cube}});
  launch_morpho(common.plan,
                {common.gemm, gates.required().grouped<const float>(), result(0, "queries", cube),
                 result(1, "keys", cube), result(2, "values", values), static_cast<int>(cube),
                 static_cast<int>(values), common.dtype},
                call.stream);
}

}  // namespace voltur
