// Attention of a few rows over keys that are gathered one by one: sparse attention, and latent
// caches. A warp keeps one slice of the head dim, so a latent's 512 + 64 numbers fit a T4's shared
// memory, and its tile serves as both keys and values.
#include "cuda/paged/key_stream.cuh"
#include "cuda/paged/page_copy.cuh"
#include "cuda/paged/results.cuh"

namespace voltur {

template <bool kLatent, int kDim, class Page>
struct GatherBlock {
  static constexpr plan::GatherTiles kTiles = plan::gather_tiles(kArchitecture, kLatent, kDim);
  static_assert(kTiles.shared_bytes() <= plan::planned_card(kArchitecture).shared_bytes);
  static constexpr int kRows = kTiles.rows(), kStep = kTiles.kStep, kSlice = kTiles.slice;
  static constexpr int kWarps = kTiles.warps, kRopeSlice = kTiles.kRopeSlice;
  static constexpr uint32_t kStageBytes = kTiles.stage_bytes(), kWarpBytes = kTiles.warp_bytes();
  static constexpr uint32_t kQueryOffset = kTiles.query_offset(),
                            kAmaxOffset = kTiles.amax_offset();
  static constexpr uint32_t kScoreBytes = kTiles.score_bytes();
  static constexpr bool kInRegisters = kTiles.queries_in_registers(),
                        kTwoStages = kTiles.stages() == 2;
  // Whether the next step is on its way during this one. Volta lacks the registers for most.
  static constexpr bool kFetchesAhead =
      kRows == 16 || kSlice == 64 || (kLatent && !kIsRescaled<Page>);

  using Element = TensorElement<Page>;
  using Queries = RowOperand<Element, kRows, kSlice, kInRegisters>;
  using RopeQueries = RowOperand<Element, kRows, kRopeSlice, kInRegisters>;
  using KeyTile = SwizzledTile<Element, kStep, kSlice>;
  // The values, or a latent key's rotated part.
  using SecondTile = SwizzledTile<Element, kStep, kLatent ? kRopeSlice : kSlice>;
  using TileScores = Scores<kRows, kStep>;
  using Output = Accumulator<kRows, kSlice>;
  using Scales = PerRow<TileScores>;

  struct Place : PagedRows {
    VOLTUR_DEVICE explicit Place(const PagedArguments& args) {
      uint32_t index = unhoisted(block_index());
      first_column = kWarps == 1 ? 0 : warp_index() * kSlice;
      key_head = divmod(index, args.key_heads_divmod);
      warp_row = divmod(index, args.row_tiles) * kRows;
      rows = args.tokens * args.heads_per_key_head.value;
      if (args.selections > 1) {
        rows = (divmod(index, args.selections) + 1) * args.heads_per_key_head.value;
        warp_row += rows - args.heads_per_key_head.value;
      }
      split = divmod(index, args.splits);
      sequence = divmod(index, args.batch_divmod);
      group = index;
    }
  };

  // The rows' products with a tile of keys, times their scales. amax_of(KeyAmaxes) picks the keys'.
  template <class Rows, class Tile, class AmaxOf>
  static VOLTUR_DEVICE TileScores scores_of(const Rows& queries, const Scales& scales,
                                            const Tile& keys, KeyAmaxes amaxes, AmaxOf amax_of) {
    TileScores scores{};
    queries.mma_abt(scores, keys);
    if constexpr (kIsRescaled<Page>) {
      scale_columns(scores,
                    [&](int j) { return column_scale(amax_of(amaxes.of_column<TileScores>(j))); });
    }
    for_each_element<TileScores>([&](int i, int j) { scores.at[i][j] *= scales.at[i]; });
    return scores;
  }

  // Every warp gets the same bits. Calls alternate their `turn`, so that one barrier is enough.
  static VOLTUR_DEVICE void sum_over_warps(TileScores& scores, uint32_t warp, uint32_t turn) {
    using Four = Vector<float, 4>;
    const auto at = [&](uint32_t owner, int i, int j) {
      return kWarps * kWarpBytes + (turn * kWarps + owner) * kScoreBytes +
             (i * TileScores::kLaneColumns + j) * 4 * kWarpSize + lane_index() * sizeof(Four);
    };
    for_each_element<TileScores>([&](int i, int j) {
      if (j % 4 != 0) return;
      const float* own = scores.at[i] + j;
      shared_store(at(warp, i, j), Four{own[0], own[1], own[2], own[3]});
    });
    sync_block();
    scores = {};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      for_each_element<TileScores>([&](int i, int j) {
        if (j % 4 != 0) return;
        const Four part = shared_load<Four>(at(other, i, j));
#pragma unroll
        for (int e = 0; e < 4; ++e) scores.at[i][j + e] += part.element[e];
      });
    }
  }

