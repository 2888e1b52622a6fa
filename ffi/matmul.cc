// The general matmul's handlers. Its operands are as MatmulOperand says, and the attributes
// `left_transposed` and `right_transposed` give their layouts. Results have their columns padded to
// a multiple of 8, and what lies in that padding is unspecified.
#include "cuda/matmul/matmul.h"

#include "handler.h"

namespace voltur {
namespace {

using plan::divide_up;
using plan::kChunkElements;
using plan::round_up;

const Dtypes kWideRangeDtypes{Dtype::kBFloat16, Dtype::kFloat32};

MatmulOperand matmul_operand(const Call& call, size_t index, const char* name, const char* layout,
                             int64_t groups) {
  require(!plan::has_bfloat16(kLibraryArchitecture), "this library leaves matmuls to XLA");
  const Buffer buffer = call.operand(index, name, 5, kWideRangeDtypes).required();
  const bool transposed = call.flag(layout);
  const int64_t outer = buffer.size(1), lines = buffer.size(2), inner = buffer.size(3);
  const int64_t length = buffer.size(4);
  buffer.expect({or_one(groups)});
  plan::require_within("an operand's pitch", inner * length, plan::kMaxAxis);
  plan::MatmulProblem{plan::block_count({groups, outer * inner}), lines, length, 1}.check_limits();
  return {buffer.grouped_any(),
          lines * inner * length,
          FastDivmod(inner),
          FastDivmod(outer * inner),
          static_cast<int>(transposed ? length : lines),
          static_cast<int>(transposed ? lines : length),
          transposed};
}

// The first two operands, and the one result.
struct Common {
  Common(const Call& call, const Buffer& result, int64_t groups)
      : call(call),
        groups(groups),
        args{matmul_operand(call, 0, "left", "left_transposed", groups),
             matmul_operand(call, 1, "right", "right_transposed", groups), result.data<void>(),
             result.dtype()},
        batch(args.left.batch.value),
        problem{groups * batch, args.left.rows, args.left.depth, args.right.rows},
        columns(plan::stored_channels(problem.columns)) {
    require(args.right.batch.value == batch && args.right.depth == problem.depth,
            "the operands differ in their batch or their depth");
  }

  RowScales scales(size_t index, int64_t rows) const {
    const Buffer table = call.operand(index, "scales", 3, {Dtype::kInt32}).required();
    return {table.expect({or_one(groups), {batch}, {rows}}).grouped<const RowScale>(),
            static_cast<int>(rows)};
  }

  int64_t padded_rows() const { return round_up(problem.rows, kChunkElements); }

  // After the operands: their scales.
  void restore(const Grouped<AnyArray>& product) const {
    const bool in_place = product.data.dtype == Dtype::kFloat32;
    launch_matmul_restore(plan::plan_restore(problem, in_place),
                          {args, product, scales(2, padded_rows()), scales(3, columns),
                           FastDivmod(divide_up(columns, plan::kRestoreColumns)),
                           FastDivmod(divide_up(problem.rows, plan::restore_strip_rows(in_place))),
                           static_cast<int>(problem.instances)},
                          call.stream);
  }

