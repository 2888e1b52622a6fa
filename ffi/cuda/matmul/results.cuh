// From the sums of float16 rows to a matmul's results.
//
// What a lossy row has lost is at most 2^-25 in each term. That shows only in a sum that is tiny
// too, as when the row's large numbers meet zeros. Such an entry is computed again from the
// operands, in float32. docs/numerics.md has the bound.
#pragma once

#include "cuda/matmul/operand.cuh"
#include "tile.cuh"

namespace voltur {

// A lane's 8 consecutive entries of one row.
struct ResultRun {
  float at[kChunkElements];
};

// For float32 sums of this many terms: above this, the loss is below TF32's own rounding.
VOLTUR_DEVICE float trusted_sum(int depth) { return 4 * depth * fast_rsqrt(depth); }

// Those of a run.
class ColumnScales {
 public:
  // load(i) gives four from the i-th on.
  template <class Load>
  VOLTUR_DEVICE explicit ColumnScales(Load load) {
#pragma unroll
    for (int first = 0; first < kChunkElements; first += 4) {
      const Chunk chunk = load(first);
#pragma unroll
      for (int i = 0; i < 4; ++i) at[first + i] = {chunk.word[i]};
    }
#pragma unroll
    for (RowScale column : at) any_lossy |= is_lossy(column);
  }

  // Whether a loss may show in one of these sums. An inf or a NaN may have met a lost number.
  VOLTUR_DEVICE bool doubts(const ResultRun& sums, RowScale row, float trusted) const {
    bool doubtful = false;
    if ((any_lossy || is_lossy(row)) && scale_of(row) != 0) {
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) {
        const float size = fabsf(sums.at[i]);
        doubtful |= !(size >= trusted && size < kInfinity) & (scale_of(at[i]) != 0) &
                    (is_lossy(row) | is_lossy(at[i]));
      }
    }
    return doubtful;
  }

  VOLTUR_DEVICE ResultRun restore(ResultRun sums, RowScale row) const {
#pragma unroll
    for (int i = 0; i < kChunkElements; ++i) {
      sums.at[i] = restored(sums.at[i], scale_of(row), scale_of(at[i]));
    }
    return sums;
  }

  RowScale at[kChunkElements];
  bool any_lossy = false;
};

VOLTUR_DEVICE const RowScale* scales_of(const RowScales& scales, uint32_t group, uint32_t batch) {
  return scales.table.data + group * scales.table.group_stride + int64_t{batch} * scales.rows;
}

// One matrix of the results.
class ResultMatrix {
 public:
  VOLTUR_DEVICE ResultMatrix(const Matmul& args, int64_t index, int stored_rows)
      : args_(args), first_(index * stored_rows * pitch()) {}

  VOLTUR_DEVICE bool holds(int row, int column) const {
    return row < args_.left.rows && column < args_.right.rows;
  }

  VOLTUR_DEVICE void store(int row, int column, const ResultRun& run) const {
    if (args_.dtype == Dtype::kBFloat16) {
      global_store_if(holds(row, column), at<BFloat>(row, column),
                      bit_cast<Chunk>(round_to<BFloat>(ties_to_even(run).at)));
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      global_store_if(holds(row, column), at<float>(row, column + 4 * half), half_of(run, half));
    }
  }

  // The same for a whole warp, in which lane ^ 1 has the run beside this one. The two swap halves
  // of float32 runs, so that each store fills its 32-byte sectors.
  VOLTUR_DEVICE void store_in_pairs(int row, int column, const ResultRun& run) const {
    if (args_.dtype == Dtype::kBFloat16) return store(row, column, run);
    const bool odd = lane_index() % 2;
    Chunk halves[] = {half_of(run, 0), half_of(run, 1)};
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const uint32_t received = shuffle_xor(odd ? halves[0].word[w] : halves[1].word[w], 1);
      halves[0].word[w] = odd ? received : halves[0].word[w];
      halves[1].word[w] = odd ? halves[1].word[w] : received;
    }
#pragma unroll
    for (int lane = 0; lane < 2; ++lane) {
      const int first = column + (lane - odd) * kChunkElements;
      global_store_if(holds(row, first), at<float>(row, first + 4 * odd), halves[lane]);
    }
  }

 private:
  static VOLTUR_DEVICE ResultRun ties_to_even(ResultRun run) {
#pragma unroll
    for (float& x : run.at) x = Format<BFloat>::tie_to_even(x);
    return run;
  }

  VOLTUR_DEVICE int pitch() const { return plan::stored_channels(args_.right.rows); }

  template <class T>
  VOLTUR_DEVICE T* at(int row, int column) const {
    return static_cast<T*>(args_.result) + first_ + int64_t{row} * pitch() + column;
  }

  static VOLTUR_DEVICE Chunk half_of(const ResultRun& run, int half) {
    Chunk chunk;
#pragma unroll
    for (int w = 0; w < 4; ++w) chunk.word[w] = bit_cast<uint32_t>(run.at[4 * half + w]);
    return chunk;
  }

  const Matmul& args_;
  int64_t first_;
};