  static VOLTUR_DEVICE void run(const PagedArguments& args) {
    const Place place(args);
    const Sequence sequence(args, place.group, place.sequence);
    const int last_token = place.token(args, std::min(place.warp_row + kRows, place.rows) - 1);
    KeyStream stream(args, place, sequence, last_token);
    // All the rows see the keys from the first of these to before the second.
    const int covered_from = paged_mask(args, last_key(args, sequence.length, last_token)).start();
    const int covered_to = Reach(args, sequence, place.token(args, place.warp_row)).shared_keys;

    const uint32_t warp = place.first_column / kSlice, base = warp * kWarpBytes;
    const int rope_column = warp * kRopeSlice;
    const auto scales_of = [&](const auto& tile, const Grouped<const Half*>& rows, int dim,
                               int column) {
      const float own = load_queries<Page>(args, place, sequence, tile, rows, dim, column);
      return Scales::template gathered<kRows>(own * place.scale(args));
    };
    const typename Queries::Tile query_tile{base + kQueryOffset};
    const Scales scales = scales_of(query_tile, args.query, args.key_dim, place.first_column);
    const Queries queries(query_tile);
    const typename RopeQueries::Tile rope_tile{query_tile.base + Queries::Tile::kBytes};
    Scales rope_scales{};
    if constexpr (kLatent) {
      rope_scales = scales_of(rope_tile, args.rope_query, args.rope_dim, rope_column);
    }
    // Without a latent cache this is never used, and any tile will do.
    const RopeQueries rope_queries({kLatent ? rope_tile.base : query_tile.base});

    const auto head_of = [&](const Grouped<const void*>& pages, int dim) {
      return static_cast<const Page*>(pages.data) + place.group * pages.group_stride +
             place.key_head * dim;
    };
    const Page* keys = head_of(args.keys, args.key_dim);
    const Page* second = kLatent ? keys + args.key_dim + rope_column
                                 : head_of(args.values, args.value_dim) + place.first_column;
    const int key_pitch = args.key_heads * args.key_dim + args.rope_dim;
    const auto key_tile = [&](uint32_t stage) { return KeyTile{base + stage}; };
    const auto second_tile = [&](uint32_t stage) {
      return SecondTile{base + stage + KeyTile::kBytes};
    };
    PageCopy<KeyTile, kWarpSize, Page> key_copy;
    PageCopy<SecondTile, kWarpSize, Page> second_copy;
    const auto fetch = [&](uint32_t stage) {
      const KeyStream::Key key = stream.next();
      key_copy.gather(key_tile(stage), keys + place.first_column, key_pitch,
                      args.key_dim - place.first_column, key.slot);
      second_copy.gather(
          second_tile(stage), second, kLatent ? key_pitch : args.key_heads * args.value_dim,
          kLatent ? args.rope_dim - rope_column : args.value_dim - place.first_column, key.slot);
      return key.index;
    };

    auto softmax = start_softmax<Page, Output::kLaneRows>(args, 1);
    Output output{};
    uint32_t stage = 0, turn = 0;
    int coming = kFetchesAhead ? fetch(0) : 0;
#pragma unroll 1
    for (int step = stream.steps(); step > 0; --step) {
      sync_warp();
      if (!kFetchesAhead) coming = fetch(0);
      // The tile that serves as values has the second of each pair of amaxes.
      key_copy.commit(key_tile(stage), base + kAmaxOffset + 2 * kLatent, args.page_dtype);
      second_copy.commit(second_tile(stage), base + kAmaxOffset + 2 * !kLatent, args.page_dtype);
      finish_transfers();
      sync_warp();
      const int key = coming;
      const uint32_t own = stage;
      if (kTwoStages) stage = kStageBytes - stage;
      if (kFetchesAhead) coming = fetch(stage);
      if (!any_lane(key >= 0)) continue;

      const KeyAmaxes amaxes =
          kIsRescaled<Page> ? shared_load<KeyAmaxes>(base + kAmaxOffset + lane_index() % kStep * 4)
                            : KeyAmaxes{};
      TileScores weights = scores_of(queries, scales, key_tile(own), amaxes,
                                     [](KeyAmaxes x) { return kLatent ? x.value() : x.key(); });
      if constexpr (kLatent) {
        const TileScores rest = scores_of(rope_queries, rope_scales, second_tile(own), amaxes,
                                          [](KeyAmaxes x) { return x.key(); });
        for_each_element<TileScores>([&](int i, int j) { weights.at[i][j] += rest.at[i][j]; });
      }
      if constexpr (kWarps > 1) sum_over_warps(weights, warp, turn ^= 1);

      const auto key_of = [&](int j) -> int {
        return shuffle(key, TileScores::first_column() + TileScores::column(j));
      };
      if constexpr (!kLatent) {
        apply_cap(weights, Scales::all(1), args.soft_cap);
        if (args.slopes.data != nullptr) add_alibi<Place>(args, weights, sequence.length, key_of);
      }
      if (any_lane(key < covered_from || key >= covered_to)) {
        hide_each<Place>(args, weights, key_of);
      }
      softmax.update(weights, amaxes, output);
      mma_ab(output, to_operand<Element>(weights),
             KeyTile{kLatent ? key_tile(own).base : second_tile(own).base});
    }
    finish_transfers();
    store_rows<Place>(args, softmax, output);
  }
};

template <bool kLatent, int kDim, class Page>
VOLTUR_KERNEL((GatherBlock<kLatent, kDim, Page>::kTiles.threads()), 1)
paged_gather_kernel(const PagedArguments args) {
  GatherBlock<kLatent, kDim, Page>::run(args);
}

void launch_paged_gather(const plan::PagedPlan& plan, const PagedArguments& args, Stream stream) {
  const int dim = plan.gather_tiles.slice * plan.gather_tiles.warps;
  const auto instance = [&](auto page) {
    using Page = decltype(page);
    if (plan.gather_tiles.is_latent) {
      return dim == 256 ? paged_gather_kernel<true, 256, Page>
                        : paged_gather_kernel<true, 512, Page>;
    }
    return dim == 64    ? paged_gather_kernel<false, 64, Page>
           : dim == 128 ? paged_gather_kernel<false, 128, Page>
                        : paged_gather_kernel<false, 256, Page>;
  };
  launch(dispatch_dtype<int8_t, Half, BFloat>(moved_as(args.page_dtype), instance), plan.launch,
         stream, args);
}

}  // namespace voltur
