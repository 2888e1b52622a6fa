// The general path. Its mainloops are those without a bias, for the run of plain tiles that
// _ops/attention/ranges.py has found, and take any other tile in a slower step.
//
// A warp keeps what that step needs in shared memory, so that the fast one has all the registers.
#pragma once

#include "cuda/attention/score_terms.cuh"

namespace voltur {

// Where a warp's mainloop starts.
struct WarpOrigin {
  Head head;
  int row, column;  // of the block
  uint32_t warp, warp_row;
};

// Of the 32 rows that hold this one, which must exist.
VOLTUR_DEVICE ColumnRange column_range(const AttentionArguments& args, const Head& head, int row) {
  if (args.ranges.data == nullptr) {
    const bool has_terms = args.bias.data != nullptr || args.mask.data != nullptr ||
                           args.query_segments.data != nullptr;
    return {0, plan::kMaxAxis, 0, has_terms ? 0 : int{plan::kMaxAxis}};
  }
  const auto range = global_load<ColumnRange>(head.at(args.ranges, row / kWarpSize));
  const auto whole = [](uint32_t column) -> int {
    return std::min<uint32_t>(column, plan::kMaxAxis + 1) / kWarpSize * kWarpSize;
  };
  return {whole(range.begin), whole(range.end), whole(range.plain_begin), whole(range.plain_end)};
}

// Narrows the columns to those that a block's rows reach.
VOLTUR_DEVICE void narrow_columns(const AttentionArguments& args, const Head& head, int first_row,
                                  int end_row, int& begin, int& end) {
  if (args.ranges.data == nullptr) return;
  int first = plan::kMaxAxis + 1, last = 0;
#pragma unroll 1
  for (int row = first_row / kWarpSize * kWarpSize; row < end_row; row += kWarpSize) {
    const ColumnRange range = column_range(args, head, row);
    first = std::min(first, range.begin);
    last = std::max(last, range.end);
  }
  begin = std::max(begin, first);
  end = std::min(end, last);
}

// Columns count from the origin's.
template <class Config>
class GeneralPath {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr bool kBwdDkv = kTiles.pass == plan::Pass::kBwdDkv;
  static constexpr int kRows = kTiles.warp_rows, kColumns = kTiles.step / kTiles.pieces;
  using Tile = Scores<kRows, kColumns>;

  struct alignas(16) State {
    ColumnRange range;
    HeadTerms terms;
    alignas(16) Words<2> origin;  // the warp's row, and the block's column
  };
  static_assert(sizeof(State) == plan::kWarpStateBytes);

  template <class T>
  static VOLTUR_DEVICE T kept(size_t offset) {
    return shared_load<T>(state() + offset);
  }
  static VOLTUR_DEVICE uint32_t state() {
    return kTiles.bias_offset() + unhoisted(thread_index()) / kWarpSize * uint32_t{sizeof(State)};
  }
  static constexpr size_t kDense = offsetof(State, terms), kSegments = kDense + 16,
                          kDropout = kDense + 32;

  // It is found again when needed, to save registers.
  static VOLTUR_DEVICE ScorePlace place_of(int offset) {
    const auto origin = kept<Words<2>>(offsetof(State, origin));
    const int row = origin.word[0], column = origin.word[1] + offset;
    return {kBwdDkv ? column : row, kBwdDkv ? row : column};
  }

 public:
  static VOLTUR_DEVICE void start(const AttentionArguments& args, const WarpOrigin& origin) {
    const int row = origin.row + origin.warp_row, column = origin.column;
    const ColumnRange range =
        column_range(args, origin.head, std::min(row, (kBwdDkv ? args.keys : args.queries) - 1));
    const HeadTerms terms = HeadTerms::of(args, origin.head);
    sync_warp();
    if (lane_index() == 0) {
      shared_store(state(), ColumnRange{range.begin - column, range.end - column,
                                        range.plain_begin - column, range.plain_end - column});
      shared_store(state() + kDense, terms.dense);
      shared_store(state() + kSegments, terms.segments);
      shared_store(state() + kDropout, terms.dropout);
      shared_store(state() + offsetof(State, origin), Words<2>{uint32_t(row), uint32_t(column)});
    }
    sync_warp();
  }

  static VOLTUR_DEVICE ColumnRange range() { return kept<ColumnRange>(0); }

  // Whether the fast step can take the tile at this column.
  static VOLTUR_DEVICE bool is_plain(const AttentionArguments& args, int column) {
    return args.has_plain_tiles && range().is_plain(column);
  }

  // For Regular::kBiased.
  static VOLTUR_DEVICE Tile float32_bias(const AttentionArguments& args, int column) {
    ScoreBias<kRows, kColumns, kBwdDkv> bias;
    const auto* first = static_cast<const uint32_t*>(kept<HeadTerms::Dense>(kDense).bias);
    bias.fetch_pairs(args, first, place_of(column));
    return bias.widen(Dtype::kFloat32);
  }

  static VOLTUR_DEVICE void drop(const AttentionArguments& args, int column, Tile& tile) {
    if (!args.drops) return;
    ScoreMasks<kRows, kColumns, kBwdDkv>::drop(args, place_of(column), tile,
                                               kept<HeadTerms::Dropout>(kDropout));
  }

  // The terms of one tile. This starts their reads.
  class Terms {
   public:
    VOLTUR_DEVICE Terms(const AttentionArguments& args, int column) : args_(args), column_(column) {
      const ColumnRange own = range();
      hides_all_ = column < own.begin || column >= own.end;
      if (hides_all_ || own.is_plain(column)) return;
      masks_.fetch_mask(args, place(), kept<HeadTerms::Dense>(kDense).mask);
      has_bias_ = args.bias.data != nullptr;
      if (has_bias_ && !kTiles.fetches_late) fetch(bias_);
      if (args.query_segments.data != nullptr) {
        masks_.compare_segments(args, place(), kept<HeadTerms::Segments>(kSegments));
      }
      hides_all_ = masks_.hides_all();
    }

    VOLTUR_DEVICE bool hides_all() const { return hides_all_; }
    VOLTUR_DEVICE Tile bias() const {
      auto held = bias_;
      if (has_bias_ && kTiles.fetches_late) fetch(held);
      return held.widen(args_.bias_dtype);
    }
    VOLTUR_DEVICE void hide(Tile& logits) const { masks_.hide(logits); }
    VOLTUR_DEVICE void drop(Tile& tile) const { GeneralPath::drop(args_, column_, tile); }

   private:
    VOLTUR_DEVICE ScorePlace place() const { return place_of(column_); }

    VOLTUR_DEVICE void fetch(ScoreBias<kRows, kColumns, kBwdDkv>& bias) const {
      bias.fetch(args_, kept<HeadTerms::Dense>(kDense).bias, place());
    }

    const AttentionArguments& args_;
    int column_;
    ScoreMasks<kRows, kColumns, kBwdDkv> masks_;
    ScoreBias<kRows, kColumns, kBwdDkv> bias_;
    bool hides_all_, has_bias_ = false;
  };
};

}  // namespace voltur
