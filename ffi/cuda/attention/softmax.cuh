// The arithmetic of attention's softmax, forward and backward.
#pragma once

#include "cuda/attention/attention.h"
#include "tile.cuh"

namespace voltur {

VOLTUR_DEVICE float soft_cap(float logit, float cap) {
  return cap * tanhf(logit * fast_reciprocal(cap));
}

// Its derivative, from its value.
VOLTUR_DEVICE float soft_cap_slope(float capped, float cap) {
  const float share = capped * fast_reciprocal(cap);
  return fmaf(-share, share, 1);
}

// Caps the scaled products in place, if there is a cap. Gives the scale that is still to apply.
template <class Scores>
VOLTUR_DEVICE float apply_cap(Scores& products, float scale, float cap) {
  if (cap == 0) return scale;
  for_each_element<Scores>(
      [&](int i, int j) { products.at[i][j] = soft_cap(products.at[i][j] * scale, cap); });
  return 1;
}

// Adds a sink, -inf for none, to a row's statistics. Gives the factor that normalises its output.
VOLTUR_DEVICE float close_row(RowStatistics& row, float sink) {
  const float top = fmaxf(row.top, sink);
  const float factor = fast_exp2((row.top - top) * kLog2E);
  row = {top, fmaf(row.total, factor, fast_exp2((sink - top) * kLog2E))};
  return row.total == 0 ? 0 : factor * fast_reciprocal(row.total);
}

// The top comes off first and exactly, because a bias can make both far larger than their gap.
VOLTUR_DEVICE float weight_again(float logit, const QueryTerms& terms) {
  return fast_exp2(fmaf(logit - terms.top, kLog2E, terms.shift));
}

// Softmax over keys that arrive a tile at a time.
//
// Each row's exponentials are taken relative to a reference that trails its maximum. Following the
// maximum would cost as much as the exponentials, so the reference moves only when a weight would
// leave the range of float16. It never lies above the maximum, so small weights keep the precision
// that they have in the plain algorithm.
template <int kLaneRows>
class OnlineSoftmax {
 public:
  // A score's logit is the score times `unit`, which is positive.
  VOLTUR_DEVICE explicit OnlineSoftmax(float unit) : unit_(unit), gain_(unit * kLog2E) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      reference_[i] = kLowest;
      sum_[i] = 0;
    }
  }

  // Raises the references to these scores' maxima, keeping the output on the same footing, then
  // turns the scores into weights and counts them. Tells whether weigh() may take the next ones.
  template <class Scores, class Output>
  VOLTUR_DEVICE bool follow(Scores& scores, Output& output) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      float top = reference_[i];
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; ++j) top = fmaxf(top, scores.at[i][j]);
      top = row_max(top);
      const float factor = fast_exp2((reference_[i] - top) * gain_);
      reference_[i] = top;
      largest = fmaxf(largest, fabsf(top));
      sum_[i] *= factor;
#pragma unroll
      for (int j = 0; j < Output::kLaneColumns; ++j) output.at[i][j] *= factor;
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; ++j) {
        scores.at[i][j] = fast_exp2((scores.at[i][j] - top) * gain_);
        sum_[i] += scores.at[i][j];
      }
    }
    // weigh() rounds reference * gain, which must not show in a weight.
    return !any_lane(largest * gain_ > 1024);
  }

  // Turns scores into weights and counts them. If one is too large it counts none and gives false.
  template <class Scores>
  VOLTUR_DEVICE bool weigh(Scores& scores) {
    float sums[kLaneRows], largest = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float shift = -reference_[i] * gain_;
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; ++j) {
        scores.at[i][j] = fast_exp2(fmaf(scores.at[i][j], gain_, shift));
        sums[i] = j == 0 ? scores.at[i][j] : sums[i] + scores.at[i][j];
      }
      largest = fmaxf(largest, sums[i]);  // which passes over NaN
    }
    if (any_lane(largest > kLargestHalf)) return false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) sum_[i] += sums[i];
    return true;
  }

  VOLTUR_DEVICE RowStatistics statistics(int i) const {
    return {fmaxf(reference_[i] * unit_, kLowest), row_sum(sum_[i])};
  }

 private:
  static constexpr float kLargestHalf = 65504;

  float unit_, gain_;
  float reference_[kLaneRows];
  float sum_[kLaneRows];  // of this lane's columns only
};

}  // namespace voltur
