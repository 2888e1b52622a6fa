// x: [group, rows, depth]. wp, wg: [group, depth, channels padded to 8]. bp, bg: [group, channels].
// mask: [group, rows]. One or two results, [group, rows, part] or [group, part, rows].
#include "cuda/projection/projection.h"

#include "cuda/common/device.h"
#include "handler.h"

namespace voltur {
namespace {

ffi::Error gated_dual_proj(Stream stream, ffi::AnyBuffer x_buffer, ffi::AnyBuffer wp,
                           ffi::AnyBuffer bp, ffi::AnyBuffer wg, ffi::AnyBuffer bg,
                           ffi::AnyBuffer mask, ffi::RemainingRets results, int32_t activation,
                           bool channel_major) {
  return guarded("gated_dual_proj", [&] {
    require(results.size() == 1 || results.size() == 2, "there must be one result or two");
    require(activation >= 0 && activation <= static_cast<int>(Activation::kRelu),
            "the activation is unknown");
    const Buffer x = Buffer::operand("x", x_buffer, 3, {Dtype::kFloat16});
    std::vector<Buffer> parts;
    for (size_t i = 0; i < results.size(); ++i) {
      auto result = results.get<ffi::AnyBuffer>(i);
      require(result.has_value(), "a result is not an array");
      parts.push_back(Buffer::result("output", **result, 3, Dtype::kFloat16));
    }
    const int64_t groups = parts[0].size(0), rows = x.size(1), depth = x.size(2);
    const int64_t part_channels = parts[0].size(channel_major ? 1 : 2);
    const int64_t channels = part_channels * parts.size();
    x.expect({or_one(groups), {rows}, {depth}});
    const plan::ProjectionPlan plan = plan::plan_gated(kLibraryArchitecture, multiprocessor_count(),
                                                       groups, rows, depth, channels);

    const auto weights = [&](const char* name, ffi::AnyBuffer buffer) -> Grouped<const Half*> {
      const Buffer matrix = Buffer::operand(name, buffer, 3, {Dtype::kFloat16});
      matrix.expect({or_one(groups), {depth}, {plan::stored_channels(channels)}});
      return {matrix.data<const Half>(), matrix.stride(0)};
    };
    const auto vector = [&](const char* name, ffi::AnyBuffer buffer,
                            int64_t size) -> Grouped<AnyArray> {
      const Buffer values = Buffer::optional(
          name, buffer, 2, {Dtype::kBool, Dtype::kFloat16, Dtype::kBFloat16, Dtype::kFloat32});
      values.expect({or_one(groups), {size}});
      return {values.any(), values.stride(0)};
    };
    GatedArguments args{{{x.data<const Half>(), x.stride(0)},
                         {weights("wp", wp), weights("wg", wg)},
                         {vector("bp", bp, channels), vector("bg", bg, channels)},
                         vector("mask", mask, rows),
                         static_cast<int>(rows),
                         static_cast<int>(depth),
                         static_cast<int>(channels),
                         plan.row_blocks,
                         {},
                         static_cast<int>(part_channels)},
                        static_cast<Activation>(activation)};
    for (size_t i = 0; i < parts.size(); ++i) {
      parts[i].expect({{groups},
                       {channel_major ? part_channels : rows},
                       {channel_major ? rows : part_channels}});
      args.product.parts[i] = parts[i].data<Half>();
    }
    launch_gated(plan, channel_major, args, stream);
  });
}

}  // namespace
}  // namespace voltur

VOLTUR_HANDLER(voltur_gated_dual_proj, voltur::gated_dual_proj,
               .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .Arg<xla::ffi::AnyBuffer>()
                   .RemainingRets()
                   .Attr<int32_t>("activation")
                   .Attr<bool>("channel_major"));
