// The gradients of attention's queries, or of its keys and values. Each has a block that owns its
// rows and computes their scores again, so nothing is summed across blocks and the bits never vary.
//
// The two passes mirror each other. One side is (queries, cotangents) and the other (keys, values);
// the rows' side stays while the columns' side passes. The first operands' product gives the
// logits, and the second ones' the slopes of the loss along the weights.
#pragma once

#include <cstddef>

#include "cuda/attention/walk.cuh"

namespace voltur {

template <class Config>
class BackwardBlock {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr bool kByKeys = kTiles.pass == Pass::kByKeys;
  static constexpr BiasPath kBias = kTiles.bias;
  static constexpr int kHeadDim = kTiles.head_dim;
  static constexpr int kSlice = kTiles.slice();
  static constexpr int kStep = kTiles.step;
  static constexpr int kWarpRows = kTiles.warp_rows;
  static constexpr int kRowWarps = kTiles.row_warps;
  static constexpr int kRows = kTiles.rows();
  static constexpr int kThreads = kTiles.threads();
  static constexpr bool kInRegisters = kTiles.in_registers;
  static constexpr bool kPrefetch = kTiles.stages == 2;
  static constexpr uint32_t kStageBytes = kTiles.stage_bytes();
  static constexpr uint32_t kTermOffset = kTiles.pair_bytes();
  static constexpr uint32_t kBiasOffset = kTiles.bias_offset();
  static constexpr uint32_t kRowOffset = kTiles.row_offset();

  using Element = typename Config::Element;
  using Rows = RowOperand<Element, kWarpRows, kHeadDim, kInRegisters>;
  using BlockTile = SwizzledTile<Element, kRows, kHeadDim>;
  using StepTile = SwizzledTile<Element, kStep, kHeadDim>;
  using TermTile = SwizzledTile<Half, kStep, kChunkHalves>;
  template <class Tile>
  using Copy = TileCopy<Tile, kThreads, kPrefetch ? Edge::kStale : Edge::kZero>;
  using TileScores = Scores<kWarpRows, kStep>;
  using Gradient = Sums<kWarpRows, kSlice>;

  struct Side {
    Matrix<const Half> first, second;
  };

  // The first `count` rows of the keys' side or of the queries'.
  static VOLTUR_DEVICE Side side(const BackwardArguments& args, bool keys, const Head& head,
                                 int count) {
    return {head.matrix(keys ? args.key : args.query, count, args.key_dim),
            head.matrix(keys ? args.value : args.cotangent, count, args.value_dim)};
  }

  static VOLTUR_DEVICE StepTile step_tile(uint32_t stage, int which) {
    return {stage + which * StepTile::kBytes};
  }

 public:
  static VOLTUR_DEVICE void run(const BackwardArguments& args) {
    int block_row;
    const Head head = locate<kRows, 1, kByKeys>(args, block_index(), block_row);
    const int rows = kByKeys ? head.keys(args) : head.queries(args);
    const Side own = side(args, kByKeys, head, rows);
    copy_tile<kThreads>(own.first.from(block_row, 0), BlockTile{kRowOffset});
    copy_tile<kThreads>(own.second.from(block_row, 0), BlockTile{kRowOffset + BlockTile::kBytes});
    BackwardBlock block(args, head, block_row, rows);
    if (kInRegisters) sync_block();

    if (block_row < rows) {
      if constexpr (kByKeys) {
#pragma unroll 1
        for (int member = 0; member < args.heads_per_key_head; ++member) {
          block.walk(head.member(args.heads_per_key_head, member));
        }
      } else {
        block.walk(head);
      }
    }
    block.store(block.gradient_, args.gradient, args.key_dim,
                kByKeys ? offsetof(HeadFactors, key) : offsetof(HeadFactors, query));
    if constexpr (kByKeys) {
      block.store(block.value_gradient_, args.value_gradient, args.value_dim,
                  offsetof(HeadFactors, value));
    }
  }

