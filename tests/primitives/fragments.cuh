// Probes of the 16 x 16 fragments. A block is one warp, and writes a result of its own.
#pragma once

#include "probe.cuh"

namespace voltur::probes {

constexpr uint32_t kScratch = kSharedBytes - FragmentLayout::kScratchBytes;

VOLTUR_DEVICE Fragment load_stated(const FragmentLayout& layout, const void* matrix) {
  Fragment fragment;
#pragma unroll
  for (int s = 0; s < 8; ++s) {
    fragment.slot[s] = load<float>(matrix, layout.row(s) * 16 + layout.column(s));
  }
  return fragment;
}

// c + a * b, where the operands, or their transposes, lie at [16:, 48:] of 32 x 64 tiles. If
// kPacked, the one that can come from global memory does.
template <class T, bool kTransposed, bool kPacked>
VOLTUR_PROBE fragment_mma(Arguments args) {
  const FragmentLayout layout(kScratch);
  const auto operand = [](auto is_left, const void* source) {
    constexpr bool kLeft = decltype(is_left)::value;
    if constexpr (kPacked && kLeft == kTransposed) {
      return load_packed_fragment<kLeft>(static_cast<const Half*>(source) +
                                         packed_fragment_start());
    } else {
      using Tile = FragmentTile<32, 64>;
      const Tile tile{kLeft ? 0 : Tile::kBytes};
      fill(tile, source);
      return load_fragment<kLeft, kTransposed>(tile, 16, 32, 16);
    }
  };
  const OperandFragment a = operand(std::true_type{}, args.a);
  const OperandFragment b = operand(std::false_type{}, args.b);
  Fragment c = load_stated(layout, args.c);
  mma_fragments<T, kTransposed>(c, a, b);
  const FragmentLayout again = layout.afresh();
#pragma unroll
  for (int s = 0; s < 8; ++s) {
    store_entry(args.out, (block_index() * kWarpSize + lane_index()) * 8 + s, again.row(s),
                again.column(s), c.slot[s]);
  }
}

// c + a * b^T from the same tiles, in the order of mma.sync's slots.
VOLTUR_PROBE fragment_abt_in_mma_order(Arguments args) {
  using Tile = FragmentTile<32, 64>;
  const FragmentLayout layout(kScratch);
  const Tile a{0}, b{Tile::kBytes};
  fill(a, args.a);
  fill(b, args.b);
  Fragment c = load_stated(layout, args.c);
  mma_fragments<Half, false, true>(c, load_fragment<true, false>(a, 16, 32, 16),
                                   load_fragment<false, true>(b, 16, 32, 16));
  c = layout.in_mma_order(c, kScratch);
  float* out = static_cast<float*>(args.out) + (block_index() * kWarpSize + lane_index()) * 8;
#pragma unroll
  for (int s = 0; s < 8; ++s) global_store(out + s, c.slot[s]);
}

// The 16 x 64 tile a, with c rounded into its last 16 columns.
template <class T>
VOLTUR_PROBE fragment_store(Arguments args) {
  const FragmentLayout layout(kScratch);
  const FragmentTile<16, 64> tile{0};
  fill(tile, args.a);
  const Fragment c = load_stated(layout, args.c);
  layout.store<T>([&](auto put) { put(c, tile, 32, 16); });
  sync_block();
  dump(tile, args.out, block_index());
}

}  // namespace voltur::probes
