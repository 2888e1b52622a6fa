// The gradient of attention's bias. A block owns a tile of it, and walks what the bias is broadcast
// over: batch rows, heads and tiles of queries. So the bias and its sums stay in registers.
#include "cuda/attention/softmax.cuh"
#include "cuda/attention/visibility.cuh"

namespace voltur {

template <class Element>
class BiasGradientBlock {
  using Tiles = plan::BiasGradientTiles;
  static constexpr int kSide = Tiles::kSide, kQueries = Tiles::kQueries, kKeys = Tiles::kKeys;
  using QueryTile = SwizzledTile<Element, kQueries, kSide>;
  using KeyTile = SwizzledTile<Element, kKeys, kSide>;
  using TermTile = SwizzledTile<Half, kQueries, kChunkHalves>;
  using SumTile = SwizzledTile<float, kQueries, kKeys>;
  using TileScores = Scores<kSide, kSide>;
  template <class Tile>
  using Copy = TileCopy<Tile, Tiles::kThreads, Edge::kZero>;
  static constexpr uint32_t kKeyOffset = 2 * QueryTile::kBytes;
  static constexpr uint32_t kTermOffset = kKeyOffset + 2 * KeyTile::kBytes;
  static_assert(kTermOffset + TermTile::kBytes == Tiles::kStageBytes);
  static_assert(SumTile::kBytes <= 2 * Tiles::kStageBytes);

  // What a batch row needs beside its tiles.
  struct Extras {
    float scale, slope, factor;
    uint32_t flag;  // of this lane's key
    int keys;
  };

 public:
  VOLTUR_DEVICE explicit BiasGradientBlock(const BiasGradientArguments& args) : args_(args) {
    const uint32_t warp = warp_index();
    warp_query_ = warp / (kKeys / kSide) * kSide;
    warp_key_ = warp % (kKeys / kSide) * kSide;
    uint32_t index = block_index();
    first_key_ = take_digit(index, args.plan.key_tiles) * kKeys;
    kept_query_ = take_digit(index, args.plan.kept_query_tiles) * kQueries;
    matrix_ = index;
    kept_.head = take_digit(index, args.plan.kept_heads);
    kept_.batch = take_digit(index, args.plan.kept_batch);
    split_ = take_digit(index, args.plan.splits);
    kept_.group = index;
    for_each_element<TileScores>([&](int i, int j) {
      bias_.at[i][j] = kept_.bias(args, clamped_query(kept_query_, i), clamped_key(j));
    });
  }

