// The norms' handlers. x and its like: [group, rows, width]. scale, offset: float32 [group, width].
#include "cuda/norm/norm.h"

#include "cuda/common/device.h"
#include "handler.h"

namespace voltur {
namespace {

// The first two operands, and the first result.
struct Common {
  Common(const Call& call, int64_t groups)
      : x(call.operand(0, "x", 3, kFloatDtypes).required()), groups(groups) {
    const Buffer output = call.result(0, "output", 3, {x.dtype()});
    output.expect({{groups}, {x.size(1)}, {x.size(2)}});
    args = {rows(x),
            parameter(call, 1, "scale"),
            output.data<void>(),
            x.size(1),
            static_cast<int>(x.size(2)),
            static_cast<float>(call.number("eps")),
            call.flag("center")};
  }

  Grouped<const void*> rows(const Buffer& buffer) const {
    buffer.required().expect({or_one(groups), {x.size(1)}, {x.size(2)}});
    return buffer.grouped<const void>();
  }
  Grouped<const float*> parameter(const Call& call, size_t index, const char* name) const {
    const Buffer buffer = call.operand(index, name, 2, {Dtype::kFloat32});
    return buffer.expect({or_one(groups), {x.size(2)}}).grouped<const float>();
  }

  Buffer x;
  int64_t groups;
  NormArguments args;
};

}  // namespace

// Operands: x, scale and offset.
void norm(const Call& call) {
  call.expect_counts(3, 1);
  const Common common(call, call.result(0, "output", 3, kFloatDtypes).required().size(0));
  NormForwardArguments args{common.args, common.parameter(call, 2, "offset")};
  // Groups that share their parameters are just more rows, and short ones then share a block.
  const bool merge = common.x.size(0) == common.groups && args.scale.group_stride == 0 &&
                     args.offset.group_stride == 0;
  if (merge) args.rows *= common.groups;
  launch_norm(plan::plan_norm(merge ? 1 : common.groups, args.rows, common.x.size(2),
                              common.x.element_bytes()),
              common.x.dtype(), args, call.stream);
}

// Operands: x, scale and the cotangent. Results, each optional: x's gradient, and partial sums of
// the scale's and the offset's, float32 [group, partial sums, width].
void norm_backward(const Call& call) {
  call.expect_counts(3, 3);
  const Buffer scale_sums = call.result(1, "scale's gradient", 3, {Dtype::kFloat32});
  const Buffer offset_sums = call.result(2, "offset's gradient", 3, {Dtype::kFloat32});
  const int64_t groups = std::max(
      {call.result(0, "output", 3, kFloatDtypes).size(0), scale_sums.size(0), offset_sums.size(0)});
  const Common common(call, groups);
  const int64_t width = common.x.size(2);
  const auto plan_for = [&](int multiprocessors) {
    return plan::plan_norm_backward(multiprocessors, groups, common.args.rows, width,
                                    common.x.element_bytes());
  };
  const int partial_sums = plan_for(plan::kMostMultiprocessors).launch.blocks / groups;
  const auto sums = [&](const Buffer& buffer) {
    return buffer.expect({{groups}, {partial_sums}, {width}}).data<float>();
  };
  launch_norm_backward(
      plan_for(multiprocessor_count()), common.x.dtype(),
      {common.args, common.rows(call.operand(2, "cotangent", 3, {common.x.dtype()})),
       sums(scale_sums), sums(offset_sums), groups, partial_sums},
      call.stream);
}

}  // namespace voltur
