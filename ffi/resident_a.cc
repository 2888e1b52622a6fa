// The resident-A GEMMs' handlers. Their operands start with x [group, rows, depth], a residual
// like the output and a mask [group, rows]. A layer is two more: its packed weights [group, N
// tiles, K tiles, a K tile of an N tile] and its terms [group, 1 or 2, channels]. Widths are
// multiples of 8.
#include "cuda/gemm/resident_a/resident_a.h"

#include "handler.h"

namespace voltur {
namespace {

using plan::divide_up;
using plan::kBlockK;
using plan::kFragment;
using plan::kWarpN;

constexpr size_t kCommonOperands = 3;

struct Common {
  // The op's dtype is bfloat16 if x or the output is.
  Common(const Call& call, int64_t groups, int64_t width, Dtype output_dtype)
      : call(call),
        x(call.operand(0, "x", 3, kHalfDtypes).required()),
        groups(groups),
        output_dtype(output_dtype) {
    const Dtype dtype = x.dtype() == output_dtype ? output_dtype : Dtype::kBFloat16;
    const int64_t rows = x.size(1), depth = x.size(2);
    plan::require_within("x's width", depth, plan::kMaxAxis);
    require(depth % plan::kChunkElements == 0, "x's width must be a multiple of 8");
    require(width <= plan::kMaxAxis, "the output is too wide");
    const Buffer residual = call.operand(1, "residual", 3, {output_dtype});
    args = {
        x.expect({or_one(groups), {rows}, {depth}}).grouped<const Half>(),
        residual.expect({or_one(groups), {rows}, {width}}).grouped<const Half>(),
        call.operand(2, "mask", 2, kNumberDtypes).expect({or_one(groups), {rows}}).grouped_any(),
        nullptr,
        static_cast<int>(rows),
        static_cast<int>(depth),
        static_cast<int>(width),
        static_cast<float>(call.number("eps")),
        dtype,
        0,
        0,
        {}};
  }

  Half* output(size_t index, int64_t width, bool channel_major) const {
    const Buffer buffer = call.result(index, "output", 3, {output_dtype});
    if (channel_major) return buffer.expect({{groups}, {width}, {x.size(1)}}).data<Half>();
    require(width % plan::kChunkElements == 0, "the output's width must be a multiple of 8");
    return buffer.expect({{groups}, {x.size(1)}, {width}}).data<Half>();
  }

  bool is_rescaled() const { return tensor_dtype(args.dtype) != args.dtype; }

  Buffer weights(size_t layer) const {
    return call.operand(kCommonOperands + 2 * layer, "weights", 4, {tensor_dtype(args.dtype)})
        .required();
  }

  PackedLayer layer(size_t index, int64_t n_tiles, int64_t depth) const {
    const int64_t term_rows = is_rescaled() ? 2 : 1;
    const int64_t k_tiles = divide_up(depth, kBlockK);
    plan::require_within("a layer's size", n_tiles * kWarpN * k_tiles * kBlockK, plan::kMaxAxis);
    const Buffer packed = weights(index);
    const Buffer terms =
        call.operand(kCommonOperands + 2 * index + 1, "terms", 3, {Dtype::kFloat32});
    packed.expect({or_one(groups), {n_tiles}, {k_tiles}, {kBlockK * kWarpN}});
    terms.required().expect({or_one(groups), {term_rows}, {n_tiles * kWarpN}});
    return {packed.aligned(32).grouped<const Half>(), terms.grouped<const float>(),
            static_cast<int>(n_tiles), static_cast<int>(k_tiles)};
  }

  // With the plan's warps, and the first result as the output.
  ResidentAArguments planned(const plan::ResidentAPlan& plan, bool channel_major = false) const {
    ResidentAArguments result = args;
    result.m_tiles = plan.m_tiles;
    result.n_warps = plan.n_warps;
    result.row_blocks = FastDivmod(divide_up(args.rows, plan.m_tiles * plan.tile_rows));
    result.output = output(0, args.width, channel_major);
    return result;
  }

