// How rows of x become the resident A operand. Eight lanes share a few consecutive rows. A
// normalised row is at most sqrt(depth), which float16 holds whatever it was.
#pragma once

#include "cuda/gemm/resident_a/mainloop.cuh"
#include "cuda/scaling/amax.cuh"
#include "cuda/scaling/squares.cuh"

namespace voltur {

template <class T, int kKTiles>
class ResidentARows {
  static constexpr int kRows = 8 / kKTiles;
  static constexpr int kLanes = kBlockK / kChunkElements;
  using Run = std::conditional_t<sizeof(T) == 2, Chunk, Vector<T, kChunkElements>>;

 public:
  static constexpr int kWarpRows = kWarpSize / kLanes * kRows;

  // For a block that takes the rows from `row` on.
  VOLTUR_DEVICE explicit ResidentARows(int row = 0)
      : first_row_(row + thread_index() / kLanes * kRows) {}

  VOLTUR_DEVICE bool starts_below(int row) const { return first_row_ < uint32_t(row); }

  // The matrix's rows are whole, aligned chunks.
  VOLTUR_DEVICE void fetch(const Matrix<const T>& matrix) {
    const Matrix<const T> share = matrix.from(first_row_, column(0));
    depth_ = matrix.columns;
#pragma unroll
    for (int n = 0; n < kRows * kKTiles; ++n) {
      const int row = n / kKTiles, k_tile = n % kKTiles;
      if (share.holds(row, k_tile * kBlockK)) {
        runs_[row][k_tile] = global_load<Run>(share.at(row, k_tile * kBlockK));
      }
    }
  }

  // Into float32, from a matrix whose columns are the rows. It has a multiple of 8 rows.
  template <class Source>
  VOLTUR_DEVICE void fetch_transposed(const Matrix<const Source>& matrix) {
    const Matrix<const Source> share = matrix.from(column(0), first_row_);
    depth_ = matrix.rows;
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
      if (!share.holds(k_tile * kBlockK, 0)) continue;
      if (matrix.pitch % kRows == 0) {
#pragma unroll
        for (int i = 0; i < kChunkElements; ++i) {
          const auto values = global_load<Vector<Source, kRows>>(share.at(k_tile * kBlockK + i, 0));
#pragma unroll
          for (int row = 0; row < kRows; ++row)
            runs_[row][k_tile].element[i] = to_float(values.element[row]);
        }
      } else {
#pragma unroll
        for (int n = 0; n < kChunkElements * kRows; ++n) {
          const int i = n / kRows, row = std::min(n % kRows, share.columns - 1);
          runs_[n % kRows][k_tile].element[i] =
              to_float(global_load<Source>(share.at(k_tile * kBlockK + i, row)));
        }
      }
    }
  }

  // For float32.
  VOLTUR_DEVICE void scale_columns(const float* scales) {
#pragma unroll
    for (int n = 0; n < 2 * kKTiles; ++n) {
      const int k_tile = n / 2, first = n % 2 * 4;
      if (column(k_tile) >= depth_) continue;
      const auto factors = global_load<Vector<float, 4>>(scales + column(k_tile) + first);
#pragma unroll
      for (int i = 0; i < kRows * 4; ++i) {
        runs_[i / 4][k_tile].element[first + i % 4] *= factors.element[i % 4];
      }
    }
  }

  template <class Element, class Resident>
  VOLTUR_DEVICE void commit_normalised(const Resident& resident_a, float eps) const {
    bool in_range = true;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      in_range &= commit_normalised_row<Element, false>(resident_a, row, runs_[row], eps);
    }
    if constexpr (kNeedsScale<T>) {
      // After a bare vote, ptxas takes the code that follows for divergent, and spills there.
      if (warp_uniform(ballot(!in_range)) == 0) return;
      // This is rare, so it is a loop, to keep the code short. Registers have no index: they move.
      ResidentARows rest = *this;
      // Python passes 1e-37 for an eps of zero, which would outweigh a tiny row.
      if (eps <= 1e-37f) eps = 0;
#pragma unroll 1
      for (int row = 0; row < kRows; ++row) {
        commit_normalised_row<Element, true>(resident_a, row, rest.runs_[0], eps);
#pragma unroll
        for (int n = 0; n < (kRows - 1) * kKTiles; ++n) {
          rest.runs_[n / kKTiles][n % kKTiles] = rest.runs_[n / kKTiles + 1][n % kKTiles];
        }
      }
    }
  }

  // As they are.
  template <class Resident>
  VOLTUR_DEVICE void commit(const Resident& resident_a) const {
#pragma unroll
    for (int n = 0; n < kRows * kKTiles; ++n) {
      put(resident_a, n / kKTiles, n % kKTiles, runs_[n / kKTiles][n % kKTiles]);
    }
  }

  // bfloat16 as float16. Calls note(row, its scale).
  template <class Resident, class Note>
  VOLTUR_DEVICE void commit_rescaled(const Resident& resident_a, Note note) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      AmaxFinder finder;
