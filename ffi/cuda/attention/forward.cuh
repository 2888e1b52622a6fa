// Flash attention. A block takes a tile of queries of one head, in one or several batch rows, and
// walks the keys. Scores, weights and the output stay in registers; keys, values and the bias pass
// through two stages of shared memory, with one barrier a tile.
#pragma once

#include "cuda/attention/bias.cuh"
#include "cuda/attention/key_mask.cuh"
#include "cuda/attention/softmax.cuh"

namespace voltur {

template <class Config>
struct AttentionBlock {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr int kHeadDim = kTiles.head_dim;
  static constexpr int kWarpQueries = kTiles.warp_queries;
  static constexpr int kQueryWarps = kTiles.query_warps;
  static constexpr int kQueries = kTiles.queries();
  static constexpr int kBatchRows = kTiles.batch_rows;
  static constexpr bool kQueriesInRegisters = kTiles.queries_in_registers;
  // The general path waits for its bias anyway, so the keys travel then and tie up no registers.
  static constexpr bool kPrefetch = kTiles.bias != BiasPath::kGeneral;
  // Where registers are short, the next keys are fetched only once the scores are packed.
  static constexpr bool kFetchEarly = kPrefetch && kQueriesInRegisters;
  static constexpr uint32_t kStageBytes = kTiles.stage_bytes();
  static constexpr uint32_t kBiasOffset = kTiles.bias_offset();
  static constexpr uint32_t kQueryOffset = kTiles.query_offset();
  static_assert(kTiles.shared_bytes() <= plan::planned_card(kArchitecture).shared_bytes);

  using QueryTile = SwizzledTile<Half, kWarpQueries, kHeadDim>;
  using KeyTile = SwizzledTile<Half, kKeyTile, kHeadDim>;
  // Keys past the end get a weight of zero, whatever the tile holds for them.
  using KeyCopy =
      TileCopy<KeyTile, kQueryWarps * kWarpSize, kFetchEarly ? Edge::kStale : Edge::kZero>;
  using TileScores = Scores<kWarpQueries, kKeyTile>;
  using Output = Sums<kWarpQueries, kHeadDim>;

  // Query tiles vary fastest, so that the blocks that read the same keys run together.
  static VOLTUR_DEVICE Head locate(const AttentionArguments& args, int& first_query) {
    uint32_t index = block_index();
    Head head;
    first_query = take_digit(index, (args.queries + kQueries - 1) / kQueries) * kQueries;
    if (!args.heads_outermost) head.head = take_digit(index, args.heads);
    head.batch = take_digit(index, (args.batch + kBatchRows - 1) / kBatchRows) * kBatchRows;
    if (args.heads_outermost) head.head = take_digit(index, args.heads);
    head.group = index;
    return head;
  }

  static VOLTUR_DEVICE void multiply_from_shared(TileScores& scores, const QueryTile& queries,
                                                 const KeyTile& keys) {
    constexpr int kSlice = std::min(kHeadDim, 16);
#pragma unroll
    for (int column = 0; column < kHeadDim; column += kSlice) {
      multiply_transposed(scores, load_operand<kWarpQueries, kSlice>(queries, column), keys,
                          column);
    }
  }

  // Goes through the warp's tile in shared memory, so that the writes are whole rows.
  static VOLTUR_DEVICE void store(const Output& output, const QueryTile& tile,
                                  const Matrix<Half>& target) {
#pragma unroll
    for (int i = 0; i < Output::kLaneRows; ++i) {
#pragma unroll
      for (int j = 0; j < Output::kLaneColumns; j += 2) {
        shared_store(
            tile.at(Output::first_row(), Output::first_column(), Output::row(i), Output::column(j)),
            pack_halves(output.at[i][j], output.at[i][j + 1]));
      }
    }
    sync_warp();
    store_tile<kWarpSize>(tile, target);
  }

