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
  static constexpr int kPiece = kStep / kTiles.pieces;
  static constexpr int kWarpRows = kTiles.warp_rows;
  static constexpr int kRowWarps = kTiles.row_warps;
  static constexpr int kRows = kTiles.rows();
  static constexpr int kThreads = kTiles.threads();
  static constexpr int kInRegisters = kTiles.in_registers;
  static constexpr bool kPrefetch = kTiles.stages == 2;
  static constexpr uint32_t kStageBytes = kTiles.stage_bytes();
  static constexpr uint32_t kTermOffset = kTiles.pair_bytes();
  static constexpr uint32_t kBiasOffset = kTiles.bias_offset();
  static constexpr uint32_t kRowOffset = kTiles.row_offset();

  using Element = typename Config::Element;
  using BlockTile = OperandTile<Element, kRows, kHeadDim>;
  using StepTile = SwizzledTile<Element, kStep, kHeadDim>;
  using Copy = TileCopy<StepTile, kThreads, kPrefetch ? Edge::kStale : Edge::kZero>;
  using TileScores = Scores<kWarpRows, kPiece>;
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

  // A warp's work. It is found again when needed, which costs less than the registers to keep it.
  struct Place {
    uint32_t warp, warp_row;
    Head head, key_head;  // the same if the rows are keys
    int block_row, first_row, rows;

    VOLTUR_DEVICE explicit Place(const BackwardArguments& args) {
      warp = warp_index();
      warp_row = warp % kRowWarps * kWarpRows;
      head = locate<kRows, 1, kByKeys>(args, unhoisted(block_index()), block_row);
      key_head = kByKeys ? head : head.key_head(args);
      first_row = block_row + warp_row;
      rows = kByKeys ? head.keys(args) : head.queries(args);
    }

    VOLTUR_DEVICE uint32_t first_column() const {
      return kSlice == kHeadDim ? 0 : warp / kRowWarps * kSlice;
    }

    // The warp's rows that count.
    VOLTUR_DEVICE uint32_t alive(const BackwardArguments& args) const {
      const Head member = head.member(args.heads_per_key_head, 0);
      ColumnMask<kWarpRows> mask(kByKeys ? key_flags(args, member, first_row) : nullptr,
                                 args.mask.column, rows - first_row);
      mask.fetch();
      mask.land();
      return mask.visible();
    }
  };

 public:
  static VOLTUR_DEVICE void run(const BackwardArguments& args) {
    const Place place(args);
    const Side own = side(args, kByKeys, place.head, place.rows);
    copy_tile<kThreads>(own.first.from(place.block_row, 0), BlockTile{kRowOffset});
    copy_tile<kThreads>(own.second.from(place.block_row, 0),
                        BlockTile{kRowOffset + BlockTile::kBytes});
    sync_transfers();
    BackwardBlock block(args, place);
    if (kInRegisters > 0) sync_block();
    const int members = place.block_row >= place.rows ? 0 : kByKeys ? args.heads_per_key_head : 1;
#pragma unroll 1
    for (int left = members; left > 0; --left) block.walk(left - 1);
    block.store();
  }

 private:
  VOLTUR_DEVICE BackwardBlock(const BackwardArguments& args, const Place& place)
      : args_(args),
        scale_(place.key_head.factor(args, offsetof(HeadFactors, logit))),
        slope_(place.key_head.factor(args, offsetof(HeadFactors, slope))),
        first_column_(place.first_column()),
        first_({kRowOffset + place.warp_row * BlockTile::kPitch}),
        second_({kRowOffset + BlockTile::kBytes + place.warp_row * BlockTile::kPitch}) {
#pragma unroll
    for (int i = 0; i < (kByKeys ? 0 : TileScores::kLaneRows); ++i) {
      const int query = place.first_row + TileScores::first_row() + TileScores::row(i);
      row_terms_[i] =
          global_load<QueryTerms>(place.head.at(args.terms, std::min(query, args.queries - 1)));
    }
  }

  // Adds what one query head's scores give to these rows.
  VOLTUR_DEVICE void walk(int member) {
    const Place place(args_);
    const Head head = kByKeys ? place.head.member(args_.heads_per_key_head, member) : place.head;
    const Band whole =
        kByKeys ? Band{-args_.band.high, -args_.band.low, args_.band.width} : args_.band;
    const StripBand<kRows, kStep> block_band(whole, place.block_row);
    const int begin = block_band.begin();
    const int end = block_band.end(kByKeys ? head.queries(args_) : head.keys(args_));
    // From here on, columns count from the block's first.
    const int count = end - begin;
    const StripBand<kWarpRows, kPiece> band(whole, place.first_row, begin);
    const int warp_count = place.alive(args_) == 0 ? 0 : band.end(count);

    const Side far = side(args_, !kByKeys, kByKeys ? head : place.key_head, end);
    Copy first(far.first.from(begin, 0)), second(far.second.from(begin, 0));
    TermCopy<kStep, kThreads> terms(head.at(args_.terms, begin));
    Bias<Config> bias(args_,
                      {head, place.block_row, begin, place.warp, place.warp_row, warp_count});
    ColumnMask<kStep> mask(key_flags(args_, head, begin), args_.mask.column, warp_count);
    const auto fetch = [&](uint32_t stage, int column) {
      kByKeys ? terms.fetch(count - column) : mask.fetch();
      first.fetch(step_tile(stage, 0));
      second.fetch(step_tile(stage, 1));
      bias.fetch(stage + kBiasOffset);
    };

    uint32_t stage = 0;
    if (kPrefetch) fetch(stage, 0);
#pragma unroll 1
    for (int column = 0; column < count; column += kStep) {
      if (!kPrefetch) fetch(stage, column);
      bias.land(stage + kBiasOffset);
      kByKeys ? terms.land(stage + kTermOffset) : mask.land();
      first.land(step_tile(stage, 0));
      second.land(step_tile(stage, 1));
      terms.move(kStep * sizeof(QueryTerms) / sizeof(float));
      first.move(kStep, 0);
      second.move(kStep, 0);
      sync_transfers();
      if (kPrefetch) fetch(kStageBytes - stage, column + kStep);
#pragma unroll
      for (int piece = 0; piece < kStep; piece += kPiece) {
        const uint32_t all = bits_below(kPiece);
        const uint32_t visible =
            all & (kByKeys ? bits_below(warp_count - column - piece) : mask.visible() >> piece);
        if (visible == 0 || bias.hides_all() || band.misses(column + piece)) continue;
        TileScores added =
            bias.template terms<kPiece>(stage + kBiasOffset, piece, [&](auto& terms) {
              if (visible != all) hide_columns(terms, visible);
            });
        band.hide(added, column + piece);
        step(stage, piece, added);
      }
      if (kPrefetch) stage = kStageBytes - stage;
      if (!kPrefetch) sync_block();
    }
    if (kPrefetch) sync_transfers();
  }

  VOLTUR_DEVICE void step(uint32_t stage, int piece, const TileScores& added) {
    const StepTile first = step_tile(stage, 0).from_row(piece),
                   second = step_tile(stage, 1).from_row(piece);
    const auto terms_at = [&](int j) -> uint32_t {
      return stage + kTermOffset +
             (piece + TileScores::first_column() + TileScores::column(j)) * sizeof(QueryTerms);
    };
    TileScores scores = kBias == BiasPath::kNone ? added : TileScores{};
    first_.multiply(scores, first);

    // The weights go to the values' gradient, and stay in `scores` times the cap's slope.
    Operand<kWarpRows, kPiece> weight_operand;
    const auto weigh = [&](float scale, bool capped) {
      TileScores weights;
#pragma unroll
      for (int j = 0; j < TileScores::kLaneColumns; ++j) {
        Vector<float, 2> column{};
        if constexpr (kByKeys) column = shared_load<Vector<float, 2>>(terms_at(j));
#pragma unroll
        for (int i = 0; i < TileScores::kLaneRows; ++i) {
          const QueryTerms terms =
              kByKeys ? QueryTerms{column.element[0], column.element[1], 0} : row_terms_[i];
          float& score = scores.at[i][j];
          const float logit = fmaf(score, scale, kBias == BiasPath::kNone ? 0 : added.at[i][j]);
          weights.at[i][j] = weight_again(logit, terms);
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
    if constexpr (kByKeys)
      multiply(value_gradient_, weight_operand, second.from_column(first_column_));

    TileScores slopes{};
    second_.multiply(slopes, second);
#pragma unroll
    for (int j = 0; j < TileScores::kLaneColumns; ++j) {
      const float column =
          kByKeys ? shared_load<float>(terms_at(j) + offsetof(QueryTerms, delta)) : 0;
#pragma unroll
      for (int i = 0; i < TileScores::kLaneRows; ++i) {
        scores.at[i][j] *= fmaf(slopes.at[i][j], slope_, -(kByKeys ? column : row_terms_[i].delta));
      }
    }
    multiply(gradient_, to_operand<Element>(scores), first.from_column(first_column_));
  }

  VOLTUR_DEVICE void store() {
    const Place place(args_);
    const uint32_t alive = place.alive(args_);
    const auto write = [&](Gradient& sums, const Strided<Half>& target, int dim,
                           size_t factor_index) {
      if (target.data == nullptr) return;
      const float factor = place.key_head.factor(args_, factor_index);
#pragma unroll
      for (int i = 0; i < Gradient::kLaneRows; ++i) {
        scale_row(sums, i, factor, alive >> (Gradient::first_row() + Gradient::row(i)) & 1);
      }
      sync_warp();
      store_sums<Element>(sums, is_rescaled<Config>(args_), place.warp * kWarpRows * kSlice * 2,
                          place.head.matrix(target, kByKeys ? args_.keys : args_.queries, dim)
                              .from(place.first_row, place.first_column()));
    };
    write(gradient_, args_.gradient, args_.key_dim,
          kByKeys ? offsetof(HeadFactors, key) : offsetof(HeadFactors, query));
    if constexpr (kByKeys) {
      write(value_gradient_, args_.value_gradient, args_.value_dim, offsetof(HeadFactors, value));
    }
  }

  const BackwardArguments& args_;
  float scale_, slope_;
  uint32_t first_column_;
  QueryTerms row_terms_[TileScores::kLaneRows];
  RowOperand<Element, kWarpRows, kHeadDim, (kInRegisters > 0)> first_;
  RowOperand<Element, kWarpRows, kHeadDim, (kInRegisters > 1)> second_;
  Gradient gradient_{}, value_gradient_{};
};

}  // namespace voltur