#pragma unroll
      for (const Run& run : runs_[row]) finder.add(run);
      const float amax = finder.amax(kLanes);
      if (column(0) == 0) note(first_row_ + row, amax / kFp16Amax);
#pragma unroll
      for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
        put(resident_a, row, k_tile, rescaled(runs_[row][k_tile], amax));
      }
    }
  }

 private:
  static VOLTUR_DEVICE int column(int k_tile) {
    return k_tile * kBlockK + thread_index() % kLanes * kChunkElements;
  }

  static VOLTUR_DEVICE void widen(const Run& run, float (&values)[kChunkElements]) {
    if constexpr (sizeof(T) == 2) {
      unpack<T>(run, values);
    } else {
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) values[i] = run.element[i];
    }
  }

  // Gives whether the row's sums were in range, which matters only without kScaled.
  template <class Element, bool kScaled, class Resident>
  VOLTUR_DEVICE bool commit_normalised_row(const Resident& resident_a, int row,
                                           const Run (&runs)[kKTiles], float eps) const {
    float values[kKTiles][kChunkElements], largest = 0, sum = 0, squares = 0;
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
      widen(runs[k_tile], values[k_tile]);
#pragma unroll
      for (float value : values[k_tile]) largest = fmaxf(largest, fabsf(value));
    }
    const float inverse =
        kScaled ? inverse_of_power(scale_near(max_over_lanes<kLanes>(largest), eps)) : 1;
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
#pragma unroll
      for (float& value : values[k_tile]) {
        value *= inverse;
        sum += value;
      }
    }
    const float share = 1.0f / depth_, mean = sum_over_lanes(sum, kLanes) * share;
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
      const float shift = column(k_tile) < depth_ ? mean : 0;
#pragma unroll
      for (float& value : values[k_tile]) {
        value -= shift;
        squares = fmaf(value, value, squares);
      }
    }
    squares = sum_over_lanes(squares, kLanes);
    const float total = fmaf(squares, share, eps);
    // Finite, so that a row of zeros, which may be masked, stays zero.
    const float factor =
        kScaled ? fminf(InverseDeviation(squares * share, eps, inverse).factor, 0x1p100f)
                : fast_rsqrt(total);
#pragma unroll
    for (int k_tile = 0; k_tile < kKTiles; ++k_tile) {
#pragma unroll
      for (float& value : values[k_tile]) value *= factor;
      put(resident_a, row, k_tile, round_to<Element>(values[k_tile]));
    }
    return is_in_range(total);
  }

  template <int kTileRows, class Value>
  VOLTUR_DEVICE void put(const ResidentA<kTileRows>& resident_a, int row, int k_tile,
                         const Value& value) const {
    const auto tile = resident_a.k_tile(first_row_ / kTileRows, k_tile);
    if (k_tile < resident_a.k_tiles)
      shared_store(tile.at(first_row_ % kTileRows, column(0), row, 0), value);
  }

  Run runs_[kRows][kKTiles] = {};
  uint32_t first_row_;
  int depth_;
};

// Calls commit(ResidentARows) for all the rows of a block.
template <int kRows, class T, class Land>
VOLTUR_DEVICE void with_rows(const Matrix<const T>& x, int warps, Land commit) {
  const auto fill = [&](auto k_tiles) {
    using Rows = ResidentARows<T, k_tiles>;
#pragma unroll 1
    for (int row = 0; Rows(row).starts_below(kRows); row += warps * Rows::kWarpRows) {
      Rows rows(row);
      rows.fetch(x);
      commit(rows);
    }
  };
  if constexpr (kRows == plan::kWideM) {
    fill(std::integral_constant<int, plan::kMaxWideK / kBlockK>{});
  } else {
    x.columns <= 2 * kBlockK ? fill(std::integral_constant<int, 2>{})
                             : fill(std::integral_constant<int, plan::kMaxResidentK / kBlockK>{});
  }
}

}  // namespace voltur
