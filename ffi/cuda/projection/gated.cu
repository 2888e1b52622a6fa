// The gated dual projection: mask * (x wp + bp) * activation(x wg + bg).
#include "cuda/projection/product.cuh"

namespace voltur {

// An exponential that overflows gives 1 / inf = 0, never NaN.
VOLTUR_DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }

// jax.nn.gelu's default, the tanh form, through tanh(u) = 2 sigmoid(2 u) - 1.
VOLTUR_DEVICE float gelu(float x) {
  constexpr float kSlope = 1.5957691216057308f;  // 2 sqrt(2 / pi)
  return x * sigmoid(x * fmaf(x * x, kSlope * 0.044715f, kSlope));
}

template <class Config, bool kChannelMajor>
VOLTUR_KERNEL(Config::kTiles.threads(), Config::kTiles.resident_blocks)
gated_kernel(const GatedArguments args) {
  const ProductBlock<Config, kChannelMajor> block(args.product);
  const auto epilogue = [&](auto& sums, uint32_t factor_stage) {
    const auto gate_with = [&](auto activation) {
      block.combine(sums, factor_stage, [&](const float (&values)[2], float mask) {
        return mask * values[0] * activation(values[1]);
      });
    };
    if (args.activation == Activation::kSigmoid) {
      gate_with([](float x) { return sigmoid(x); });
    } else if (args.activation == Activation::kSwish) {
      gate_with([](float x) { return x * sigmoid(x); });
    } else if (args.activation == Activation::kGelu) {
      gate_with([](float x) { return gelu(x); });
    } else {
      gate_with([](float x) { return x < 0 ? 0 : x; });
    }
  };
  if constexpr (Config::kTiles.stationary) {
    stationary_product(block, epilogue);
  } else {
    streamed_product(block, epilogue);
  }
}

template <bool kStationary>
struct PlannedGated {
  static constexpr plan::ProjectionTiles kTiles = plan::gated_tiles(kArchitecture, kStationary);
};

template <bool kStationary>
auto oriented_kernel(bool channel_major) {
  return channel_major ? gated_kernel<PlannedGated<kStationary>, true>
                       : gated_kernel<PlannedGated<kStationary>, false>;
}

void launch_gated(const plan::ProjectionPlan& plan, bool channel_major, const GatedArguments& args,
                  Stream stream) {
  launch(plan.stationary ? oriented_kernel<true>(channel_major)
                         : oriented_kernel<false>(channel_major),
         plan.launch, stream, args);
}

}  // namespace voltur
