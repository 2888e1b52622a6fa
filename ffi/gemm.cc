// The gated projection's handlers.
#include "cuda/gemm/gemm.h"

#include "cuda/common/device.h"
#include "handler.h"

namespace voltur {
namespace {

constexpr size_t kCommonOperands = 8;

// The operands that come first in both passes:
//   x [group, rows, depth];  wp [group, depth, channels padded to 8];  bp [group, channels];
//   wg and bg likewise;  mask [group, rows];
//   and, if x and the weights are rescaled bfloat16, the float32 scales of x's rows [group, rows],
//   which may be absent, and of the weights' channels [group, 2, padded channels].
struct Common {
  Common(const Call& call, bool backward, Dtype dtype, int64_t groups, int64_t channels) {
    const Buffer x = call.operand(0, "x", 3, kHalfDtypes).required();
    const int64_t rows = x.size(1), depth = x.size(2);
    require(x.dtype() == (plan::rescales_rows(depth) ? dtype : tensor_dtype(dtype)),
            "x is not in the dtype that the kernel takes");
    plan = plan::plan_gated(kLibraryArchitecture, backward, multiprocessor_count(), groups, rows,
                            depth, channels);
    const auto weights = [&](size_t index, const char* name) {
      const Buffer matrix = call.operand(index, name, 3, {tensor_dtype(dtype)}).required();
      return matrix.expect({or_one(groups), {depth}, {plan::stored_channels(channels)}})
          .grouped<const Half>();
    };
    const auto vector = [&](size_t index, const char* name, int64_t size) {
      return call.operand(index, name, 2, kNumberDtypes)
          .expect({or_one(groups), {size}})
          .grouped_any();
    };
    const Buffer row_scales = call.operand(6, "row scales", 2, {Dtype::kFloat32});
    const Buffer scales = call.operand(7, "weight scales", 3, {Dtype::kFloat32});
    require(scales.present() == (tensor_dtype(dtype) != dtype),
            "scales must come with rescaled arrays");
    scales.expect({or_one(groups), {kMaxMatrices}, {plan::stored_channels(channels)}});
    args = {{x.expect({or_one(groups), {rows}, {depth}}).grouped<const Half>(),
             {weights(1, "wp"), weights(3, "wg")},
             {vector(2, "bp", channels), vector(4, "bg", channels)},
             vector(5, "mask", rows),
             row_scales.expect({or_one(groups), {rows}}).grouped<const float>(),
             scales.grouped<const float>(),
             static_cast<int>(rows),
             static_cast<int>(depth),
             static_cast<int>(channels),
             plan.row_blocks},
            Activation{call.integer("activation", 0, static_cast<int>(Activation::kRelu))},
            dtype};
  }

  plan::GemmPlan plan;
  GatedArguments args;
};

}  // namespace

// One or two results, [group, rows, part] or [group, part, rows].
void gated_dual_proj(const Call& call) {
  const size_t parts = call.results.size() == 2 ? 2 : 1;
  call.expect_counts(kCommonOperands, parts);
  const bool channel_major = call.flag("channel_major");
  const Buffer first = call.result(0, "output", 3, kHalfDtypes).required();
  const int64_t groups = first.size(0), width = first.size(channel_major ? 1 : 2);
  const Common common(call, false, first.dtype(), groups, width * parts);
  const int64_t rows = common.args.gemm.rows;
  GatedForwardArguments args{common.args, {{}, static_cast<int>(width)}};
  for (size_t i = 0; i < parts; ++i) {
    const Buffer part = call.result(i, "output", 3, {first.dtype()}).required();
    part.expect({{groups}, {channel_major ? width : rows}, {channel_major ? rows : width}});
    args.results.parts[i] = part.data<Half>();
  }
  launch_gated(common.plan, channel_major, args, call.stream);
}

// After the common operands: the cotangent [group, rows, padded channels]. The biases are padded
// too. Results: the two GEMMs' gradients [group, rows, 2 * padded channels], and optionally
// partial sums of the biases' in the same form.
void gated_dual_proj_backward(const Call& call) {
  call.expect_counts(kCommonOperands + 1, 2);
  const Buffer cotangent = call.operand(kCommonOperands, "cotangent", 3, kHalfDtypes).required();
  const Buffer gradients = call.result(0, "gradients", 3, {cotangent.dtype()}).required();
  const Buffer sums = call.result(1, "bias sums", 3, {Dtype::kFloat32});
  const int64_t groups = gradients.size(0), width = plan::stored_channels(cotangent.size(2));
  const Common common(call, true, cotangent.dtype(), groups, width);
  const int64_t rows = common.args.gemm.rows;
  cotangent.expect({or_one(groups), {rows}, {width}});
  gradients.expect({{groups}, {rows}, {2 * width}});
  sums.expect({{groups}, {sums.size(1)}, {2 * width}});
  require(!sums.present() || (sums.size(1) >= common.plan.row_blocks && sums.size(1) <= rows),
          "the bias sums have the wrong number of rows");
  launch_gated_backward(common.plan,
                        {common.args, cotangent.grouped<const Half>(), gradients.data<Half>(),
                         sums.data<float>(), static_cast<int>(sums.size(1))},
                        call.stream);
}

}  // namespace voltur
