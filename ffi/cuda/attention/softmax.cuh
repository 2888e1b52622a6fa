// Softmax over keys that arrive a step at a time.
#pragma once

#include "tile.cuh"

namespace voltur {

// Each row's exponentials are taken relative to a reference that trails its maximum. Moving the
// reference costs shuffles and a rescaling of the output, so it moves only when a weight would
// pass 2^kSlack, far below the top of float16. It never lies above the maximum, so small weights
// keep the precision that they have in the plain algorithm.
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

  // Turns scores into weights, and keeps the output so far on the same footing.
  template <class Scores, class Output>
  VOLTUR_DEVICE void step(Scores& scores, Output& output) {
    float top[kLaneRows];
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      top[i] = scores.at[i][0];
#pragma unroll
      for (int j = 1; j < Scores::kLaneColumns; ++j) top[i] = fmaxf(top[i], scores.at[i][j]);
      outgrown |= top[i] - reference_[i] > kSlack * fast_reciprocal(gain_);
    }
    if (any_lane(outgrown)) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) move_reference(i, row_max(top[i]), output);
    }
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float shift = -reference_[i] * row_gain_[i];
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; ++j) {
        scores.at[i][j] = fast_exp2(fmaf(scores.at[i][j], row_gain_[i], shift));
        sum_[i] += scores.at[i][j];
      }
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
  static constexpr float kSlack = 8;

  template <class Output>
  static VOLTUR_DEVICE void scale_row(Output& output, int i, float factor) {
#pragma unroll
    for (int j = 0; j < Output::kLaneColumns; ++j) output.at[i][j] *= factor;
  }

  // A power of two, at most 1, whose product with any reference is exact.
  VOLTUR_DEVICE float exact_gain() const {
    return fminf(bit_cast<float>(bit_cast<uint32_t>(gain_) & 0x7f800000), 1);
  }

  template <class Output>
  VOLTUR_DEVICE void move_reference(int i, float top, Output& output) {
    const float reference = fmaxf(top, reference_[i]);
    const float factor = fast_exp2((reference_[i] - reference) * gain_);
    reference_[i] = reference;
    // Past 2^22, as under a bias of -1e9, the rounding of reference * gain alone could overflow a
    // weight. Float32 resolves no fraction of a logit there, so an inexact gain loses nothing.
    row_gain_[i] = fabsf(reference) < 0x1p22f * fast_reciprocal(gain_) ? gain_ : exact_gain();
    sum_[i] *= factor;
    scale_row(output, i, factor);
  }

  float gain_;
  float reference_[kLaneRows], row_gain_[kLaneRows];
  float sum_[kLaneRows];  // of this lane's columns only, until finish()
};

}  // namespace voltur