  VOLTUR_DEVICE void run() {
    const plan::BiasGradientPlan& plan = args_.plan;
    const uint32_t share = (plan.terms + plan.splits - 1) / plan.splits;
    const uint32_t end = std::min(plan.terms, (split_ + 1) * share);
#pragma unroll 1
    for (uint32_t term = split_ * share; term < end;) {
      uint32_t rest = term;
      const int batch = take_digit(rest, plan.summed_batch);
      const Head head{kept_.group, kept_.batch + batch,
                      kept_.head + take_digit(rest, plan.summed_heads)};
      const int first_query = kept_query_ + rest * kQueries;
      const int count = std::min<uint32_t>(end - term, plan.summed_batch - batch);
      term += count;
      if (!StripBand<kQueries, kKeys>(args_.band, first_query).misses(first_key_)) {
        walk(head, first_query, count);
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
  VOLTUR_DEVICE void walk(Head head, int first_query, int count) {
    const Head key_head = head.key_head(args_);
    Copy<QueryTile> queries(head.matrix(args_.query, args_.queries, args_.key_dim).from(first_query, 0));
    Copy<QueryTile> cotangents(
        head.matrix(args_.cotangent, args_.queries, args_.value_dim).from(first_query, 0));
    Copy<KeyTile> keys(key_head.matrix(args_.key, args_.keys, args_.key_dim).from(first_key_, 0));
    Copy<KeyTile> values(key_head.matrix(args_.value, args_.keys, args_.value_dim).from(first_key_, 0));
    Copy<TermTile> terms(head.terms(args_, args_.queries).from(first_query, 0));
    const auto for_each_copy = [&](uint32_t stage, auto visit) {
      visit(queries, QueryTile{stage}, args_.query.batch);
      visit(cotangents, QueryTile{stage + QueryTile::kBytes}, args_.cotangent.batch);
      visit(keys, KeyTile{stage + kKeyOffset}, args_.key.batch);
      visit(values, KeyTile{stage + kKeyOffset + KeyTile::kBytes}, args_.value.batch);
    };
    const auto fetch = [&](uint32_t stage) {
      for_each_copy(stage, [](auto& copy, auto tile, int64_t) { copy.fetch(tile); });
      terms.fetch({stage + kTermOffset});
    };

    const int key = first_key_ + warp_key_ + lane_index();
    const uint8_t* flag = key < args_.keys ? key_flags(args_, head, key) : nullptr;
    const float* factors = key_head.at(args_.factors);
    Extras next;
    const auto fetch_extras = [&] {
      const auto pair = global_load<Vector<float, 2>>(factors);
      next = {pair.element[0], pair.element[1], global_load<float>(factors + 2),
              flag == nullptr ? 1u : global_load<uint8_t>(flag),
              head.entry(args_.key_lengths, args_.keys)};
    };

    const StripBand<kSide, kSide> band(args_.band, first_query + warp_query_, first_key_ + warp_key_);
    const bool idle = band.misses(0) || first_query + int(warp_query_) >= args_.queries;
    const int depth = std::max(args_.key_dim, args_.value_dim);
    fetch(stage_);
    fetch_extras();
#pragma unroll 1
    for (; count > 0; --count) {
      const Extras extras = next;
      const Head current = head;
      const uint32_t visible =
          ballot(!idle && extras.flag != 0 && key < std::min(extras.keys, args_.keys));
      TileScores products{}, slopes{};
#pragma unroll 1
      for (int done = 0; done < depth; done += kSide) {
        const uint32_t stage = stage_;
        stage_ = Tiles::kStageBytes - stage;
        for_each_copy(stage, [](auto& copy, auto tile, int64_t) { copy.land(tile); });
        terms.land({stage + kTermOffset});
        sync_transfers();
        const bool last = done + kSide >= depth;
        if (!last || count > 1) {
          for_each_copy(0, [&](auto& copy, auto, int64_t stride) {
            copy.move(0, last ? -done : kSide);
            copy.jump(last ? stride : 0);
          });
          if (last) {
            terms.jump(2 * args_.terms.batch);
            ++head.batch;
            factors += args_.factors.batch;
            if (flag != nullptr) flag += args_.mask.batch;
            fetch_extras();
          }
          fetch(stage_);
        }
        if (visible != 0) {
          multiply_side(products, stage, 0);
          multiply_side(slopes, stage, 1);
        }
      }
      if (visible != 0) add(current, first_query, band, visible, extras, products, slopes);
    }
  }

  VOLTUR_DEVICE void multiply_side(TileScores& scores, uint32_t stage, int which) const {
    const QueryTile rows{stage + which * QueryTile::kBytes};
    const KeyTile columns{stage + kKeyOffset + which * KeyTile::kBytes};
    multiply_transposed(scores, load_operand<kSide, kSide>(rows.from_row(warp_query_)),
                        columns.from_row(warp_key_));
  }

  VOLTUR_DEVICE void add(const Head& head, int first_query, const StripBand<kSide, kSide>& band,
                         uint32_t visible, const Extras& extras, TileScores& products,
                         const TileScores& slopes) {
    // A word for each of the lane's rows, from its first column on.
    uint32_t words[TileScores::kLaneRows];
#pragma unroll
    for (int i = 0; i < TileScores::kLaneRows; ++i) words[i] = visible >> TileScores::first_column();
    if (!band.covers(0)) {
#pragma unroll
      for (int i = 0; i < TileScores::kLaneRows; ++i) {
        words[i] &= band.word(row(i) - warp_query_, TileScores::first_column());
      }
    }
    if (args_.mask_per_query) {
#pragma unroll
      for (int i = 0; i < TileScores::kLaneRows; ++i) {
        const uint8_t* flags = head.at(args_.mask, unhoisted(clamped_query(first_query, i)));
#pragma unroll 4
        for (int j = 0; j < TileScores::kLaneColumns; ++j) {
          const bool flag = global_load<uint8_t>(flags + clamped_key(j) * args_.mask.column);
          words[i] &= ~(uint32_t{!flag} << TileScores::column(j));
        }
      }
    }

    const float scale = apply_cap(products, extras.scale, args_.soft_cap);
    const float slope = extras.slope * extras.factor;
    const uint32_t last_stage = Tiles::kStageBytes - stage_;
#pragma unroll
    for (int i = 0; i < TileScores::kLaneRows; ++i) {
      const auto terms = shared_load<QueryTerms>(last_stage + kTermOffset + row(i) * sizeof(QueryTerms));
      const bool alive = terms.shift != -kInfinity && first_query + int(row(i)) < args_.queries;
      const uint32_t word = alive ? words[i] : 0;
      const float delta = terms.delta * extras.factor;
#pragma unroll
      for (int j = 0; j < TileScores::kLaneColumns; ++j) {
        const float weight = weight_again(fmaf(products.at[i][j], scale, bias_.at[i][j]), terms);
        const float sum = fmaf(weight, fmaf(slopes.at[i][j], slope, -delta), sums_.at[i][j]);
        if (word >> TileScores::column(j) & 1) sums_.at[i][j] = sum;
      }
    }
  }

  // Goes through shared memory, where a bias that lacks the queries' axis is summed over it.
  VOLTUR_DEVICE void store() const {
    const SumTile tile{0};
    sync_block();
    for_each_element<TileScores>(
        [&](int i, int j) { shared_store(tile.at(row(i), column(j)), sums_.at[i][j]); });
    sync_block();
    const int key = thread_index() % kKeys, rows = std::min(args_.sum_rows - kept_query_, int{kQueries});
    if (first_key_ + key >= args_.keys) return;
#pragma unroll 1
    for (int query = thread_index() / kKeys; query < rows; query += Tiles::kThreads / kKeys) {
      float sum = shared_load<float>(tile.at(query, key));
#pragma unroll 4
      for (int other = args_.sum_rows == 1 ? 1 : kQueries; other < kQueries; ++other) {
        sum += shared_load<float>(tile.at(other, key));
      }
      const int64_t sum_row = int64_t{matrix_} * args_.sum_rows + kept_query_ + query;
      store_any(args_.sums, args_.sum_dtype, sum_row * args_.keys + first_key_ + key, sum);
    }
  }

  const BiasGradientArguments& args_;
  Head kept_;  // zero on the axes that are summed over
  uint32_t warp_query_, warp_key_, split_, matrix_, stage_ = 0;
  int kept_query_, first_key_;
  TileScores bias_, sums_{};
};

template <class Element>
VOLTUR_KERNEL(plan::BiasGradientTiles::kThreads, 1)
bias_gradient_kernel(const BiasGradientArguments args) {
  BiasGradientBlock<Element>(args).run();
}

void launch_bias_gradient(const BiasGradientArguments& args, Stream stream) {
  launch(args.dtype == Dtype::kFloat16 ? bias_gradient_kernel<Half>
                                       : bias_gradient_kernel<TensorElement<BFloat>>,
         args.plan.launch, stream, args);
}

}  // namespace voltur