  static VOLTUR_DEVICE void run(const AttentionArguments& args) {
    const uint32_t warp = warp_index();
    const uint32_t batch_row = kBatchRows == 1 ? 0 : warp / kQueryWarps;
    // Turning with the batch row spreads the idle warps of a partial tile over the schedulers.
    const uint32_t warp_row = (warp + batch_row) % kQueryWarps * kWarpQueries;
    int first_query;
    Head head = locate(args, first_query);
    Bias<Config> bias(args, head, first_query);
    first_query += warp_row;
    // A warp past the last query or batch row only helps with the copies.
    const bool live = first_query < args.queries && head.batch + int(batch_row) < args.batch;
    head.batch = std::min<int>(head.batch + batch_row, args.batch - 1);

    const auto key_tile = [&](uint32_t stage) {
      return KeyTile{stage + 2 * batch_row * KeyTile::kBytes};
    };
    const auto value_tile = [&](uint32_t stage) { return key_tile(stage).from_row(kKeyTile); };
    KeyCopy key_copy(head.keys(args)), value_copy(head.values(args));
    KeyMask mask(args, head, !live);
    const auto fetch = [&](uint32_t stage) {
      mask.fetch();
      key_copy.fetch(key_tile(stage));
      value_copy.fetch(value_tile(stage));
      bias.fetch(stage + kBiasOffset);
    };
    // Lands the tile that was fetched last, and moves on to the next.
    const auto land = [&](uint32_t stage) {
      key_copy.land(key_tile(stage));
      value_copy.land(value_tile(stage));
      bias.land(stage + kBiasOffset);
      mask.land();
      key_copy.move(kKeyTile, 0);
      value_copy.move(kKeyTile, 0);
    };

    const QueryTile query_tile{kQueryOffset + warp * QueryTile::kBytes};
    TileCopy<QueryTile, kWarpSize, Edge::kZero> query_copy(head.queries(args).from(first_query, 0));
    query_copy.fetch(query_tile);
    fetch(0);
    query_copy.land(query_tile);
    land(0);
    sync_transfers();
    Operand<kWarpQueries, kHeadDim> queries;
    if constexpr (kQueriesInRegisters) {
      queries = load_operand<kWarpQueries, kHeadDim>(query_tile);
      sync_block();
    }

    Output output{};
    OnlineSoftmax<Output::kLaneRows> softmax(bias.gain());
    uint32_t stage = 0;
    int next_key = kKeyTile;
    const auto logits = [&] {
      return bias.template logits<TileScores>(
          stage + kBiasOffset, warp_row, mask.visible(), [&](TileScores& scores) {
            if constexpr (kQueriesInRegisters) {
              multiply_transposed(scores, queries, key_tile(stage));
            } else {
              multiply_from_shared(scores, query_tile, key_tile(stage));
            }
          });
    };
    // Repeating this is harmless, and past the last key it reads nothing.
    const auto prefetch = [&] {
      if (kPrefetch) fetch(kStageBytes - stage);
    };
    // Steps to the next tile, and tells whether there is one.
    const auto advance = [&] {
      stage = kStageBytes - stage;
      if (!kPrefetch) fetch(stage);
      land(stage);
      sync_transfers();
      next_key += kKeyTile;
      return next_key - kKeyTile < args.keys;
    };

    // The inner loop does nearly all the work, and has no branch but its exits: at a hidden tile,
    // and at one whose scores have outgrown the softmax.
#pragma unroll 1
    for (bool more = true; more;) {
      if (mask.visible() == 0) {
        prefetch();
        more = advance();
        continue;
      }
      softmax.follow(logits(), output);
#pragma unroll 1
      do {
        if (kFetchEarly) prefetch();
        TileScores scores = logits();
        if (!softmax.weigh(scores)) break;
        const auto weights = to_operand(scores);
        if (!kFetchEarly) prefetch();
        multiply(output, weights, value_tile(stage));
        more = advance();
      } while (mask.visible() != 0);
    }

    if (!live) return;
    softmax.finish(output);
    store(output, query_tile, head.output(args).from(first_query, 0));
  }
};

template <class Config>
VOLTUR_KERNEL(Config::kTiles.threads(), Config::kTiles.resident_blocks)
attention_kernel(const AttentionArguments args) {
  AttentionBlock<Config>::run(args);
}

template <int kHeadDim, BiasPath kBias>
struct PlannedAttention {
  static constexpr plan::AttentionTiles kTiles =
      plan::attention_tiles(kArchitecture, kHeadDim, kBias);
};

template <int kHeadDim, BiasPath kBias>
void launch_if_planned(const plan::AttentionPlan& plan, const AttentionArguments& args,
                       Stream stream) {
  if constexpr (plan::has_instance(kArchitecture, kHeadDim, kBias)) {
    if (plan.tiles.head_dim != kHeadDim || plan.tiles.bias != kBias) return;
    launch(attention_kernel<PlannedAttention<kHeadDim, kBias>>, plan.launch, stream, args);
  }
}

template <int... kHeadDims>
void launch_tiled_attention(const plan::AttentionPlan& plan, const AttentionArguments& args,
                            Stream stream) {
  (launch_if_planned<kHeadDims, BiasPath::kNone>(plan, args, stream), ...);
  (launch_if_planned<kHeadDims, BiasPath::kAligned>(plan, args, stream), ...);
  (launch_if_planned<kHeadDims, BiasPath::kGeneral>(plan, args, stream), ...);
}

}  // namespace voltur
