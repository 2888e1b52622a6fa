// The gradient of attention's bias. A block owns a tile of it, and loops over what the bias is
// broadcast over: batch rows, heads and tiles of queries. So the bias and its sums stay in
// registers.
#include "cuda/attention/mainloop.cuh"

namespace voltur {

template <class Config>
class BiasGradientBlock {
  static constexpr plan::BiasGradientTiles kTiles = Config::kTiles;
  static constexpr int kSide = kTiles.kSide, kQueries = kTiles.queries(), kKeys = kTiles.keys();
  static constexpr int kWarpQueries = kTiles.warp_queries, kThreads = kTiles.threads();
  static constexpr uint32_t kStageBytes = kTiles.stage_bytes();
  static constexpr bool kRescaled = kIsRescaled<typename Config::Stored>;
  static constexpr bool kGeneral = Config::kGeneral;
  using Element = TensorElement<typename Config::Stored>;
  using WarpMask = TileMask<kWarpQueries, kSide>;
  using QueryTile = OperandTile<Element, kQueries, kSide>;
  using KeyTile = SwizzledTile<Element, kKeys, kSide>;
  using SumTile = SwizzledTile<float, kQueries, kKeys>;
  using TileScores = Scores<kWarpQueries, kSide>;
  template <class Tile>
  using Copy = TileCopy<Tile, kThreads, Edge::kZero>;
  static constexpr uint32_t kKeyOffset = 2 * QueryTile::kBytes;
  static constexpr uint32_t kTermOffset = kKeyOffset + 2 * KeyTile::kBytes;
  static_assert(kTermOffset + kQueries * sizeof(QueryTerms) == kStageBytes);
  static_assert(SumTile::kBytes <= 2 * kStageBytes);

  // The block's part of the gradient. It is found again when needed, to save registers.
  struct Place {
    int first_key, first_query, split;
    uint32_t matrix;
    Head head;  // zero on the axes that are summed over

    VOLTUR_DEVICE explicit Place(const plan::BiasGradientPlan& plan) {
      uint32_t index = unhoisted(block_index());
      first_key = divmod(index, plan.key_tiles) * kKeys;
      first_query = divmod(index, plan.kept_query_tiles) * kQueries;
      matrix = index;
      head.head = divmod(index, plan.kept_heads);
      head.batch = divmod(index, plan.kept_batch);
      split = divmod(index, plan.splits);
      head.group = index;
    }
  };

 public:
  VOLTUR_DEVICE explicit BiasGradientBlock(const BiasGradientArguments& args) : args_(args) {
    const uint32_t warp = warp_index();
    warp_query_ = warp / (kKeys / kSide) * kWarpQueries;
    warp_key_ = warp % (kKeys / kSide) * kSide;
    const Place place(args.plan);
    first_key_ = place.first_key;
    with_dtype<float, Half, BFloat>(args.bias_dtype, [&](auto type) {
      using T = decltype(type);
      const T* bias = static_cast<const T*>(args.bias.data) + place.head.offset(args.bias);
      for_each_element<TileScores>([&](int i, int j) {
        const T* row = bias + int64_t{clamped_query(place.first_query, i)} * args.bias.row;
        bias_.at[i][j] = to_float(global_load<T>(row + clamped_key(j) * args.bias.column));
      });
    });
  }

  VOLTUR_DEVICE void run() {
    const plan::BiasGradientPlan& plan = args_.plan;
    const auto share = [&] { return (unhoisted(plan.terms) + plan.splits - 1) / plan.splits; };
#pragma unroll 1
    for (uint32_t term = Place(plan).split * share();;) {
      const Place place(plan);
      const uint32_t end = std::min(plan.terms, (place.split + 1) * share());
      if (term >= end) break;
      uint32_t rest = term;
      const int batch = divmod(rest, plan.summed_batch);
      Head head{place.head.group, place.head.batch + batch,
                place.head.head + divmod(rest, plan.summed_heads)};
      const int first_query = place.first_query + rest * kQueries;
      int count = std::min<uint32_t>(end - term, plan.summed_batch - batch);
      if constexpr (kGeneral) {
        head = head.shifted(args_);
        if (args_.query_offset.batch != 0) count = 1;
      }
      term += count;
      if (!TileMask<kQueries, kKeys>(head.band(args_), first_query).misses(first_key_)) {
        mainloop(head, first_query, count);
      }
    }
    store();
  }

 private:
  VOLTUR_DEVICE uint32_t row(int i) const {
    return warp_query_ + TileScores::first_row() + TileScores::row(i);
  }
  VOLTUR_DEVICE uint32_t column(int j) const {
    return warp_key_ + TileScores::first_column() + TileScores::column(j);
  }
  VOLTUR_DEVICE int clamped_query(int first_query, int i) const {
    return std::min<int>(first_query + row(i), args_.queries - 1);
  }
  VOLTUR_DEVICE int clamped_key(int j) const {
    return std::min<int>(first_key_ + column(j), args_.keys - 1);
  }

