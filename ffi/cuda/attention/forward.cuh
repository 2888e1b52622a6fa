// Flash attention. A block takes a tile of queries of one head, in one or several batch rows, and
// loops over the keys. Scores, weights and the output stay in registers; keys, values and an
// aligned bias pass through shared memory.
#pragma once

#include "cuda/attention/gate.cuh"
#include "cuda/attention/kv_pipeline.cuh"

namespace voltur {

template <class Config>
struct ForwardBlock {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr BiasPath kBias = kTiles.bias;
  static constexpr bool kAligned = kBias == BiasPath::kAligned;
  static constexpr bool kGeneral = kBias == BiasPath::kGeneral;
  static constexpr int kHeadDim = kTiles.head_dim;
  static constexpr int kSlice = kTiles.slice();
  static constexpr int kStep = kTiles.step;
  static constexpr int kWarpQueries = kTiles.warp_rows;
  static constexpr int kQueryWarps = kTiles.row_warps;
  static constexpr int kQueries = kTiles.rows();
  static constexpr int kBatchRows = kTiles.batch_rows;
  static constexpr bool kInRegisters = kTiles.in_registers > 0;
  static constexpr bool kTakesGate =
      plan::is_narrow(kHeadDim) && sizeof(typename Config::Stored) == 2;
  static constexpr uint32_t kQueryOffset = kTiles.row_offset();
  static constexpr bool kRescaled = Config::kRescaled;

  using Stored = typename Config::Stored;
  using Element = typename Config::Element;
  using Queries = RowOperand<Element, kWarpQueries, kTiles.depth, kInRegisters>;
  using QueryTile = typename Queries::Tile;
  using Pipeline = KvPipeline<Config>;
  using WarpMask = TileMask<kWarpQueries, kStep>;
  using TileScores = Scores<kWarpQueries, kStep>;
  using Output = Accumulator<kWarpQueries, kTiles.result_columns()>;
  using General = GeneralPath<Config>;
  using Gate = OutputGate<Stored, kWarpQueries, kSlice>;
  using Softmax = SoftmaxFor<Stored, Output::kLaneRows>;
  using Scales = PerRow<TileScores>;

  // The most keys that one of the block's batch rows has for these queries.
  static VOLTUR_DEVICE int block_keys(const ForwardArguments& args, Head head, int first_query) {
    if (args.query_lengths.data == nullptr && args.key_lengths.data == nullptr) {
      return head.keys(args);
    }
    int keys = 0;
#pragma unroll 1
    for (int row = 0; row < kBatchRows; ++row) {
      if (first_query < head.queries(args)) keys = std::max(keys, head.keys(args));
      head.batch = std::min(head.batch + 1, args.batch - 1);
    }
    return keys;
  }

  static VOLTUR_DEVICE Softmax start_softmax(float scale) {
    if constexpr (kRescaled) {
      return {};
    } else {
      return Softmax(kBias == BiasPath::kNone ? scale : 1,
                     Format<Stored>::kFitsFp16 ? kWeightLift : 0);
    }
  }

  // A warp's work. It is found again at the end, which costs less than the registers to keep it.
  struct Place {
    uint32_t warp, batch_row, warp_row;
    Head block_head, head;
    int block_query, first_query, first_column;
    bool exists;  // a warp past the last query or batch row only helps with the copies

    VOLTUR_DEVICE explicit Place(const ForwardArguments& args) {
      warp = warp_index();
      batch_row = kBatchRows == 1 ? 0 : warp / kQueryWarps;
      // Turning with the batch row spreads the idle warps of a partial tile over the schedulers.
      warp_row = (warp + batch_row) % kQueryWarps * kWarpQueries;
      uint32_t index = unhoisted(block_index());
      first_column =
          kSlice == kHeadDim ? 0 : divmod(index, (args.value_dim + kSlice - 1) / kSlice) * kSlice;
      head = block_head = locate<kQueries, kBatchRows, false>(args, index, block_query);
      first_query = block_query + warp_row;
      exists = first_query < args.queries && head.batch + int(batch_row) < args.batch;
      head.batch = std::min<int>(head.batch + batch_row, args.batch - 1);
    }

    VOLTUR_DEVICE QueryTile query_tile() const { return {kQueryOffset + warp * QueryTile::kBytes}; }
  };

