// The amaxes of rescaled rows, as the attention kernels use them.
//
// The 32 rows of a tile take one amax if their own are close, which lets the kernels fold it into
// factors that they apply anyway. Any other tile is mixed, and costs a multiplication per score.
#pragma once

#include "cuda/scaling/amax.cuh"
#include "plan/attention.h"

namespace voltur {

// A tile of values whose amax is further than this from 1 counts as mixed too.
constexpr float kPlainAmax = 0x1p40f;

// A score is the product of the float16 rows, times row_scale() of one amax and column_scale() of
// the other. They are split so that the product times the column's scale cannot overflow.
VOLTUR_DEVICE float row_scale(float amax) { return amax * plan::kMaxHeadDim; }
VOLTUR_DEVICE float column_scale(float amax) {
  return amax * (1 / (kFp16Amax * kFp16Amax * plan::kMaxHeadDim));
}

// From the product of a float16 cotangent and value to that of the true value and the cotangent
// over its amax.
VOLTUR_DEVICE float dp_scale(float value_amax) { return value_amax / (kFp16Amax * kFp16Amax); }

// The product of a row's and a column's scale, which stays above zero so that a hidden score stays
// -inf.
VOLTUR_DEVICE float both_scales(float row, float column) { return fmaf(row, column, 1e-37f); }

// Those of a key and its value, as two bfloat16 numbers. The sign marks a mixed tile.
struct KeyAmaxes {
  uint32_t word;

  static VOLTUR_DEVICE KeyAmaxes of(float key, float value, bool mixed) {
    return {high_halves(bit_cast<uint32_t>(key), bit_cast<uint32_t>(mixed ? -value : value))};
  }

  VOLTUR_DEVICE float key() const { return bit_cast<float>(word << 16); }
  VOLTUR_DEVICE float value() const { return bit_cast<float>(word & kExponentBits); }

  // For a warp in which lane n holds the amaxes of a step's key n.
  VOLTUR_DEVICE bool mixed() const { return any_lane(word >> 31); }
  template <class Scores>
  VOLTUR_DEVICE KeyAmaxes of_column(int j, int first = 0) const {
    return {shuffle(word, first + Scores::first_column() + Scores::column(j))};
  }
};

// Reads them a step ahead, in two phases as a TileCopy does. Without kWanted it does nothing.
template <int kStep, bool kWanted>
class KeyAmaxCopy {
 public:
  VOLTUR_DEVICE explicit KeyAmaxCopy(const uint32_t* first)
      : source_(first + lane_index() % kStep) {}

  // `visible` has a bit for each key of the step, which may lie past the end if none is set.
  VOLTUR_DEVICE void fetch(uint32_t visible) {
    if (kWanted && visible != 0) held_ = global_load<uint32_t>(source_);
  }
  VOLTUR_DEVICE void commit() {
    landed_ = held_;
    source_ += kStep;
  }
  VOLTUR_DEVICE KeyAmaxes amaxes() const { return {landed_}; }

 private:
  const uint32_t* source_;
  uint32_t held_ = 0, landed_;
};

// Multiplies column j by factor(j).
template <class Scores, class Factor>
VOLTUR_DEVICE void scale_columns(Scores& scores, Factor factor) {
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; ++j) {
    const float own = factor(j);
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) scores.at[i][j] *= own;
  }
}

// A number for each of a lane's rows.
template <class Scores>
struct PerRow {
  float at[Scores::kLaneRows];

  template <class Make>
  static VOLTUR_DEVICE PerRow of(Make make) {
    PerRow result;
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) result.at[i] = make(i);
    return result;
  }
  static VOLTUR_DEVICE PerRow all(float value) {
    return of([&](int) { return value; });
  }
  // From a warp whose lanes are dealt to its kRows rows in order.
  template <int kRows>
  static VOLTUR_DEVICE PerRow gathered(float value) {
    return of([&](int i) {
      const uint32_t lane = (Scores::first_row() + Scores::row(i)) * (kWarpSize / kRows);
      return bit_cast<float>(shuffle(bit_cast<uint32_t>(value), lane));
    });
  }
};

}  // namespace voltur