  // Adds `count` batch rows from this head's on.
  VOLTUR_DEVICE void mainloop(Head head, int first_query, int count) {
    const Head key_head = head.key_head(args_);
    const int first_key = unhoisted(first_key_);
    Copy<QueryTile> queries(
        head.matrix(args_.query, args_.queries, args_.key_dim).from(first_query, 0));
    Copy<QueryTile> cotangents(
        head.matrix(args_.cotangent, args_.queries, args_.value_dim).from(first_query, 0));
    Copy<KeyTile> keys(key_head.matrix(args_.key, args_.keys, args_.key_dim).from(first_key, 0));
    Copy<KeyTile> values(
        key_head.matrix(args_.value, args_.keys, args_.value_dim).from(first_key, 0));
    TermCopy<kQueries, kThreads> terms(head.at(args_.terms, first_query));
    const auto for_each_copy = [&](uint32_t stage, auto visit) {
      visit(queries, QueryTile{stage}, args_.query.batch);
      visit(cotangents, QueryTile{stage + QueryTile::kBytes}, args_.cotangent.batch);
      visit(keys, KeyTile{stage + kKeyOffset}, args_.key.batch);
      visit(values, KeyTile{stage + kKeyOffset + KeyTile::kBytes}, args_.value.batch);
    };
    const auto fetch = [&](uint32_t stage) {
      for_each_copy(stage, [](auto& copy, auto tile, int64_t) { copy.fetch(tile); });
      terms.fetch(args_.queries - first_query);
    };

    const int key = first_key + warp_key_ + lane_index();
    const uint8_t* flag = key < args_.keys ? key_flags(args_, head, key) : nullptr;
    KeyAmaxes coming{};
    uint32_t shown;
    int length;
    const auto fetch_visibility = [&] {
      if (kGeneral) {  // which has no registers to keep it
        const Head own{int(unhoisted(head.group)), head.batch, head.head};
        flag = key < args_.keys ? key_flags(args_, own, key) : nullptr;
      }
      shown = flag == nullptr ? 1u : global_load<uint8_t>(flag);
      length = head.entry(args_.key_lengths, args_.keys);
      if constexpr (kRescaled) {
        const Head own{int(unhoisted(head.group)), head.batch, key_head.head};
        coming = global_load<KeyAmaxes>(own.at(args_.key_amaxes) + std::min(key, args_.keys - 1));
      }
    };

    const WarpMask band(head.band(args_), first_query + warp_query_, first_key_ + warp_key_);
    const bool idle = band.misses(0) || first_query + int(warp_query_) >= args_.queries;
    const int depth = std::max(args_.key_dim, args_.value_dim);
    fetch(stage_);
    fetch_visibility();
#pragma unroll 1
    for (; count > 0; --count) {
      const KeyAmaxes amaxes = coming;
      const uint32_t visible = ballot(!idle && shown != 0 && key < std::min(length, args_.keys));
      TileScores products{}, slopes{};
#pragma unroll 1
      for (int done = 0; done < depth; done += kSide) {
        const uint32_t stage = stage_;
        stage_ = kStageBytes - stage;
        for_each_copy(stage, [](auto& copy, auto tile, int64_t) { copy.commit(tile); });
        terms.commit(stage + kTermOffset);
        sync_transfers();
        const bool last = done + kSide >= depth;
        if (!last || count > 1) {
          for_each_copy(0, [&](auto& copy, auto, int64_t stride) {
            copy.move(0, last ? -done : kSide);
            copy.jump(last ? stride : 0);
          });
          if (last) {
            terms.move(args_.terms.batch);
            ++head.batch;
            if (flag != nullptr) flag += args_.key_mask.batch;
            fetch_visibility();
          }
          fetch(stage_);
        }
        if (visible != 0) {
          mma_side(products, stage, 0);
          mma_side(slopes, stage, 1);
        }
      }
      if (visible != 0)
        add({int(unhoisted(head.group)), head.batch - (count > 1), head.head}, first_query, band,
            visible, amaxes, products, slopes);
    }
  }

  VOLTUR_DEVICE void mma_side(TileScores& scores, uint32_t stage, int which) const {
    const uint32_t rows = stage + which * QueryTile::kBytes + warp_query_ * QueryTile::kPitch;
    const KeyTile columns{stage + kKeyOffset + which * KeyTile::kBytes};
    RowOperand<Element, kWarpQueries, kSide, true>({rows}).mma_abt(scores,
                                                                   columns.from_row(warp_key_));
  }

  // Clears the bits of hidden scores, and the slopes of dropped weights.
  VOLTUR_DEVICE void apply_masks(const Head& head, int first_query,
                                 uint32_t (&words)[TileScores::kLaneRows], TileScores& slopes) {
    const ScorePlace place{int(unhoisted(first_query) + warp_query_),
                           int(unhoisted(first_key_) + warp_key_)};
    ScoreMasks<kWarpQueries, kSide, false> masks;
    masks.fetch_mask(args_, place, head.at(args_.mask));
    if (args_.query_segments.data != nullptr) {
      masks.compare_segments(args_, place,
                             {head.at(args_.query_segments), head.at(args_.key_segments)});
    }
    masks.narrow(words);
    if (args_.drops) masks.drop(args_, place, slopes, HeadTerms::of(args_, head).dropout);
  }