  // The factors from products to logits, but for the keys' scales. Converts queries that need it.
  static VOLTUR_DEVICE Scales prepare_queries(const ForwardArguments& args, const Place& place,
                                              float scale) {
    const QueryTile tile = place.query_tile();
    if constexpr (kRescaled) {
      const auto from_float32 = [&] {
        const auto queries = place.head.template matrix_of<const float>(
            args.query, place.head.queries(args), args.key_dim);
        const auto share =
            ChunkGrid<QueryTile, kWarpSize>::share(queries.from(place.first_query, 0));
        return load_rescaled_rows(tile, [&](int row) {
          return share.holds(row, 0) ? Eight<float>::load(share.at(row, 0)) : Eight<float>{};
        });
      };
      const float amax = is_float32<Config>(args) ? from_float32() : rescale_rows(tile);
      return Scales::template gathered<kWarpQueries>(scale * row_scale(amax));
    } else {
      return Scales::all(scale);
    }
  }

  static VOLTUR_DEVICE void finish(const ForwardArguments& args, const Softmax& softmax,
                                   Output& output) {
    const Place place(args);
    if (!place.exists) return;
    const Head& head = place.head;
    const int first_query = place.first_query, first_column = place.first_column;
    const float sink = head.entry(args.sinks, -kInfinity);
    const int queries = head.queries(args), lane_query = first_query + Output::first_row();
    RowStatistics rows[Output::kLaneRows];
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
      rows[i] = softmax.statistics(i);
      scale_row(output, i, close_row(rows[i], sink) * softmax.output_scale(i),
                lane_query + Output::row(i) < queries);
    }
    if (args.statistics.data != nullptr && first_column + Output::first_column() == 0) {
      auto* target = reinterpret_cast<RowStatistics*>(head.at(args.statistics)) + lane_query;
#pragma unroll
      for (int i = 0; i < Output::kLaneRows; ++i) {
        const int query = lane_query + Output::row(i);
        if (query < args.queries)
          global_store(target + Output::row(i), query < queries ? rows[i] : RowStatistics{});
      }
    }
    const auto store = [&](const auto&... epilogues) {
      store_result<Config>(
          args, output, place.query_tile().base,
          {head, args.output, args.queries, args.value_dim, first_query, first_column},
          epilogues...);
    };
    if constexpr (kTakesGate) {
      if (args.gate.data != nullptr) return store(Gate(args, head, first_query));
    }
    store();
  }

  // S = Q K^T. Without an aligned bias, the accumulator starts as the mask over keys.
  static VOLTUR_DEVICE TileScores qk(const Queries& queries, const Pipeline& kv) {
    TileScores scores = kAligned ? TileScores{} : kv.bias();
    queries.mma_abt(scores, kv.keys());
    return scores;
  }

  // S = S * factors + bias. Without an aligned bias this does nothing, and the softmax scales.
  static VOLTUR_DEVICE void add_bias(TileScores& scores, const Scales& factors,
                                     const Pipeline& kv) {
    if constexpr (kAligned) {
      const TileScores bias = kv.bias();
      for_each_element<TileScores>([&](int i, int j) {
        scores.at[i][j] = fmaf(scores.at[i][j], factors.at[i], bias.at[i][j]);
      });
    }
  }

  // From products to masked logits, for any tile.
  static VOLTUR_DEVICE void to_logits(TileScores& scores, const Scales& scales, const Pipeline& kv,
                                      const WarpMask& mask) {
    if constexpr (kRescaled) {
      const KeyAmaxes amaxes = kv.amaxes();
      scale_columns(scores,
                    [&](int j) { return column_scale(amaxes.of_column<TileScores>(j).key()); });
      if constexpr (kBias == BiasPath::kNone) {
        for_each_element<TileScores>(
            [&](int i, int j) { scores.at[i][j] *= both_scales(scales.at[i], 1); });
      }
    }
    add_bias(scores, scales, kv);
    mask.apply(scores, kv.key());
  }

  // From the products of a plain tile to its weights, if they fit the softmax as it stands.
  static VOLTUR_DEVICE bool try_lazy_softmax(TileScores& scores, const Scales& scales,
                                             const Pipeline& kv, Softmax& softmax) {
    if constexpr (kRescaled) {
      constexpr bool kPlain = !kAligned;
      const float key_scale = column_scale(kv.amaxes().key()) * (kPlain ? kLog2E : 1);
      const Scales factors =
          Scales::of([&](int i) { return both_scales(scales.at[i], key_scale); });
      add_bias(scores, factors, kv);
      return softmax.try_lazy_update(scores, kPlain ? factors : Scales::all(kLog2E), kv.amaxes());
    } else {
      add_bias(scores, scales, kv);
      return softmax.try_lazy_update(scores, kGeneral ? scales.at[0] : 1);
    }
  }

