// From a card's table to the kernels that are compiled, and from a plan to the one that runs.
#pragma once

#include <string>
#include <utility>

#include "cuda/attention/float32.cuh"

namespace voltur {

using plan::BiasPath;
using plan::Pass;

// Calls visit(an integral_constant) for each row's index, until one gives true. Throws if none
// does.
template <class Visit, int... kRows>
void launch_first_row(const plan::AttentionTiles& planned, std::integer_sequence<int, kRows...>,
                      Visit visit) {
  if (!(... || visit(std::integral_constant<int, kRows>{}))) {
    throw std::logic_error("no kernel was built for the planned tile of head dim " +
                           std::to_string(planned.head_dim));
  }
}

// The head dim and the bias path are parameters so that a profile shows them.
template <Pass kPass, int kHeadDim, BiasPath kBias, class StoredType>
struct PlannedAttention {
  using Stored = StoredType;
  using Element = TensorElement<Stored>;
  using BiasElement = Stored;  // of an aligned bias
  static constexpr bool kRescaled = kIsRescaled<Stored>;
  static constexpr plan::AttentionTiles kTiles =
      kCardTiles.attention.tiles(kCardTiles.attention.find(kPass, kHeadDim, kBias), kRescaled)
          .trimmed(kHeadDim);
  static_assert(kTiles.shared_bytes() <= plan::planned_card(kArchitecture).shared_bytes);
};

template <class Planned>
struct WithMixedBias : Planned {
  using BiasElement = BFloat;
};

template <Pass kPass, int kHeadDim, BiasPath kBias, class Arguments, class Choose>
void launch_instance(const plan::AttentionPlan& plan, const Arguments& args, Stream stream,
                     Choose choose) {
  const auto instance = [&](auto type) {
    return choose(PlannedAttention<kPass, kHeadDim, kBias, decltype(type)>{});
  };
  if constexpr (kBias == BiasPath::kAligned) {
    if constexpr (plan::aligns_mixed_bias(kArchitecture, kPass)) {
      using Mixed = WithMixedBias<PlannedAttention<kPass, kHeadDim, kBias, Half>>;
      if (args.bias_dtype != args.dtype) return launch(choose(Mixed{}), plan.launch, stream, args);
    }
    launch(dispatch_dtype<Half, BFloat>(args.dtype, instance), plan.launch, stream, args);
  } else {
    launch(dispatch_instance(args.dtype, instance), plan.launch, stream, args);
  }
}

// Compiles the table's rows for a pass and a range of head dims, and launches the planned one.
// choose(a PlannedAttention) gives the kernel.
template <Pass kPass, int kMinDim = 0, int kMaxDim = plan::kMaxHeadDim, class Arguments,
          class Choose>
void launch_attention(const plan::AttentionPlan& plan, const Arguments& args, Stream stream,
                      Choose choose) {
  const auto launch_row = [&](auto index) {
    // Each row has an instance of its own width, and then one for each trimmed dim.
    constexpr int kIndex = decltype(index)::value, kRows = kCardTiles.attention.size();
    constexpr plan::AttentionTiles kRow = kCardTiles.attention.row(kIndex % kRows);
    constexpr int kDepth = kIndex < kRows ? kRow.head_dim : plan::kTrimmedDims[kIndex / kRows - 1];
    if constexpr (kRow.pass == kPass && kRow.head_dim >= kMinDim && kRow.head_dim <= kMaxDim &&
                  kRow.trimmed(kDepth).depth == kDepth &&
                  (kIndex < kRows || plan::trims(kArchitecture))) {
      if (plan.tiles.depth == kDepth && plan.tiles.bias == kRow.bias) {
        launch_instance<kPass, kDepth, kRow.bias>(plan, args, stream, choose);
        return true;
      }
    }
    return false;
  };
  constexpr int kCount = kCardTiles.attention.size() * (1 + std::size(plan::kTrimmedDims));
  launch_first_row(plan.tiles, std::make_integer_sequence<int, kCount>{}, launch_row);
}

}  // namespace voltur
