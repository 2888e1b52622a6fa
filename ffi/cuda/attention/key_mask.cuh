// Which keys of a tile a head may see, as a bit each. Keys past the end are never visible.
#pragma once

#include "cuda/attention/head.cuh"

namespace voltur {

using plan::kKeyTile;

class KeyMask {
 public:
  // A mask that varies by query is left to the general bias path. An idle warp sees no key.
  VOLTUR_DEVICE KeyMask(const AttentionArguments& args, const Head& head, bool idle)
      : stride_(kKeyTile * args.mask_strides.column),
        flag_(args.mask + head.offset(args.mask_strides, 0, lane_index())),
        keys_(idle ? 0 : args.keys - lane_index()),
        flags_(args.mask != nullptr && args.mask_strides.row == 0 ? keys_ : 0) {}

  // The halves of reading the next tile's flags.
  VOLTUR_DEVICE void fetch() {
    if (first_key_ < flags_) held_ = global_load<uint8_t>(flag_);
  }

  VOLTUR_DEVICE void land() {
    visible_ = ballot(first_key_ < keys_ && held_ != 0);
    flag_ += stride_;
    first_key_ += kKeyTile;
  }

  VOLTUR_DEVICE uint32_t visible() const { return visible_; }

 private:
  uint32_t stride_;
  const uint8_t* flag_;
  int keys_, flags_;  // that exist from this lane's key on
  int first_key_ = 0;
  uint32_t held_ = 1, visible_;
};

// Sets the hidden columns to -inf.
template <class Scores>
VOLTUR_DEVICE void hide_keys(Scores& scores, uint32_t visible) {
  visible >>= Scores::first_column();
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; ++j) {
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      if (!(visible >> Scores::column(j) & 1)) scores.at[i][j] = -kInfinity;
    }
  }
}

// The same on float16 pairs, at half the cost.
template <class Scores>
VOLTUR_DEVICE void hide_keys(Packed<Scores>& halves, uint32_t visible) {
  constexpr uint32_t kMinusInfinities = 0xfc00fc00;
  visible >>= Scores::first_column();
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; j += 2) {
    const int byte = Scores::column(j) / 8, bit = Scores::column(j) % 8;
    const uint32_t keep = spread_signs(visible << (7 - bit), visible << (6 - bit), byte);
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      uint32_t& pair = halves.pair[i][j / 2];
      pair = (pair & keep) | (kMinusInfinities & ~keep);
    }
  }
}

}  // namespace voltur
