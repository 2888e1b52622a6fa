// The gradients of attention's queries, or of its keys and values. Each has a block that owns its
// rows and computes their scores again, so nothing is summed across blocks and the bits never vary.
//
// The two passes mirror each other. One side is (queries, cotangents) and the other (keys, values);
// the rows' side stays while the columns' side passes. The first operands' product gives the
// logits, and the second ones' the gradients of the weights.
#pragma once

#include "cuda/attention/backward_piece.cuh"
#include "cuda/scaling/running_scales.cuh"

namespace voltur {

template <class Config>
class BackwardBlock {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr bool kBwdDkv = kTiles.pass == Pass::kBwdDkv;
  static constexpr BiasPath kBias = kTiles.bias;
  static constexpr bool kGeneral = kBias == BiasPath::kGeneral;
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
  static constexpr bool kRescaled = Config::kRescaled;
  static constexpr bool kSumsRows = plan::sums_rows(kTiles);

  using Stored = typename Config::Stored;
  using Element = typename Config::Element;
  // The logits' gradients have float32's range, whatever the arrays'.
  static constexpr bool kScalesGradients = Format<Element>::kFitsFp16;
  // Where registers allow, the values' matmul keeps the tensor cores busy while those are scaled.
  static constexpr bool kValuesLast = kScalesGradients && kWarpRows * kSlice <= 1024;
  // Weights are at most 1, so for float16 arrays one power of two keeps the small ones.
  static constexpr int kLift = kBwdDkv && Format<Stored>::kFitsFp16 ? 14 : 0;
  using BlockTile = OperandTile<Element, kRows, kHeadDim>;
  using StepTile = SwizzledTile<Element, kStep, kHeadDim>;
  using Copy = TileCopy<StepTile, kThreads, kPrefetch ? Edge::kStale : Edge::kZero>;
  using TileScores = Scores<kWarpRows, kPiece>;
  using Gradient = Accumulator<kWarpRows, kTiles.result_columns()>;
  using General = GeneralPath<Config>;
  using Scales = PerRow<TileScores>;
  using WeightOperand = Operand<kWarpRows, kPiece>;
  template <bool kMixed>
  using Piece = BackwardPiece<Config, kMixed>;
  static constexpr int kLaneRows = TileScores::kLaneRows;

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
      head = locate<kRows, 1, kBwdDkv>(args, unhoisted(block_index()), block_row);
      if (kGeneral) head = head.shifted(args);
      key_head = kBwdDkv ? head : head.key_head(args);
      first_row = block_row + warp_row;
      rows = kBwdDkv ? head.keys(args) : head.queries(args);
    }

    VOLTUR_DEVICE uint32_t first_column() const {
      return kSlice == kHeadDim ? 0 : warp / kRowWarps * kSlice;
    }