 private:
  VOLTUR_DEVICE BackwardBlock(const BackwardArguments& args, const Head& head, int block_row,
                              int rows)
      : args_(args),
        head_(head),
        warp_(warp_index()),
        block_row_(block_row),
        scale_(key_head().factor(args, offsetof(HeadFactors, logit))),
        slope_(key_head().factor(args, offsetof(HeadFactors, slope))),
        alive_(arrive(rows)),
        first_({kRowOffset + warp_row() * BlockTile::kPitch}),
        second_({kRowOffset + BlockTile::kBytes + warp_row() * BlockTile::kPitch}) {}

  VOLTUR_DEVICE Head key_head() const { return kByKeys ? head_ : head_.key_head(args_); }
  VOLTUR_DEVICE uint32_t warp_row() const { return warp_ % kRowWarps * kWarpRows; }
  VOLTUR_DEVICE int first_row() const { return block_row_ + warp_row(); }
  VOLTUR_DEVICE uint32_t first_column() const {
    return kSlice == kHeadDim ? 0 : warp_ / kRowWarps * kSlice;
  }

  // Waits for the rows' operands, and gives the warp's rows that count.
  VOLTUR_DEVICE uint32_t arrive(int rows) {
    const Head first_member = head_.member(args_.heads_per_key_head, 0);
    ColumnMask<kWarpRows> mask(kByKeys ? key_flags(args_, first_member, first_row()) : nullptr,
                               args_.mask.column, rows - first_row());
    mask.fetch();
    if constexpr (!kByKeys) {
#pragma unroll
      for (int i = 0; i < TileScores::kLaneRows; ++i) {
        const int query = first_row() + TileScores::first_row() + TileScores::row(i);
        row_terms_[i] =
            global_load<QueryTerms>(head_.at(args_.terms, std::min(query, args_.queries - 1)));
      }
    }
    mask.land();
    sync_transfers();
    return mask.visible();
  }

  // Adds what a query head's scores give to these rows.
  VOLTUR_DEVICE void walk(const Head& head) {
    const Band whole = kByKeys ? Band{-args_.band.high, -args_.band.low} : args_.band;
    const StripBand<kRows, kStep> block_band(whole, block_row_);
    const int begin = block_band.begin();
    const int end = block_band.end(kByKeys ? head.queries(args_) : head.keys(args_));
    const StripBand<kWarpRows, kStep> band(whole, first_row(), begin);
    const int columns = alive_ == 0 ? 0 : band.end(end - begin);

    const Side far = side(args_, !kByKeys, kByKeys ? head : key_head(), end);
    Copy<StepTile> first(far.first.from(begin, 0)), second(far.second.from(begin, 0));
    Copy<TermTile> terms(head.terms(args_, end).from(begin, 0));
    Bias<Config> bias(args_, {head, block_row_, begin, warp_, warp_row(), columns});
    ColumnMask<kStep> mask(kByKeys ? nullptr : key_flags(args_, head, begin), args_.mask.column,
                           columns);
    const auto fetch = [&](uint32_t stage) {
      mask.fetch();
      first.fetch(step_tile(stage, 0));
      second.fetch(step_tile(stage, 1));
      if (kByKeys) terms.fetch({stage + kTermOffset});
      bias.fetch(stage + kBiasOffset);
    };
    const auto land = [&](uint32_t stage) {
      first.land(step_tile(stage, 0));
      second.land(step_tile(stage, 1));
      if (kByKeys) terms.land({stage + kTermOffset});
      bias.land(stage + kBiasOffset);
      mask.land();
      first.move(kStep, 0);
      second.move(kStep, 0);
      terms.move(kStep, 0);
      sync_transfers();
    };

    uint32_t stage = 0;
    if (kPrefetch) fetch(stage);
#pragma unroll 1
    for (int column = 0; column < end - begin; column += kStep) {
      if (!kPrefetch) fetch(stage);
      land(stage);
      if (kPrefetch) fetch(kStageBytes - stage);
      if (mask.visible() != 0 && !bias.hides_all() && !band.misses(column)) {
        TileScores added = bias.terms(stage + kBiasOffset, mask.visible());
        band.hide(added, column);
        step(stage, added);
      }
      if (kPrefetch) stage = kStageBytes - stage;
      if (!kPrefetch) sync_block();
    }
    if (kPrefetch) sync_transfers();
  }

