// The arithmetic of attention's softmax, forward and backward.
#pragma once

#include "cuda/attention/amax.cuh"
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

// tanh(x) = 1 - 2 / (1 + exp(2 x)), in a third of the instructions.
template <class Scores>
VOLTUR_DEVICE PerRow<Scores> apply_usual_cap(Scores& products, const PerRow<Scores>& scales,
                                             float cap) {
  const float gain = 2 * kLog2E * fast_reciprocal(cap);
  for_each_element<Scores>([&](int i, int j) {
    const float power = fast_exp2(products.at[i][j] * (scales.at[i] * gain));
    products.at[i][j] = fmaf(-2 * cap, fast_reciprocal(1 + power), cap);
  });
  return PerRow<Scores>::all(1);
}

// Caps the scaled products in place, if there is a cap. Gives the scales that are still to apply.
template <class Scores>
VOLTUR_DEVICE PerRow<Scores> apply_cap(Scores& products, const PerRow<Scores>& scales, float cap) {
  if (cap == 0) return scales;
  if (is_usual_cap(cap)) return apply_usual_cap(products, scales, cap);
  for_each_element<Scores>(
      [&](int i, int j) { products.at[i][j] = soft_cap(products.at[i][j] * scales.at[i], cap); });
  return PerRow<Scores>::all(1);
}

// Adds a sink, -inf for none, to a row's statistics. Gives the factor that normalises its output.
VOLTUR_DEVICE float close_row(RowStatistics& row, float sink) {
  const float row_max = fmaxf(row.row_max, sink);
  const float factor = fast_exp2((row.row_max - row_max) * kLog2E);
  row = {row_max, fmaf(row.row_sum, factor, fast_exp2((sink - row_max) * kLog2E))};
  return row.row_sum == 0 ? 0 : factor * fast_reciprocal(row.row_sum);
}

// The row_max comes off first and exactly, because a bias can make both far larger than their gap.
VOLTUR_DEVICE float weight_again(float logit, const QueryTerms& terms) {
  return fast_exp2(fmaf(logit - terms.row_max, kLog2E, terms.shift));
}

template <class Scores>
VOLTUR_DEVICE float largest_in_row(const Scores& scores, int i, float least) {
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; ++j) least = fmaxf(least, scores.at[i][j]);
  return least;
}

// Turns each x of a lane's row into 2^(x gain + shift), and gives their sum.
template <class Scores>
VOLTUR_DEVICE float exponentiate_row(Scores& scores, int i, float gain, float shift) {
  float sum = 0;
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; ++j) {
    scores.at[i][j] = fast_exp2(fmaf(scores.at[i][j], gain, shift));
    sum = j == 0 ? scores.at[i][j] : sum + scores.at[i][j];
  }
  return sum;
}

// try_lazy_update() rounds the reference's exponent, which must not show in a weight.
VOLTUR_DEVICE bool is_steady(float largest_exponent) { return !any_lane(largest_exponent > 1024); }

// Weights go to float16 times 2 to this power. That trades room above the largest for range below.
constexpr float kWeightLift = 6;

// Softmax over keys that arrive a tile at a time.
//
// Each row's exponentials are taken relative to a reference that trails its maximum. Following the
// maximum would cost as much as the exponentials, so the reference moves only when a weight would
// leave the range of float16. It never lies above the maximum, so small weights keep the precision
// that they have in the plain algorithm.
template <int kLaneRows>
class OnlineSoftmax {
 public:
  // A score's logit is the score times `score_scale`, which is positive.
  VOLTUR_DEVICE explicit OnlineSoftmax(float score_scale, float lift)
      : score_scale_(score_scale), gain_(score_scale * kLog2E), lift_(lift) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      reference_[i] = kLowest;
      sum_[i] = 0;
    }
  }

  // Raises the references to these scores' maxima, keeping the output on the same footing, then
  // turns the scores into weights and counts them. Tells whether try_lazy_update() may take the
  // next ones.
  template <class Scores, class Output>
  VOLTUR_DEVICE bool update(Scores& scores, KeyAmaxes, Output& output) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float row_max = reduce_row_max(largest_in_row(scores, i, reference_[i]));
      const float factor = fast_exp2((reference_[i] - row_max) * gain_);
      reference_[i] = row_max;
      largest = fmaxf(largest, fabsf(row_max));
      sum_[i] *= factor;
#pragma unroll
      for (int j = 0; j < Output::kLaneColumns; ++j) output.at[i][j] *= factor;
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; ++j) {
        scores.at[i][j] = fast_exp2(fmaf(scores.at[i][j] - row_max, gain_, lift_));
        sum_[i] += scores.at[i][j];
      }
    }
    return is_steady(largest * gain_);
  }

  // Turns scores times `factor` into weights and counts them. If one is too large it counts none
  // and gives false.
  template <class Scores>
  VOLTUR_DEVICE bool try_lazy_update(Scores& scores, float factor = 1) {
    float sums[kLaneRows], largest = 0;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      sums[i] = exponentiate_row(scores, i, gain_ * factor, fmaf(-reference_[i], gain_, lift_));
      largest = fmaxf(largest, sums[i]);  // which passes over NaN
    }
    if (any_lane(largest > kLargestHalf)) return false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) sum_[i] += sums[i];
    return true;
  }

  VOLTUR_DEVICE RowStatistics statistics(int i) const {
    return {fmaxf(reference_[i] * score_scale_, kLowest),
            reduce_row_sum(sum_[i]) * output_scale(i)};
  }

  // From a row's output to its sum of weights times values.
  VOLTUR_DEVICE float output_scale(int) const { return fast_exp2(-lift_); }

 private:
  float score_scale_, gain_, lift_;
  float reference_[kLaneRows];
  float sum_[kLaneRows];  // of this lane's columns only
};

}  // namespace voltur