  // O += P V
  static VOLTUR_DEVICE void pv(Output& output, const TileScores& weights, Pipeline& kv) {
    const auto operand = to_operand<Element>(weights);
    kv.prefetch_late();
    mma_ab(output, operand, kv.values());
  }

  static VOLTUR_DEVICE bool stays_plain(const Pipeline& kv) {
    // The vote changes no result. With it, ptxas moves the end of a wide matmul past the barrier.
    return kHeadDim > 64 && !kCopiesAreAsync ? any_lane(kv.is_plain()) : kv.is_plain();
  }

  // Also hides the keys that no query sees.
  static VOLTUR_DEVICE void add_any_bias(TileScores& scores, const Scales& factors,
                                         const TileScores& bias, const Pipeline& kv) {
    for_each_element<TileScores>([&](int i, int j) {
      // Only native bfloat16 can overflow in a product that a bias of -inf hides.
      const bool hidden = !Format<Element>::kFitsFp16 && bias.at[i][j] == -kInfinity;
      scores.at[i][j] = hidden ? -kInfinity : fmaf(scores.at[i][j], factors.at[i], bias.at[i][j]);
    });
    if (kv.visible() != bits_below(kStep)) hide_columns(scores, kv.visible());
  }

  // The general path's logits, for any tile.
  static VOLTUR_DEVICE TileScores general_logits(const ForwardArguments& args,
                                                 const Queries& queries, Scales factors,
                                                 const Pipeline& kv, const WarpMask& mask,
                                                 const typename General::Terms& terms) {
    TileScores scores{};
    queries.mma_abt(scores, kv.keys());
    if constexpr (kRescaled) {
      const KeyAmaxes amaxes = kv.amaxes();
      if (amaxes.mixed()) {
        scale_columns(scores,
                      [&](int j) { return column_scale(amaxes.of_column<TileScores>(j).key()); });
      } else {
        for (float& factor : factors.at) factor = both_scales(factor, column_scale(amaxes.key()));
      }
    }
    factors = apply_cap(scores, factors, args.soft_cap);
    add_any_bias(scores, factors, terms.bias(), kv);
    terms.hide(scores);
    mask.apply(scores, kv.key());
    return scores;
  }

  // Its step for any tile. Gives false if the scores outgrew the softmax, which is then no longer
  // steady, and the step must be taken again.
  static VOLTUR_DEVICE bool general_step(const ForwardArguments& args, const Queries& queries,
                                         const Scales& scales, Pipeline& kv, const WarpMask& mask,
                                         Softmax& softmax, Output& output, bool& steady) {
    const typename General::Terms terms(args, kv.key());
    if (terms.hides_all()) {
      kv.prefetch_late();
      return true;
    }
    TileScores s = general_logits(args, queries, scales, kv, mask, terms);
    if (steady && kv.is_plain()) {
      if constexpr (kRescaled) {
        steady = softmax.try_lazy_update(s, Scales::all(kLog2E), kv.amaxes());
      } else {
        steady = softmax.try_lazy_update(s);
      }
      if (!steady) return false;
    } else {
      steady = softmax.update(s, kv.amaxes(), output);
    }
    terms.drop(s);
    pv(output, s, kv);
    return true;
  }

  // Takes steps up to the key `last`, while the tiles are regular and the softmax stays steady.
  template <Regular kRegular>
  static VOLTUR_DEVICE void regular_steps(const ForwardArguments& args, const Queries& queries,
                                          const Scales& scales, Pipeline& kv, int last,
                                          Softmax& softmax, Output& output) {
    constexpr bool kBiased = kRegular == Regular::kBiased;
#pragma unroll 1
    while (kv.key() + kStep - 1 <= last && kv.is_plain() &&
           (kBiased || kv.visible() == bits_below(kStep))) {
      const TileScores bias = kBiased ? General::float32_bias(args, kv.key()) : TileScores{};
      TileScores s{};
      queries.mma_abt(s, kv.keys());
      Scales factors = scales;
      if constexpr (kRescaled) {
        for (float& x : factors.at) x = both_scales(x, column_scale(kv.amaxes().key()));
      }
      if (kBiased) {
        add_any_bias(s, factors, bias, kv);
        factors = Scales::all(1);
      } else if (args.soft_cap != 0) {
        factors = apply_usual_cap(s, factors, args.soft_cap);
      }
      if constexpr (kRescaled) {
        for (float& x : factors.at) x *= kLog2E;
        if (!softmax.try_lazy_update(s, factors, kv.amaxes())) return;
      } else {
        if (!softmax.try_lazy_update(s, factors.at[0])) return;
      }
      if (!kBiased) General::drop(args, kv.key(), s);
      pv(output, s, kv);
      kv.advance();
    }
  }