    // The warp's rows that count. A key counts if one of the heads that read it sees it.
    VOLTUR_DEVICE uint32_t alive(const BackwardArguments& args) const {
      const uint32_t within = bits_below(std::min(rows - first_row, int{kWarpRows}));
      if (!kBwdDkv || args.key_mask.data == nullptr) return within;
      uint32_t shown = 0;
      if (within >> lane_index() & 1) {
#pragma unroll 1
        for (int left = args.key_mask.head == 0 ? 1 : args.heads_per_key_head; left > 0; --left) {
          const Head member = head.member(args.heads_per_key_head, left - 1);
          shown |= global_load<uint8_t>(key_flags(args, member, first_row + lane_index()));
        }
      }
      return ballot(shown != 0);
    }
  };

 public:
  static VOLTUR_DEVICE void run(const BackwardArguments& args) {
    const Place place(args);
    const Side own = side(args, kBwdDkv, place.head, place.rows);
    copy_tile<kThreads>(own.first.from(place.block_row, 0), BlockTile{kRowOffset});
    copy_tile<kThreads>(own.second.from(place.block_row, 0),
                        BlockTile{kRowOffset + BlockTile::kBytes});
    sync_transfers();
    BackwardBlock block(args, place);
    if (kInRegisters > 0) sync_block();
    const int members = place.block_row >= place.rows ? 0 : kBwdDkv ? args.heads_per_key_head : 1;
#pragma unroll 1
    for (int left = members; left > 0; --left) block.mainloop(left - 1);
    block.store();
  }

 private:
  VOLTUR_DEVICE BackwardBlock(const BackwardArguments& args, const Place& place)
      : args_(args),
        scale_(place.head.scale(args)),
        first_column_(place.first_column()),
        first_({kRowOffset + place.warp_row * BlockTile::kPitch}),
        second_({kRowOffset + BlockTile::kBytes + place.warp_row * BlockTile::kPitch}) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = std::min<int>(place.first_row + TileScores::first_row() + TileScores::row(i),
                                    (kBwdDkv ? args.keys : args.queries) - 1);
      if constexpr (!kBwdDkv) {
        row_terms_[i] = global_load<QueryTerms>(place.head.at(args.terms, row));
      } else if constexpr (kRescaled) {
        row_amaxes_[i] = global_load<KeyAmaxes>(place.head.at(args.key_amaxes, 0, row));
      }
    }
    if constexpr (!kBwdDkv) rows_are_mixed_ = any_lane(row_terms_[0].amax < 0);
  }

  // Adds what one query head's scores give to these rows.
  VOLTUR_DEVICE void mainloop(int member) {
    const Place place(args_);
    const Head head = kBwdDkv ? place.head.member(args_.heads_per_key_head, member) : place.head;
    const Band band = head.band(args_);
    const Band whole = kBwdDkv ? Band{-band.high, -band.low, band.width} : band;
    const TileMask<kRows, kStep> block_mask(whole, place.block_row);
    const int section = head.section(args_);
    int begin = std::max(block_mask.begin(), section);
    int end = block_mask.end(std::min(kBwdDkv ? head.queries(args_) : head.keys(args_),
                                      section + args_.section_columns));
    if constexpr (kGeneral) {
      narrow_columns(args_, head, place.block_row, std::min(place.block_row + kRows, place.rows),
                     begin, end);
    }
    // From here on, columns count from the block's first.
    const int count = end - begin;
    const TileMask<kWarpRows, kPiece> mask(whole, place.first_row, begin);
    const int warp_count = place.alive(args_) == 0 ? 0 : mask.end(count);

    const Side far = side(args_, !kBwdDkv, kBwdDkv ? head : place.key_head, end);
    Copy first(far.first.from(begin, 0)), second(far.second.from(begin, 0));
    TermCopy<kStep, kThreads> terms(head.at(args_.terms, begin));
    const WarpOrigin origin{head, place.block_row, begin, place.warp, place.warp_row};
    if constexpr (kGeneral) General::start(args_, origin);
    Bias<Config> bias(args_, origin);
    ColumnMask<kStep> key_mask(kBwdDkv ? nullptr : key_flags(args_, head, begin),
                               args_.key_mask.column, count);
    KeyAmaxCopy<kStep, kRescaled && !kBwdDkv> key_amaxes(place.key_head.at(args_.key_amaxes) +
                                                         begin);
    const auto fetch = [&](uint32_t stage, int column) {
      kBwdDkv ? terms.fetch(count - column) : key_mask.fetch();
      key_amaxes.fetch(key_mask.coming());
      if constexpr (kBwdDkv) {
        first.fetch(step_tile(stage, 0));
        second.fetch(step_tile(stage, 1));
      } else {
        first.fetch_rows(step_tile(stage, 0), key_mask.coming());
        second.fetch_rows(step_tile(stage, 1), key_mask.coming());
      }
      bias.fetch(stage + kBiasOffset);
    };

    if (kPrefetch) fetch(0, 0);
#pragma unroll 1
    for (int column = 0; column < count; column += kStep) {
      const uint32_t stage = kPrefetch ? uint32_t(column) / kStep % 2 * kStageBytes : 0;
      if (!kPrefetch) fetch(stage, column);
      bias.commit(stage + kBiasOffset);
      kBwdDkv ? terms.template commit<kLift>(stage + kTermOffset) : key_mask.commit();
      key_amaxes.commit();
      first.commit(step_tile(stage, 0));
      second.commit(step_tile(stage, 1));
      terms.move(kStep * sizeof(QueryTerms) / sizeof(float));
      first.move(kStep, 0);
      second.move(kStep, 0);
      sync_transfers();
      if (kPrefetch) fetch(kStageBytes - stage, column + kStep);
#pragma unroll
      for (int piece = 0; piece < kStep; piece += kPiece) {
        const uint32_t all = bits_below(kPiece);
        const uint32_t visible =
            all & (kBwdDkv ? bits_below(warp_count - column - piece) : key_mask.visible() >> piece);
        if (visible == 0 || warp_count == 0 || mask.misses(column + piece)) continue;
        const auto hide = [&](auto& own) {
          if (visible != all) hide_columns(own, visible);
        };
        const auto added = [&] {
          TileScores terms = bias.template terms<kPiece>(stage + kBiasOffset, piece, hide);
          mask.apply(terms, column + piece);
          return terms;
        };
        const KeyAmaxes amaxes = key_amaxes.amaxes();
        const Piece<true> mixed{stage, piece, amaxes};
        if (!(kTiles.always_mixed || (kRescaled && !kBwdDkv && amaxes.mixed()) ||
              (kBwdDkv ? any_lane(mixed.signed_amax() < 0) : rows_are_mixed_) ||
              (kGeneral && !General::is_plain(args_, column + piece)))) {
          step(Piece<false>{stage, piece, amaxes}, added, [](TileScores&) {});
        } else if constexpr (kGeneral) {
          const typename General::Terms own(args_, column + piece);
          if (own.hides_all()) continue;
          const auto general = [&] {
            TileScores terms = own.bias();
            hide(terms);
            own.hide(terms);
            mask.apply(terms, column + piece);
            return terms;
          };
          step(mixed, general, [&](TileScores& tile) { own.drop(tile); });
        } else {
          step(mixed, added, [](TileScores&) {});
        }
      }
      if (!kPrefetch) sync_block();
    }
    if (kPrefetch || kGeneral) sync_transfers();
  }

  // A mixed step of the general path takes any tile, and may have a cap and dropout.
  static constexpr bool takes_any(bool mixed) { return kGeneral && mixed; }
  static constexpr bool has_bias(bool mixed) {
    return kBias == BiasPath::kAligned || takes_any(mixed);
  }
  // Where dP needs no scale, the tensor cores subtract delta too.
  static constexpr bool scales_dp(bool mixed) { return kRescaled || takes_any(mixed); }

  // One piece of a step. With S the logits, P the weights, and dS and dP their gradients:
  //   dV += drop(P)^T dO,  dP = drop(dO V^T),  dS = P (dP - delta),  dQ += dS K  or  dK += dS^T Q.
  // load_bias() gives the bias, with -inf for hidden scores.
  template <bool kMixed, class LoadBias, class Drop>
  VOLTUR_DEVICE void step(const Piece<kMixed>& piece, LoadBias load_bias, Drop drop) {
    const float shared_amax = kRescaled && !kMixed ? piece.amax(0) : 1;

    TileScores s = has_bias(kMixed) ? TileScores{} : load_bias();
    first_.mma_abt(s, piece.first());
    const Scales scales = logit_scales(s, piece, shared_amax);
    const TileScores bias = has_bias(kMixed) ? load_bias() : TileScores{};
    const TileScores weights =
        takes_any(kMixed) && args_.soft_cap != 0
            ? recompute_weights<true>(s, apply_cap(s, scales, cap()), bias, piece)
            : recompute_weights<false>(s, scales, bias, piece);
    const WeightOperand p = weight_operand(weights, drop);

    if (!kValuesLast) add_value_gradient(p, piece);
    TileScores dp = weight_gradients(piece);
    if (kValuesLast) add_value_gradient(p, piece);
    drop(dp);
    to_logit_gradients(s, dp, piece);
    add_gradient(s, piece, shared_amax);
  }

  // What follows from it would otherwise tie up registers in loops that have no cap.
  VOLTUR_DEVICE float cap() const {
    return bit_cast<float>(unhoisted(bit_cast<uint32_t>(args_.soft_cap)));
  }

  // Applies the scales that differ by column, and gives each row's factor from products to logits.
  template <bool kMixed>
  VOLTUR_DEVICE Scales logit_scales(TileScores& scores, const Piece<kMixed>& piece,
                                    float shared_amax) const {
    if constexpr (kRescaled && kMixed)
      scale_columns(scores, [&](int j) { return column_scale(piece.amax(j)); });
    return Scales::of([&](int i) {
      if constexpr (!kRescaled) return scale_;
      const float amax = kBwdDkv ? row_amaxes_[i].key() : fabsf(row_terms_[i].amax);
      return both_scales(scale_ * row_scale(amax), kMixed ? 1 : column_scale(shared_amax));
    });
  }

  // Gives P, which also stays in `scores`, times the soft cap's slope.
  template <bool kCapped, bool kMixed>
  VOLTUR_DEVICE TileScores recompute_weights(TileScores& scores, const Scales& factors,
                                             const TileScores& bias, const Piece<kMixed>& piece) {
    TileScores weights;
#pragma unroll
    for (int j = 0; j < TileScores::kLaneColumns; ++j) {
      const QueryTerms column = kBwdDkv ? piece.softmax_terms(j) : QueryTerms{};
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const QueryTerms terms = kBwdDkv ? column : row_terms_[i];
        float& score = scores.at[i][j];
        const float logit = fmaf(score, factors.at[i], bias.at[i][j]);
        weights.at[i][j] = kMixed ? weight_again(logit, terms)
                           : !has_bias(kMixed)
                               ? fast_exp2(fmaf(score, factors.at[i] * kLog2E, terms.shift))
                               : fast_exp2(fmaf(logit, kLog2E, terms.shift));
        score = weights.at[i][j] * (kCapped ? soft_cap_slope(score, args_.soft_cap) : 1);
      }
    }
    return weights;
  }

  // For dV.
  template <class Drop>
  VOLTUR_DEVICE WeightOperand weight_operand(TileScores weights, Drop drop) {
    if constexpr (!kBwdDkv) return {};
    drop(weights);
    if constexpr (kRescaled) return weight_scales_.operand(weights, 1, value_gradient_);
    return to_operand<Element>(weights);
  }

  template <bool kMixed>
  VOLTUR_DEVICE void add_value_gradient(const WeightOperand& weights, const Piece<kMixed>& piece) {
    if constexpr (kBwdDkv)
      mma_ab(value_gradient_, weights, piece.second().from_column(first_column_));
  }

  template <bool kMixed>
  VOLTUR_DEVICE float delta(int i, int j, const Piece<kMixed>& piece) const {
    return kBwdDkv ? piece.delta(j) : row_terms_[i].delta;
  }

  // dP
  template <bool kMixed>
  VOLTUR_DEVICE TileScores weight_gradients(const Piece<kMixed>& piece) const {
    TileScores dp;
    for_each_element<TileScores>(
        [&](int i, int j) { dp.at[i][j] = scales_dp(kMixed) ? 0 : -delta(i, j, piece); });
    second_.mma_abt(dp, piece.second());
    return dp;
  }

  // From P to dS.
  template <bool kMixed>
  VOLTUR_DEVICE void to_logit_gradients(TileScores& scores, const TileScores& dp,
                                        const Piece<kMixed>& piece) {
#pragma unroll
    for (int j = 0; j < TileScores::kLaneColumns; ++j) {
      const KeyAmaxes column = kRescaled && !kBwdDkv ? piece.key_amaxes(j) : KeyAmaxes{};
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const float scale = kRescaled ? dp_scale((kBwdDkv ? row_amaxes_[i] : column).value()) : 1;
        scores.at[i][j] *=
            scales_dp(kMixed) ? fmaf(dp.at[i][j], scale, -delta(i, j, piece)) : dp.at[i][j];
      }
    }
    if (kSumsRows && args_.row_sums.data != nullptr) {
      for_each_element<TileScores>([&](int i, int j) { row_sums_[i] += scores.at[i][j]; });
    }
  }

  // To dQ or dK.
  template <bool kMixed>
  VOLTUR_DEVICE void add_gradient(TileScores& ds, const Piece<kMixed>& piece, float shared_amax) {
    if constexpr (kRescaled && kMixed) scale_columns(ds, [&](int j) { return piece.amax(j); });
    if constexpr (kScalesGradients) {
      const auto operand = gradient_scales_.operand(ds, shared_amax, gradient_);
      mma_ab(gradient_, operand, piece.first().from_column(first_column_));
    } else {
      mma_ab(gradient_, to_operand<Element>(ds), piece.first().from_column(first_column_));
    }
  }

  VOLTUR_DEVICE void store() {
    const Place place(args_);
    const uint32_t alive = place.alive(args_);
    const auto is_alive = [&](int i) {
      return alive >> (Gradient::first_row() + Gradient::row(i)) & 1;
    };
    const auto write = [&](Gradient& acc, const Strided<Half>& target, int dim, auto factor) {
      if (target.data == nullptr) return;
      constexpr float kScale = kRescaled ? 1 / kFp16Amax : 1.0f / (1 << kLift);
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) scale_row(acc, i, factor(i) * kScale, is_alive(i));
      sync_warp();
      store_result<Config>(args_, acc, place.warp * kWarpRows * kSlice * 2,
                           {place.head, target, kBwdDkv ? args_.keys : args_.queries, dim,
                            place.first_row, int(place.first_column())});
    };
    write(gradient_, args_.gradient, args_.key_dim, [&](int i) {
      return scale_ * (kScalesGradients ? gradient_scales_.output_scale(i) : 1);
    });
    if constexpr (kBwdDkv) {
      write(value_gradient_, args_.value_gradient, args_.value_dim,
            [&](int i) { return kRescaled ? weight_scales_.output_scale(i) : 1; });
    }
    if (kSumsRows && args_.row_sums.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        const int query = place.first_row + Gradient::first_row() + Gradient::row(i);
        const float sum = reduce_row_sum(row_sums_[i]);
        if (query < args_.queries && place.first_column() + Gradient::first_column() == 0) {
          global_store(place.head.at(args_.row_sums, query), is_alive(i) ? sum : 0);
        }
      }
    }
  }

  const BackwardArguments& args_;
  float scale_;
  uint32_t first_column_;
  QueryTerms row_terms_[kLaneRows];
  KeyAmaxes row_amaxes_[kLaneRows] = {};
  bool rows_are_mixed_ = false;
  float row_sums_[kLaneRows] = {};
  RowOperand<Element, kWarpRows, kTiles.depth, (kInRegisters > 0)> first_;
  RowOperand<Element, kWarpRows, kTiles.depth, (kInRegisters > 1)> second_;
  RunningScales<kLaneRows> gradient_scales_, weight_scales_;
  Gradient gradient_{}, value_gradient_{};
};

}  // namespace voltur
