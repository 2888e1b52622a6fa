// Softmax over keys that arrive a tile at a time.
#pragma once

#include "tile.cuh"

namespace voltur {

// Each row's exponentials are taken relative to a reference that trails its maximum. Following the
// maximum would cost as much as the exponentials, so the reference moves only when a weight would
// leave the range of float16. It never lies above the maximum, so small weights keep the precision
// that they have in the plain algorithm.
template <int kLaneRows>
class OnlineSoftmax {
 public:
  // The weight of a score is 2^(score * gain), for a positive gain.
  VOLTUR_DEVICE explicit OnlineSoftmax(float gain) : gain_(gain) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      reference_[i] = kLowest;
      row_gain_[i] = exact_gain();
      sum_[i] = 0;
    }
  }

  // Turns scores into weights and counts them. If one is too large it counts none and gives false;
  // after follow() on the same scores it cannot.
  template <class Scores>
  VOLTUR_DEVICE bool weigh(Scores& scores) {
    float sums[kLaneRows], largest = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float shift = -reference_[i] * row_gain_[i];
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; ++j) {
        scores.at[i][j] = fast_exp2(fmaf(scores.at[i][j], row_gain_[i], shift));
        sums[i] = j == 0 ? scores.at[i][j] : sums[i] + scores.at[i][j];
      }
      largest = fmaxf(largest, sums[i]);  // which passes over NaN
    }
    if (any_lane(largest > limit_)) return false;
    limit_ = kLargestHalf;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) sum_[i] += sums[i];
    return true;
  }

  // Raises the references to these scores' maxima, and keeps the output on the same footing.
  template <class Scores, class Output>
  VOLTUR_DEVICE void follow(const Scores& scores, Output& output) {
    limit_ = kInfinity;  // so that no input can make a caller retry for ever
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      float top = reference_[i];
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; ++j) top = fmaxf(top, scores.at[i][j]);
      top = row_max(top);
      const float factor = fast_exp2((reference_[i] - top) * gain_);
      reference_[i] = top;
      // Past 2^22, as under a bias of -1e9, the rounding of reference * gain alone could overflow a
      // weight. Float32 resolves no fraction of a logit there, so an inexact gain loses nothing.
      row_gain_[i] = fabsf(top * gain_) < 0x1p22f ? gain_ : exact_gain();
      sum_[i] *= factor;
      scale_row(output, i, factor);
    }
  }

  // Divides by the sums. A row that saw no key stays zero.
  template <class Output>
  VOLTUR_DEVICE void finish(Output& output) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float sum = row_sum(sum_[i]);
      scale_row(output, i, sum == 0 ? 0 : fast_reciprocal(sum));
    }
  }

 private:
  static constexpr float kLargestHalf = 65504;

  template <class Output>
  static VOLTUR_DEVICE void scale_row(Output& output, int i, float factor) {
#pragma unroll
    for (int j = 0; j < Output::kLaneColumns; ++j) output.at[i][j] *= factor;
  }

  // A power of two, at most 1, whose product with any reference is exact.
  VOLTUR_DEVICE float exact_gain() const {
    return fminf(bit_cast<float>(bit_cast<uint32_t>(gain_) & 0x7f800000), 1);
  }

  float gain_, limit_ = kLargestHalf;
  float reference_[kLaneRows], row_gain_[kLaneRows];
  float sum_[kLaneRows];  // of this lane's columns only, until finish()
};

}  // namespace voltur