  VOLTUR_DEVICE void add(const Head& head, int first_query, const WarpMask& band, uint32_t visible,
                         KeyAmaxes amaxes, TileScores& products, TileScores& slopes) {
    // A word for each of the lane's rows, from its first column on.
    uint32_t words[TileScores::kLaneRows];
#pragma unroll
    for (int i = 0; i < TileScores::kLaneRows; ++i)
      words[i] = visible >> TileScores::first_column();
    if (!band.covers(0)) {
#pragma unroll
      for (int i = 0; i < TileScores::kLaneRows; ++i) {
        words[i] &= band.row(unhoisted(row(i) - warp_query_)).bits(TileScores::first_column());
      }
    }
    if constexpr (kGeneral) apply_masks(head, first_query, words, slopes);

    const auto terms_at = [&](int i) {
      return kStageBytes - stage_ + kTermOffset + row(i) * uint32_t{sizeof(QueryTerms)};
    };
    const float scale = head.scale(args_);
    auto scales = PerRow<TileScores>::all(scale);
    float slope = 1;
    if constexpr (kRescaled) {
      float key_scale = 1;
      if (amaxes.mixed()) {
        const auto of = [&](int j) { return amaxes.of_column<TileScores>(j); };
        scale_columns(products, [&](int j) { return column_scale(of(j).key()); });
        scale_columns(slopes, [&](int j) { return dp_scale(of(j).value()); });
      } else {
        key_scale = column_scale(amaxes.key());
        slope = dp_scale(amaxes.value());
      }
#pragma unroll
      for (int i = 0; i < TileScores::kLaneRows; ++i) {
        const float amax = fabsf(shared_load<float>(terms_at(i) + offsetof(QueryTerms, amax)));
        scales.at[i] = both_scales(scale * row_scale(amax), key_scale);
      }
    }
    if constexpr (kGeneral) scales = apply_cap(products, scales, args_.soft_cap);
#pragma unroll
    for (int i = 0; i < TileScores::kLaneRows; ++i) {
      const auto terms = shared_load<QueryTerms>(terms_at(i));
      const bool alive = terms.shift != -kInfinity && first_query + int(row(i)) < args_.queries;
      const uint32_t word = alive ? words[i] : 0;
#pragma unroll
      for (int j = 0; j < TileScores::kLaneColumns; ++j) {
        const float weight =
            weight_again(fmaf(products.at[i][j], scales.at[i], bias_.at[i][j]), terms);
        const float sum = fmaf(weight, fmaf(slopes.at[i][j], slope, -terms.delta), sums_.at[i][j]);
        if (word >> TileScores::column(j) & 1) sums_.at[i][j] = sum;
      }
    }
  }

  // Goes through shared memory, where a bias that lacks the queries' axis is summed over it.
  VOLTUR_DEVICE void store() const {
    const SumTile tile{0};
    const Place place(args_.plan);
    sync_block();
    for_each_element<TileScores>(
        [&](int i, int j) { shared_store(tile.at(row(i), column(j)), sums_.at[i][j]); });
    sync_block();
    const int key = thread_index() % kKeys,
              rows = std::min(args_.sum_rows - place.first_query, int{kQueries});
    if (first_key_ + key >= args_.keys) return;
#pragma unroll 1
    for (int query = thread_index() / kKeys; query < rows; query += kThreads / kKeys) {
      float sum = shared_load<float>(tile.at(query, key));
#pragma unroll 4
      for (int other = args_.sum_rows == 1 ? 1 : kQueries; other < kQueries; ++other) {
        sum += shared_load<float>(tile.at(other, key));
      }
      const int64_t sum_row = int64_t{place.matrix} * args_.sum_rows + place.first_query + query;
      store_any(args_.sums, args_.sum_dtype, sum_row * args_.keys + first_key_ + key, sum);
    }
  }

  const BiasGradientArguments& args_;
  uint32_t warp_query_, warp_key_, stage_ = 0;
  int first_key_;
  TileScores bias_, sums_{};
};

template <class Config>
VOLTUR_KERNEL(Config::kTiles.threads(), Config::kTiles.resident_blocks)
attention_bwd_dbias_kernel(const BiasGradientArguments args) {
  BiasGradientBlock<Config>(args).run();
}

template <class T, bool kTakesAny>
struct PlannedBiasGradient {
  static constexpr plan::BiasGradientTiles kTiles = kCardTiles.bias_gradient;
  static constexpr bool kGeneral = kTakesAny;  // as plan::AttentionProblem::needs_general_path
  using Stored = T;
};

void launch_bwd_dbias(const BiasGradientArguments& args, bool general, Stream stream) {
  const auto instance = [&](auto type) {
    using T = decltype(type);
    return general ? attention_bwd_dbias_kernel<PlannedBiasGradient<T, true>>
                   : attention_bwd_dbias_kernel<PlannedBiasGradient<T, false>>;
  };
  launch(dispatch_instance(args.dtype, instance), args.plan.launch, stream, args);
}

}  // namespace voltur
