// Which scores count, as words with a bit per column. A Mask is what one row sees by its position,
// a TileMask lets a kernel skip whole steps by that, and a ColumnMask hides keys from all rows.
#pragma once

#include "cuda/attention/head.cuh"

namespace voltur {

VOLTUR_DEVICE uint32_t bits_below(int end) {
  return end >= 32 ? ~0u : (1u << std::max(end, 0)) - 1;
}

// A row sees the columns from `first` to `last`. In a paged cache it also sees the first
// `sink_tokens`, and nothing before its chunk.
struct Mask {
  int first, last;
  bool is_paged = false;  // a constant at each use, so that dense attention pays nothing for it
  int chunk_start = 0, sink_tokens = 0;

  // The first column that it sees, sink tokens aside.
  VOLTUR_DEVICE int start() const { return is_paged ? std::max(chunk_start, first) : first; }

  // A bit for each column from `column` on that this row, or a later one, may see.
  VOLTUR_DEVICE uint32_t onward(int column) const {
    if (!is_paged) return ~bits_below(first - column);
    return ~bits_below(chunk_start - column) &
           (~bits_below(first - column) | bits_below(sink_tokens - column));
  }

  // Those that it sees.
  VOLTUR_DEVICE uint32_t bits(int column) const {
    return bits_below(last - column + 1) & onward(column);
  }
};

// Sets the hidden scores to -inf. visible(i) has a bit for each column from the lane's first on.
template <class Scores, class Visible>
VOLTUR_DEVICE void apply_mask(Scores& scores, Visible visible) {
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    const uint32_t bits = visible(i);
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) {
      if (!(bits >> Scores::column(j) & 1)) scores.at[i][j] = -kInfinity;
    }
  }
}

// The key mask's flags from a key on, or null.
VOLTUR_DEVICE const uint8_t* key_flags(const AttentionArguments& args, const Head& head, int key) {
  return args.key_mask.data == nullptr ? nullptr : head.at(args.key_mask, 0, key);
}

// Steps through `count` columns, kStep at a time. One is visible unless it has a flag that is
// false. It runs a step ahead, so that hidden keys are never read: they may hold NaN, which a
// weight of zero would not stop.
template <int kStep>
class ColumnMask {
 public:
  VOLTUR_DEVICE ColumnMask(const uint8_t* flags, int stride, int count)
      : stride_(kStep * stride),
        flag_(flags + lane_index() * stride),
        columns_(lane_index() < kStep ? count - lane_index() : 0),
        flags_(flags == nullptr ? 0 : columns_) {
    fetch();
    commit();
  }

  // The two phases of moving on a step.
  VOLTUR_DEVICE void fetch() {
    if (column_ < flags_) held_ = global_load<uint8_t>(flag_);
  }

  VOLTUR_DEVICE void commit() {
    visible_ = coming_;
    coming_ = ballot(column_ < columns_ && held_ != 0);
    flag_ += stride_;
    column_ += kStep;
  }

  VOLTUR_DEVICE uint32_t visible() const { return visible_; }
  VOLTUR_DEVICE uint32_t coming() const { return coming_; }

 private:
  uint32_t stride_;
  const uint8_t* flag_;
  int columns_, flags_;  // that exist from this lane's column on
  int column_ = 0;
  uint32_t held_ = 1, coming_ = 0, visible_;
};

// Sets the hidden columns to -inf.
template <class Scores>
VOLTUR_DEVICE void hide_columns(Scores& scores, uint32_t visible) {
  visible >>= Scores::first_column();
  apply_mask(scores, [&](int) { return visible; });
}

// The same on pairs, at half the cost.
template <class Scores, class T>
VOLTUR_DEVICE void hide_columns(Packed<Scores, T>& packed, uint32_t visible) {
  visible >>= Scores::first_column();
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; j += 2) {
    const int byte = Scores::column(j) / 8, bit = Scores::column(j) % 8;
    const uint32_t keep = spread_signs(visible << (7 - bit), visible << (6 - bit), byte);
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      uint32_t& pair = packed.pair[i][j / 2];
      pair = (pair & keep) | (Format<T>::kMinusInfinities & ~keep);
    }
  }
}

// The band of a causal mask or a window, as a tile of kRows rows sees it in steps of kStep.
template <int kRows, int kStep>
struct TileMask {
  int high, width;  // the first row sees the columns from low() to high

  // Its columns count from `column`.
  VOLTUR_DEVICE TileMask(const Band& band, int row, int column = 0)
      : high(band.high + row - column), width(band.width) {}

  VOLTUR_DEVICE int low() const { return high - width; }

  // The steps that some row sees, of `count` columns.
  VOLTUR_DEVICE int begin() const { return std::max(low(), 0) / kStep * kStep; }
  VOLTUR_DEVICE int end(int count) const { return std::min(high + kRows, count); }

  VOLTUR_DEVICE bool misses(int column) const {
    return column + kStep <= low() || column >= high + kRows;
  }
  VOLTUR_DEVICE bool covers(int column) const {
    return column >= low() + kRows - 1 && column + kStep - 1 <= high;
  }

  VOLTUR_DEVICE Mask row(int index) const { return {low() + index, high + index}; }

  template <class Scores>
  VOLTUR_DEVICE void apply(Scores& scores, int column) const {
    if (covers(column)) return;
    apply_mask(scores, [&](int i) {
      return row(Scores::first_row() + Scores::row(i)).bits(column + Scores::first_column());
    });
  }
};

}  // namespace voltur
