// Which keys of a tile a head may see, as a bit each. Keys past the end are never visible.
#pragma once

#include "cuda/attention/head.cuh"

namespace voltur {

template <int kSteps>
class KeyMask {
 public:
  // A mask that varies by query is left to the general bias path.
  VOLTUR_DEVICE KeyMask(const AttentionArguments& args, const Head& head)
      : present_(args.mask != nullptr && args.mask_strides.row == 0),
        step_stride_(plan::kKeyStep * args.mask_strides.column),
        flag_(args.mask + head.offset(args.mask_strides, 0, lane_index())),
        keys_left_(args.keys - lane_index()) {}

  // The halves of reading the next tile's flags.
  VOLTUR_DEVICE void fetch() {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (present_ && keys_left_ > step * plan::kKeyStep) {
        held_[step] = global_load<uint8_t>(flag_ + step * step_stride_);
      }
    }
  }

  VOLTUR_DEVICE void land() {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      visible_[step] =
          ballot(keys_left_ > step * plan::kKeyStep && (!present_ || held_[step] != 0));
    }
    flag_ += kSteps * step_stride_;
    keys_left_ -= kSteps * plan::kKeyStep;
  }

  VOLTUR_DEVICE uint32_t visible(int step) const { return visible_[step]; }

 private:
  bool present_;
  uint32_t step_stride_;
  const uint8_t* flag_;
  int keys_left_;
  uint32_t held_[kSteps] = {}, visible_[kSteps];
};

// Overwrites hidden scores rather than adding to them, so that whatever they held is gone.
template <class Scores>
VOLTUR_DEVICE void hide_keys(Scores& scores, uint32_t visible) {
  if (visible == ~uint32_t{0}) return;
  visible >>= Scores::first_column();
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; ++j) {
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      if (!(visible >> Scores::column(j) & 1)) scores.at[i][j] = -kInfinity;
    }
  }
}

}  // namespace voltur