  static VOLTUR_DEVICE void run(const ForwardArguments& args) {
    const Place place(args);
    const Head head = kGeneral ? place.head.shifted(args) : place.head;
    const Head block_head = kGeneral ? head : place.block_head;
    const int first_query = place.first_query;
    if (kTakesGate) Gate::prefetch(args, head, first_query);

    const TileMask<kQueries, kStep> block_mask(head.band(args), place.block_query);
    const int section = head.section(args);
    int first_key = std::max(block_mask.begin(), section);
    int section_end = section + args.section_columns;
    if constexpr (kGeneral) {
      narrow_columns(args, head, place.block_query,
                     std::min(place.block_query + kQueries, args.queries), first_key, section_end);
    }
    // From here on, keys count from the block's first.
    const auto reached = [&](int keys) { return block_mask.end(std::min(keys, section_end)); };
    const int end = reached(block_keys(args, block_head, place.block_query)) - first_key;
    const WarpMask mask(head.band(args), first_query, first_key);
    const int queries = head.queries(args), keys = reached(head.keys(args));
    const int warp_keys = place.exists && first_query < queries ? mask.end(keys - first_key) : 0;

    const QueryTile query_tile = place.query_tile();
    TileCopy<QueryTile, kWarpSize, Edge::kZero> query_copy(
        head.matrix(args.query, is_float32<Config>(args) ? 0 : queries, args.key_dim)
            .from(first_query, 0));
    query_copy.fetch(query_tile);

    const WarpOrigin origin{block_head, place.block_query, first_key, place.warp, place.warp_row};
    if constexpr (kGeneral) General::start(args, origin);
    Pipeline kv(args, head, head.key_head(args), keys, place.batch_row, place.first_column, origin);
    const float scale = head.scale(args);
    kv.start([&] { query_copy.commit(query_tile); });
    const Scales scales = prepare_queries(args, place, scale);
    const Queries q(query_tile);
    if (kInRegisters) sync_block();

    Output o{};
    Softmax softmax = start_softmax(scale);
    kv.prefetch_early();
    bool steady = false;
    // The outer loop takes any tile.
#pragma unroll 1
    while (kv.key() < end) {
      if (!kGeneral) steady = false;
      if (kv.key() >= warp_keys || !kv.is_visible() || mask.misses(kv.key())) {
        kv.prefetch_late();
      } else if constexpr (kGeneral) {
        if (!general_step(args, q, scales, kv, mask, softmax, o, steady)) continue;
      } else {
        TileScores s = qk(q, kv);
        to_logits(s, scales, kv, mask);
        steady = softmax.update(s, kv.amaxes(), o);
        pv(o, s, kv);
      }
      kv.advance();
      if (!steady || !mask.covers(kv.key()) || !kv.is_plain()) continue;
      if constexpr (kGeneral) {
        if (args.regular == Regular::kBiased) {
          const int last = std::min(warp_keys - 1, mask.high);
          regular_steps<Regular::kBiased>(args, q, scales, kv, last, softmax, o);
        } else if (args.regular == Regular::kCappedOrDropped &&
                   General::range().is_plain(kv.key())) {
          const int last = std::min(General::range().plain_end - 1, mask.high);
          regular_steps<Regular::kCappedOrDropped>(args, q, scales, kv, last, softmax, o);
        }
        if (args.regular == Regular::kBiased || !General::is_plain(args, kv.key())) continue;
      }
      const int last = kGeneral ? std::min(General::range().plain_end - 1, mask.high) : mask.high;
      // The inner one does nearly all the work, and has no branch but its exits: at a hidden or
      // mixed tile, at the mask's edge, and where scores outgrow the softmax.
#pragma unroll 1
      do {
        TileScores s = qk(q, kv);
        if (!try_lazy_softmax(s, scales, kv, softmax)) break;
        pv(o, s, kv);
        kv.advance();
      } while (stays_plain(kv) && kv.key() + kStep - 1 <= last);
    }
    kv.drain();
    finish(args, softmax, o);
  }
};

template <class Config>
VOLTUR_KERNEL(Config::kTiles.threads(), Config::kTiles.resident_blocks)
attention_fwd_kernel(const ForwardArguments args) {
  ForwardBlock<Config>::run(args);
}

}  // namespace voltur