// The terms that a result sums.
struct Terms {
  uint32_t instance;
  int begin, end;
};

// A warp computes some runs again in float32, and writes them over what it has stored. Bit p of
// `doubts` asks for a lane's run in the row row_of(p). The whole grid may be waiting for it, so
// each lane reads kAhead depths at a time.
template <int kAhead, class RowOf>
VOLTUR_DEVICE void recompute(const Matmul& args, const Terms& terms, const ResultMatrix& result,
                             uint32_t doubts, RowOf row_of, int column) {
  constexpr float kFewRuns = 8;
  if (!any_lane(doubts != 0)) return;
  sync_warp();
  const OperandMatrix left(args.left, terms.instance), right(args.right, terms.instance);
#pragma unroll 1
  for (int pass = 0; any_lane(doubts != 0); ++pass, doubts /= 2) {
    const bool wanted = doubts % 2 && result.holds(row_of(pass), column);
    const uint32_t lanes = ballot(wanted);
    // A few runs are chance, and the lanes share the depth of each. Otherwise each takes its own.
    const bool together = sum_over_lanes(float(wanted), kWarpSize) <= kFewRuns;
#pragma unroll 1
    for (uint32_t turn = 0; turn < (together ? kWarpSize : 1); ++turn) {
      if (together && !(lanes >> turn & 1)) continue;
      const uint32_t owner = together ? turn : lane_index();
      const int row = shuffle(row_of(pass), owner), first = shuffle(column, owner);
      const int end = together || wanted ? terms.end : 0, step = together ? kWarpSize : 1;
      ResultRun run{};
#pragma unroll 1
      for (int k = terms.begin + lane_index() % step; k < end; k += kAhead * step) {
        Words<kAhead> factors = left.fetch<kAhead>(row, k, step, end), others[kChunkElements];
#pragma unroll
        for (int i = 0; i < kChunkElements; ++i) {
          others[i] = right.fetch<kAhead>(std::min(first + i, right.rows - 1), k, step, end);
        }
#pragma unroll
        for (int n = 0; n < kAhead * kChunkElements; ++n) {
          const int u = n / kChunkElements, i = n % kChunkElements;
          run.at[i] = fmaf(left.widen(factors.word[u]), right.widen(others[i].word[u]), run.at[i]);
        }
      }
      sum_over_lanes(run.at, step);
      if (wanted && owner == lane_index()) result.store(row, first, run);
    }
  }
}

// A warp's accumulator for whole slabs of the left operand, and one of the right.
template <int kFragments>
struct SlabAccumulator {
  static constexpr int kPasses = 2 * kFragments;

  // Where a lane's runs lie within the warp's part of the result.
  static VOLTUR_DEVICE int row(int pass) {
    return slab_row(lane_index() / 4) + slab_row(pass % 4 * 8) + pass / 4 * kSlabRows;
  }
  static VOLTUR_DEVICE int column() { return lane_index() % 4 * kChunkElements; }

  // The rows' scales lie in shared memory from `scales` on. Gives the bits for recompute().
  static VOLTUR_DEVICE uint32_t store(const Fragment (&acc)[kFragments][2],
                                      const FragmentLayout& layout, uint32_t scratch,
                                      uint32_t scales, const ColumnScales& columns, float trusted,
                                      const ResultMatrix& result, int first_row, int first_column) {
    uint32_t doubts = 0;
#pragma unroll
    for (int r = 0; r < kFragments; ++r) {
      const Fragment fragments[] = {layout.in_mma_order(acc[r][0], scratch),
                                    layout.in_mma_order(acc[r][1], scratch)};
#pragma unroll
      for (int pass = 2 * r; pass < 2 * r + 2; ++pass) {
        ResultRun sums;
#pragma unroll
        for (int i = 0; i < kChunkElements; ++i) {
          sums.at[i] = fragments[i / 4].slot[i / 2 % 2 * 4 + pass % 2 * 2 + i % 2];
        }
        const RowScale scale = shared_load<RowScale>(scales + 4 * row(pass));
        doubts |= columns.doubts(sums, scale, trusted) << pass;
        result.store_in_pairs(first_row + row(pass), first_column + column(),
                              columns.restore(sums, scale));
      }
    }
    return doubts;
  }
};

}  // namespace voltur