  VOLTUR_DEVICE QueryTerms terms_of(uint32_t stage, int i, int j) const {
    if constexpr (kByKeys) {
      const uint32_t query = TileScores::first_column() + TileScores::column(j);
      return shared_load<QueryTerms>(stage + kTermOffset + query * sizeof(QueryTerms));
    } else {
      return row_terms_[i];
    }
  }

  VOLTUR_DEVICE void step(uint32_t stage, const TileScores& added) {
    const StepTile first = step_tile(stage, 0), second = step_tile(stage, 1);
    TileScores scores = kBias == BiasPath::kNone ? added : TileScores{};
    first_.multiply(scores, first);

    // The weights go to the values' gradient, and stay in `scores` times the cap's slope.
    Operand<kWarpRows, kStep> weight_operand;
    float deltas[kByKeys ? TileScores::kLaneColumns : TileScores::kLaneRows];
    const auto weigh = [&](float scale, bool capped) {
      TileScores weights;
#pragma unroll
      for (int j = 0; j < TileScores::kLaneColumns; ++j) {
#pragma unroll
        for (int i = 0; i < TileScores::kLaneRows; ++i) {
          const QueryTerms terms = terms_of(stage, kByKeys ? 0 : i, j);
          float& score = scores.at[i][j];
          deltas[kByKeys ? j : i] = terms.delta;
          weights.at[i][j] =
              weight_again(fmaf(score, scale, kBias == BiasPath::kNone ? 0 : added.at[i][j]), terms);
          score = weights.at[i][j] * (capped ? soft_cap_slope(score, args_.soft_cap) : 1);
        }
      }
      if constexpr (kByKeys) weight_operand = to_operand<Element>(weights);
    };
    if (kBias == BiasPath::kGeneral && args_.soft_cap != 0) {
      weigh(apply_cap(scores, scale_, args_.soft_cap), true);
    } else {
      weigh(scale_, false);
    }
    if constexpr (kByKeys) multiply(value_gradient_, weight_operand, second.from_column(first_column()));

    TileScores slopes{};
    second_.multiply(slopes, second);
    for_each_element<TileScores>([&](int i, int j) {
      scores.at[i][j] *= fmaf(slopes.at[i][j], slope_, -deltas[kByKeys ? j : i]);
    });
    multiply(gradient_, to_operand<Element>(scores), first.from_column(first_column()));
  }

  VOLTUR_DEVICE void store(Gradient& sums, const Strided<Half>& target, int dim,
                           size_t factor_index) const {
    if (target.data == nullptr) return;
    const float factor = key_head().factor(args_, factor_index);
#pragma unroll
    for (int i = 0; i < Gradient::kLaneRows; ++i) {
      scale_row(sums, i, factor, alive_ >> (Gradient::first_row() + Gradient::row(i)) & 1);
    }
    sync_warp();
    store_sums<Element>(sums, args_.dtype, warp_ * kWarpRows * kSlice * 2,
                        head_.matrix(target, kByKeys ? args_.keys : args_.queries, dim)
                            .from(first_row(), first_column()));
  }

  const BackwardArguments& args_;
  Head head_;  // a key head if the rows are keys
  uint32_t warp_;
  int block_row_;
  float scale_, slope_;
  QueryTerms row_terms_[TileScores::kLaneRows];
  uint32_t alive_;
  Rows first_, second_;
  Gradient gradient_{}, value_gradient_{};
};

}  // namespace voltur
