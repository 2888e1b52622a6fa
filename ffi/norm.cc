// x, output: [group, rows, width]. scale, offset: float32 [group, width].
#include "cuda/norm/norm.h"

#include "handler.h"

namespace voltur {
namespace {

ffi::Error norm(Stream stream, ffi::AnyBuffer x_buffer, ffi::AnyBuffer scale_buffer,
                ffi::AnyBuffer offset_buffer, ffi::Result<ffi::AnyBuffer> output_buffer, float eps,
                bool center) {
  return guarded("norm", [&] {
    const Buffer x =
        Buffer::operand("x", x_buffer, 3, {Dtype::kFloat16, Dtype::kBFloat16, Dtype::kFloat32});
    const Buffer scale = Buffer::optional("scale", scale_buffer, 2, {Dtype::kFloat32});
    const Buffer offset = Buffer::optional("offset", offset_buffer, 2, {Dtype::kFloat32});
    const Buffer output = Buffer::result("output", *output_buffer, 3, x.dtype());

    const int64_t groups = output.size(0), rows = output.size(1), width = output.size(2);
    x.expect({or_one(groups), {rows}, {width}});
    scale.expect({or_one(groups), {width}});
    offset.expect({or_one(groups), {width}});

    // Groups that share their parameters are just more rows, and short ones then share a block.
    const bool merge = x.size(0) == groups && scale.size(0) == 1 && offset.size(0) == 1;
    const int64_t group_rows = merge ? groups * rows : rows;
    const plan::NormPlan plan = plan::plan_norm(merge ? 1 : groups, group_rows, width,
                                                x.dtype() == Dtype::kFloat32 ? 4 : 2);
    launch_norm(plan, x.dtype(),
                {x.data<const void>(), scale.data<const float>(), offset.data<const float>(),
                 output.data<void>(), x.stride(0), scale.stride(0), offset.stride(0), group_rows,
                 static_cast<int>(width), eps, center},
                stream);
  });
}

}  // namespace
}  // namespace voltur

VOLTUR_HANDLER(voltur_norm, voltur::norm,
               .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Ret<xla::ffi::AnyBuffer>()
                   .Attr<float>("eps")
                   .Attr<bool>("center"));
