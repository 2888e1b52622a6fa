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
  ProductBlock<Config, kChannelMajor> block(args.product);
  block.run([&](auto& sums) {
    const auto gate_with = [&](auto activation) {
      block.combine(sums, [&](const float (&values)[2], float mask) {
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
    block.store(sums);
  });
}

struct PlannedGated {
  static constexpr plan::ProjectionTiles kTiles = plan::gated_tiles(kArchitecture);
};

void launch_gated(const plan::Launch& shape, bool channel_major, const GatedArguments& args,
                  Stream stream) {
  launch(channel_major ? gated_kernel<PlannedGated, true> : gated_kernel<PlannedGated, false>,
         shape, stream, args);
}

}  // namespace voltur
