// 16 x 16 fragments on wmma. Its register layout differs between cards, so none is assumed.
#pragma once

#include "cuda/common/shared_tile.cuh"

namespace voltur {

template <int kRows, int kColumns>
using FragmentTile = PaddedTile<Half, kRows, kColumns>;

struct Fragment {
  float slot[8];
};

// Tells where in its fragment each of a lane's slots lies, by loading a table of indices as a
// fragment.
class FragmentLayout {
 public:
  static constexpr int kScratchBytes = 16 * 16 * 4;

  // `scratch` is the warp's own, and free again afterwards.
  VOLTUR_DEVICE explicit FragmentLayout(uint32_t scratch) {
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      const uint32_t index = lane_index() + kWarpSize * s;
      shared_store(scratch + 4 * index, index);
    }
    sync_warp();
    Fragment indices;
    wmma_load_accumulator(indices.slot, scratch, 16);
    sync_warp();
#pragma unroll
    for (int s = 0; s < 8; ++s) slots_[s / 4] |= bit_cast<uint32_t>(indices.slot[s]) << s % 4 * 8;
    pairs_ = find_pairs();
  }

  VOLTUR_DEVICE uint32_t row(int slot) const { return index(slot) / 16; }
  VOLTUR_DEVICE uint32_t column(int slot) const { return index(slot) % 16; }

  // A copy whose addresses are not hoisted out of loops. ptxas sees through unhoisted(), but not
  // through a shuffle.
  VOLTUR_DEVICE FragmentLayout afresh() const {
    FragmentLayout copy = *this;
#pragma unroll
    for (uint32_t& word : copy.slots_) word = shuffle_xor(word, 0);
    return copy;
  }

  // The fragment with the slots that mma.sync would give each lane. `scratch` is as above.
  VOLTUR_DEVICE Fragment in_mma_order(const Fragment& fragment, uint32_t scratch) const {
    // Swizzled so that neither a V100's stores nor the loads have bank conflicts.
    const auto at = [&](uint32_t row, uint32_t column) {
      return scratch + 4 * (16 * row + (column ^ ((row & 2) * 4 | (row & 4) / 4 | (row & 8) / 2)));
    };
#pragma unroll
    for (int s = 0; s < 8; ++s) shared_store(at(row(s), column(s)), fragment.slot[s]);
    sync_warp();
    Fragment ordered;
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      ordered.slot[s] = shared_load<float>(
          at(lane_index() / 4 + s / 2 % 2 * 8, lane_index() % 4 * 2 + s / 4 * 8 + s % 2));
    }
    sync_warp();
    return ordered;
  }

  // Calls body(put). put(fragment, tile, warp_column, first_column) rounds a fragment into the
  // first 16 rows of a tile.
  template <class T, class Body>
  VOLTUR_DEVICE void store(Body body) const {
    const FragmentLayout layout = afresh();
    const uint32_t pairs = unhoisted(pairs_);
    if (pairs == kUnpaired) {
      body([&](const Fragment& fragment, const auto& tile, uint32_t warp_column, int first_column) {
#pragma unroll
        for (int s = 0; s < 8; ++s) {
          shared_store(tile.at(layout.row(s), warp_column + layout.column(s), 0, first_column),
                       from_float<T>(fragment.slot[s]));
        }
      });
      return;
    }
    body([&](const Fragment& fragment, const auto& tile, uint32_t warp_column, int first_column) {
      uint32_t words[4];
#pragma unroll
      for (int p = 0; p < 4; ++p)
        words[p] = pack<T>(fragment.slot[2 * p], fragment.slot[2 * p + 1]);
      layout.reorder(words);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const uint32_t first = pairs >> 8 * p & 255;
        shared_store(tile.at(first / 16, warp_column + first % 16, 0, first_column), words[p]);
      }
    });
  }

 private:
  static constexpr uint32_t kUnpaired = ~0u;

  VOLTUR_DEVICE uint32_t index(int slot) const { return slots_[slot / 4] >> slot % 4 * 8 & 255; }

  // On a V100, the same slot of all lanes lies in a quarter of the banks, whatever the pitch. So
  // each quarter of the lanes stores its pairs in an order of its own.
  VOLTUR_DEVICE void reorder(uint32_t (&pairs)[4]) const {
    const auto swap_if = [&](bool condition, int a, int b) {
      const uint32_t first = pairs[a];
      pairs[a] = condition ? pairs[b] : first;
      pairs[b] = condition ? first : pairs[b];
    };
    swap_if(row(0) & 8, 0, 1);
    swap_if(row(0) & 8, 2, 3);
    swap_if(column(0) & 8, 0, 2);
    swap_if(column(0) & 8, 1, 3);
  }

  // If every two slots are the halves of one word of a row, the index of each pair.
  VOLTUR_DEVICE uint32_t find_pairs() const {
    uint32_t firsts[4];
    bool paired = true;
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      firsts[p] = index(2 * p);
      paired &= firsts[p] % 2 == 0 && index(2 * p + 1) == firsts[p] + 1;
    }
    reorder(firsts);
    return paired ? firsts[0] | firsts[1] << 8 | firsts[2] << 16 | firsts[3] << 24 : kUnpaired;
  }

  uint32_t slots_[2] = {};  // the index of each, a byte apiece
  uint32_t pairs_;
};

using OperandFragment = WmmaOperand;

// The operand whose first element is tile[row, warp_column + column], or its transpose.
template <bool kLeft, bool kTransposed, class Tile>
VOLTUR_DEVICE OperandFragment load_fragment(const Tile& tile, int row, uint32_t warp_column,
                                            int column) {
  return wmma_load<kLeft, !kTransposed>(tile.at(0, warp_column, row, column), Tile::kPitch / 2);
}

// A packed fragment is 256 numbers in global memory, in plan::fragment_order().
VOLTUR_DEVICE uint32_t packed_fragment_start() { return 0; }

template <bool kLeft>
VOLTUR_DEVICE OperandFragment load_packed_fragment(const Half* fragment) {
  return wmma_load_global<kLeft>(fragment);
}

template <class T, bool kTransposed, bool kRightTransposed = kTransposed>
VOLTUR_DEVICE void mma_fragments(Fragment& sum, const OperandFragment& left,
                                 const OperandFragment& right) {
  static_assert(std::is_same_v<T, Half>);
  wmma_multiply<!kTransposed, !kRightTransposed>(sum.slot, left, right);
}

}  // namespace voltur