  const Call& call;
  Buffer x;
  int64_t groups;
  Dtype output_dtype;
  ResidentAArguments args;
};

Common with_one_output(const Call& call) {
  const Buffer output = call.result(0, "output", 3, kHalfDtypes).required();
  const Common common(call, output.size(0), output.size(2), output.dtype());
  require(common.x.dtype() == output.dtype(), "the output must have x's dtype");
  return common;
}

}  // namespace

// One layer. Results, each optional: the output, a second like it, and the side output; see
// LinearArguments.
void linear(const Call& call) {
  call.expect_counts(kCommonOperands + 2, 3);
  const bool gated = call.flag("gated"), normalise = call.flag("normalise");
  const Buffer output = call.result(0, "output", 3, kHalfDtypes);
  const Buffer side = call.result(2, "side output", 3, kHalfDtypes);
  const int64_t width = output.present() ? output.size(gated ? 1 : 2) : 0;
  const Buffer first = (output.present() ? output : side).required();
  Common common(call, first.size(0), width, first.dtype());
  const bool fp16_x = common.x.dtype() != common.args.dtype;
  const bool fp16_output = first.dtype() != common.args.dtype;
  require(common.is_rescaled() || !(fp16_x || fp16_output), "the output must have x's dtype");
  require(!(fp16_x && normalise), "a layer from float16 to bfloat16 does not normalise");
  require(!(fp16_output && common.args.residual.data), "a residual must have x's dtype");
  require(!side.present() || side.dtype() == common.x.dtype(),
          "the side output must have x's dtype");
  Half* const second = common.output(1, width, gated);
  require(side.size(1) <= plan::kMaxSideChannels, "the side output is too wide");
  require(normalise || !(gated || side.present()), "a gated or a side layer must normalise");
  require(!(gated && side.present()), "a gated layer has no side output");
  require(!common.args.residual.data || !(gated || second), "a residual needs one plain output");

  const int depth = common.args.depth;
  const int output_n_tiles = divide_up(width, gated ? kFragment : kWarpN);
  const int n_tiles = output_n_tiles * (second ? 2 : 1) + side.present();
  const plan::ResidentAPlan plan = plan::plan_linear(kLibraryArchitecture, common.groups,
                                                     common.x.size(1), depth, n_tiles, gated);
  launch_linear(
      plan.launch,
      {common.planned(plan, gated), common.layer(0, n_tiles, depth), second,
       side.expect({{common.groups}, {side.size(1)}, {common.x.size(1)}}).data<Half>(),
       output_n_tiles, static_cast<int>(side.size(1)), normalise, gated, fp16_x, fp16_output},
      call.stream);
}

// Two layers. The first is padded to whole turns of the block's warps.
void transition(const Call& call) {
  call.expect_counts(kCommonOperands + 4, 1);
  const Common common = with_one_output(call);
  const ResidentAArguments& args = common.args;
  const bool gated = call.flag("gated");
  const plan::ResidentAPlan plan = plan::plan_transition(
      kLibraryArchitecture, common.groups, common.x.size(1), args.depth, args.width, gated);
  const int64_t n_tiles = plan::round_up(common.weights(0).size(1), plan.n_warps);
  launch_transition(
      plan.launch,
      {common.planned(plan), common.layer(0, n_tiles, args.depth),
       common.layer(1, divide_up(args.width, kWarpN), n_tiles * (gated ? kFragment : kWarpN)),
       gated},
      call.stream);
}

// The projection's layer, the gate's, the product [group, its width, rows], and optionally its
// scales [group, its width].
void triangle_output(const Call& call) {
  call.expect_counts(kCommonOperands + 6, 1);
  const Common common = with_one_output(call);
  const ResidentAArguments& args = common.args;
  const Buffer product =
      call.operand(kCommonOperands + 4, "product", 3, {args.dtype, Dtype::kFloat32}).required();
  const int64_t product_width = plan::stored_channels(product.size(1));
  product.expect({or_one(common.groups), {product_width}, {common.x.size(1)}});
  const Buffer scales = call.operand(kCommonOperands + 5, "scales", 2, {Dtype::kFloat32});
  scales.expect({or_one(common.groups), {product_width}});
  require(common.is_rescaled() || !scales.present(), "only rescaled bfloat16 takes scales");
  const plan::ResidentAPlan plan = plan::plan_triangle_output(
      kLibraryArchitecture, common.groups, common.x.size(1), product_width, args.depth, args.width);
  const int n_tiles = divide_up(args.width, kWarpN);
  launch_triangle_output(
      plan.launch,
      {common.planned(plan), product.grouped_any(), scales.grouped<const float>(),
       static_cast<int>(product_width), common.layer(0, n_tiles, product_width),
       common.layer(1, n_tiles, args.depth)},
      call.stream);
}

}  // namespace voltur
