// The handler of the matmul with quantised weights.
#include "cuda/matmul/quantized.h"

#include "handler.h"

namespace voltur {

// Operands: x [group, rows, depth] in float16, its optional scales [group, rows], and the weights'
// three stored arrays. A group size of zero stands for the whole depth. Result: [group, rows,
// columns].
void quantized_matmul(const Call& call) {
  call.expect_counts(5, 1);
  const Buffer x = call.operand(0, "x", 3, {Dtype::kFloat16}).required();
  const Buffer result = call.result(0, "result", 3, kHalfDtypes).required();
  const int bits = call.integer("bits", 4, 8), group_size = call.integer("group_size", 0, 128);
  require(bits % 4 == 0, "bits must be 4 or 8");
  require(group_size % 32 == 0 && group_size != 96, "group_size must be 0, 32, 64 or 128");
  const plan::MatmulProblem problem{result.size(0), result.size(1), x.size(2), result.size(2)};
  const plan::QuantizedPlan plan = plan::plan_quantized(kLibraryArchitecture, problem, bits);
  const int group_shift = group_size == 0 ? 30 : 5 + group_size / 64;
  const Axis group = or_one(problem.instances);
  const auto stored = [&](size_t index, const char* name, Dtype dtype, int64_t rows) {
    return call.operand(index, name, 3, {dtype})
        .required()
        .expect({group, {rows}, {problem.columns}});
  };
  const int64_t groups = plan::divide_up(problem.depth, 1 << group_shift);
  launch_quantized_matmul(
      plan,
      {x.expect({group, {problem.rows}}).grouped<const Half>(),
       call.operand(1, "x's scales", 2, {Dtype::kFloat32})
           .expect({group, {problem.rows}})
           .grouped<const float>(),
       stored(2, "packed", Dtype::kInt32, problem.depth * bits / 32).grouped<const uint32_t>(),
       stored(3, "scales", Dtype::kFloat32, groups).grouped<const float>(),
       stored(4, "zero_points", Dtype::kUInt8, groups).grouped<const uint8_t>(),
       result.data<void>(), result.dtype(), int(problem.rows), int(problem.depth),
       int(problem.columns), bits, plan.launch.threads / plan::kWarpSize, group_shift,
       FastDivmod(plan.row_blocks), FastDivmod(plan.column_blocks)},
      call.stream);
}

}  // namespace voltur