  const Call& call;
  int64_t groups;
  Matmul args;
  int64_t batch;
  plan::MatmulProblem problem;
  int64_t columns;
};

}  // namespace

// One operand. Results: it in float16, [group, batch, rows, depth], and a RowScale for each row.
// Both sizes are padded with zeros: to N tiles and K tiles if packed, and else to multiples of 8.
void matmul_scale(const Call& call) {
  call.expect_counts(1, 2);
  const Buffer fp16 = call.result(0, "float16 operand", 4, {Dtype::kFloat16}).required();
  const Buffer scales = call.result(1, "scales", 3, {Dtype::kInt32}).required();
  const int64_t groups = fp16.size(0);
  const MatmulOperand operand = matmul_operand(call, 0, "operand", "transposed", groups);
  const Scaling scaling{call.integer("scaling", 0, static_cast<int>(Scaling::kPacked))};
  const bool packed = scaling == Scaling::kPacked;
  const int64_t batch = operand.batch.value;
  const int64_t rows = round_up(operand.rows, packed ? plan::kWarpN : kChunkElements);
  const int64_t depth = round_up(operand.depth, packed ? plan::kBlockK : kChunkElements);
  if (packed) plan::k_tiles_of(depth);
  const plan::ScalePlan plan =
      plan::plan_scale(groups * batch, rows, depth, operand.transposed,
                       operand.array.data.dtype == Dtype::kFloat32 ? 4 : 2, packed);
  launch_matmul_scale(
      plan.launch,
      {operand, scaling, fp16.expect({{groups}, {batch}, {rows}, {depth}}).data<Half>(),
       scales.expect({{groups}, {batch}, {rows}}).data<RowScale>(), static_cast<int>(rows),
       static_cast<int>(depth), __builtin_ctz(plan.row_octets), plan.k_octets,
       FastDivmod(plan.row_blocks)},
      call.stream);
}

// Further operands: the scales of both by norm, and their float16 product [group, batch, padded
// rows, padded columns]. The result is bfloat16 [group, batch, rows, padded columns].
void matmul_restore(const Call& call) {
  call.expect_counts(5, 1);
  const Buffer result = call.result(0, "result", 4, {Dtype::kBFloat16}).required();
  const Common c(call, result, result.size(0));
  result.expect({{c.groups}, {c.batch}, {c.problem.rows}, {c.columns}});
  const Buffer product = call.operand(4, "product", 4, {Dtype::kFloat16}).required();
  c.restore(
      product.expect({or_one(c.groups), {c.batch}, {c.padded_rows()}, {c.columns}}).grouped_any());
}

// Further operands: the scales of both by amax, and their float32 product, which is updated in
// place: [group * batch, padded rows, padded columns].
void matmul_mend(const Call& call) {
  call.expect_counts(5, 1);
  const Buffer result = call.result(0, "result", 3, {Dtype::kFloat32}).required();
  const int64_t batch = call.operand(2, "scales", 3, {Dtype::kInt32}).required().size(1);
  const Common c(call, result, divide_up(result.size(0), batch));
  const Buffer product = call.operand(4, "product", 3, {Dtype::kFloat32}).required();
  for (const Buffer* buffer : {&result, &product}) {
    buffer->expect({{c.problem.instances}, {c.padded_rows()}, {c.columns}});
  }
  c.restore({{product.data<void>(), Dtype::kFloat32}, c.batch * c.padded_rows() * c.columns});
}

// Further operands: the right one packed, and its scales. The result is [group, batch, rows, padded
// columns].
void matmul_shallow(const Call& call) {
  call.expect_counts(4, 1);
  const Buffer result = call.result(0, "result", 4, kWideRangeDtypes).required();
  const Common c(call, result, result.size(0));
  result.expect({{c.groups}, {c.batch}, {c.problem.rows}, {c.columns}});
  const plan::ShallowPlan plan = plan::plan_shallow(kLibraryArchitecture, c.problem);
  const int64_t columns = round_up(c.columns, plan::kWarpN);
  const Buffer packed = call.operand(2, "packed operand", 4, {Dtype::kFloat16}).required();
  packed.aligned(32).expect(
      {or_one(c.groups), {c.batch}, {columns}, {plan.k_tiles * plan::kBlockK}});
  launch_matmul_shallow(
      plan.launch,
      {c.args, packed.grouped<const Half>(), c.scales(3, columns), plan.k_tiles, plan.n_tiles,
       plan.warps, FastDivmod(plan.row_blocks), FastDivmod(plan.column_blocks)},
      call.stream);
}

// The result is partial sums, [group, batch, splits, rows, padded columns].
void matmul_streaming(const Call& call) {
  call.expect_counts(2, 1);
  const Buffer result = call.result(0, "result", 5, kWideRangeDtypes).required();
  const Common c(call, result, result.size(0));
  const int64_t splits = result.size(2);
  result.expect({{c.groups}, {c.batch}, {splits}, {c.problem.rows}, {c.columns}});
  const plan::StreamingPlan plan = plan::plan_streaming(kLibraryArchitecture, c.problem, splits);
  launch_matmul_streaming(plan.launch,
                          {c.args, FastDivmod(plan.row_blocks), FastDivmod(plan.column_blocks),
                           FastDivmod(splits), plan.split_k_tiles * plan::kBlockK},
                          call.stream);
}

}  // namespace voltur
