// Attention's mainloop over keys that lie in pages: its tiles and softmax, with other rows, another
// way to find the keys, and a share of them for each split.
#pragma once

#include "cuda/paged/page_copy.cuh"
#include "cuda/paged/results.cuh"

namespace voltur {

template <bool kDecodes>
constexpr plan::AttentionTable kPagedTable =
    kDecodes ? kCardTiles.paged_decode : kCardTiles.paged_prefill;

template <int kHeadDim, bool kDecodes, class PageType>
struct PlannedPaged {
  static constexpr plan::AttentionTiles kTiles =
      kPagedTable<kDecodes>.row(kPagedTable<kDecodes>.find(plan::kForward, kHeadDim, plan::kNone));
  static_assert(kTiles.shared_bytes() + plan::kAmaxBytes <=
                plan::planned_card(kArchitecture).shared_bytes);
  static constexpr bool kTakesDense = kDecodes;
  using Page = PageType;
};

template <class Config>
struct PagedBlock {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr int kHeadDim = kTiles.head_dim, kSlice = kTiles.slice(), kStep = kTiles.step;
  static constexpr int kWarpRows = kTiles.warp_rows, kRows = kTiles.rows(),
                       kThreads = kTiles.threads();
  static constexpr bool kInRegisters = kTiles.in_registers > 0;
  static constexpr bool kTakesDense = Config::kTakesDense && sizeof(typename Config::Page) > 1;
  // Beside the largest accumulator there are no registers for bytes on their way to becoming
  // float16.
  static constexpr bool kPrefetch =
      kTiles.stages == 2 && (sizeof(typename Config::Page) == 2 || kWarpRows * kSlice < 4096);
  // Bytes wait in registers anyway, so they need no second stage.
  static constexpr bool kHolds =
      kTiles.stages == 1 && sizeof(typename Config::Page) == 1 && kWarpRows == 16;
  // Rescaling leaves too few reads in flight, so those warps bring the next step into L2. Pages of
  // bytes are slower with it.
  static constexpr bool kWarmsL2 =
      kRows == 16 && kSlice == kHeadDim && sizeof(typename Config::Page) > 1 &&
      !std::is_same_v<typename Config::Page, TensorElement<typename Config::Page>>;
  static constexpr uint32_t kStageBytes = kTiles.stage_bytes(), kQueryOffset = kTiles.row_offset();
  static constexpr uint32_t kAmaxOffset = kTiles.shared_bytes();

  using Page = typename Config::Page;
  using Element = TensorElement<Page>;
  using Queries = RowOperand<Element, kWarpRows, kHeadDim, kInRegisters>;
  using QueryTile = typename Queries::Tile;
  using KeyTile = SwizzledTile<Element, kStep, kHeadDim>;
  using ValueTile = SwizzledTile<Element, kStep, kSlice>;
  using KeyCopy = PageCopy<KeyTile, kThreads, Page>;
  using TileScores = Scores<kWarpRows, kStep>;
  using Output = Accumulator<kWarpRows, kSlice>;
  using Scales = PerRow<TileScores>;
  static constexpr bool kRescaled = KeyCopy::kRescaled;
  using Softmax = SoftmaxFor<Page, Output::kLaneRows>;
  static constexpr int kRuns = KeyCopy::kRuns;

  struct Place : PagedRows {
    int block_row;

    VOLTUR_DEVICE explicit Place(const PagedArguments& args) {
      rows = args.tokens * args.heads_per_key_head.value;
      uint32_t index = unhoisted(block_index());
      first_column =
          kSlice == kHeadDim ? 0 : divmod(index, (args.value_dim + kSlice - 1) / kSlice) * kSlice;
      key_head = divmod(index, args.key_heads_divmod);
      block_row =
          (args.row_tiles.value - 1 - divmod(index, args.row_tiles)) * kRows;  // longest first
      warp_row = block_row + (kRows == kWarpRows ? 0 : warp_index() * kWarpRows);
      split = divmod(index, args.splits);
      sequence = divmod(index, args.batch_divmod);
      group = index;
    }
  };

  // The steps of this split: first any that hold sink tokens, then those that the rows reach.
  struct Steps {
    int next, last, sinks, skipped, end;
    int first_position;  // of the block's rows

    VOLTUR_DEVICE Steps(const PagedArguments& args, const Place& place, const Sequence& sequence) {
      const int first_token = std::max(place.token(args, place.block_row), sequence.first_token);
      const int last_token = place.token(args, std::min(place.block_row + kRows, place.rows) - 1);
      first_position = Reach(args, sequence, first_token).least_position;
      const Mask mask = paged_mask(args, first_position);
      end = first_token > last_token
                ? 0
                : std::min(last_key(args, sequence.length, last_token) + 1, sequence.keys());
      const int first = std::min(mask.start(), end) / kStep;
      sinks = mask.chunk_start < args.sink_tokens
                  ? std::min((args.sink_tokens + kStep - 1) / kStep, first)
                  : 0;
      skipped = first - sinks;
      const int count = (end + kStep - 1) / kStep - skipped, splits = args.splits.value;
      const int share = std::max((count + splits - 1) / splits, plan::kLeastSplitKeys / kStep);
      next = std::min(place.split * share, count);
      last = std::min(next + share, count);
    }

    VOLTUR_DEVICE int key(int step) const { return (step < sinks ? step : step + skipped) * kStep; }
  };

  static VOLTUR_DEVICE void add_bias(const PagedArguments& args, TileScores& logits, int key) {
    const Place place(args);
#pragma unroll
    for (int i = 0; i < TileScores::kLaneRows; ++i) {
      const int row = place.template own_row<TileScores>(i);
      const Head head{place.group, place.sequence, place.head(args, row)};
      const float* terms = head.at(args.bias, place.token(args, row));
#pragma unroll
      for (int j = 0; j < TileScores::kLaneColumns; ++j) {
        const uint32_t column = key + TileScores::first_column() + TileScores::column(j);
        const float term = global_load<float>(terms + std::min(column, args.page_size.value - 1));
        logits.at[i][j] = term == -kInfinity ? term : logits.at[i][j] + term;
      }
    }
  }

  static VOLTUR_DEVICE void hide(const PagedArguments& args, TileScores& logits, int length,
                                 int key, uint32_t present) {
    if (args.tree.data != nullptr) {
      return hide_each<Place>(args, logits, [&](int j) {
        const int column = TileScores::first_column() + TileScores::column(j);
        return present >> column & 1 ? key + column : -1;
      });
    }
    const Place place(args);
    apply_mask(logits, [&](int i) {
      const int token =
          place.token(args, place.warp_row + TileScores::first_row() + TileScores::row(i));
      const Mask mask = paged_mask(args, last_key(args, length, token));
      return (mask.bits(key) & present) >> TileScores::first_column();
    });
  }

  static VOLTUR_DEVICE void run(const PagedArguments& args) {
    const Place place(args);
    const Sequence sequence(args, place.group, place.sequence);
    Steps steps(args, place, sequence);
    const auto key_tile = [](uint32_t stage) { return KeyTile{stage}; };
    const auto value_tile = [](uint32_t stage) { return ValueTile{stage + KeyTile::kBytes}; };
    const auto head_of = [&](const Grouped<const void*>& pages, int dim) {
      return static_cast<const Page*>(pages.data) + place.group * pages.group_stride +
             place.key_head * dim;
    };
    const Page* keys = head_of(args.keys, args.key_dim);
    const Page* values = head_of(args.values, args.value_dim) + place.first_column;

    // A step's pages are looked up while the step before it is on its way.
    int pages[kRuns];
    const bool has_flags = kTakesDense && args.key_mask.data != nullptr;
    const uint8_t* flags = Head{place.group, place.sequence, place.key_head}.at(args.key_mask);
    uint32_t flag = 0;
    const auto look_up = [&](int step) {
      const int key = steps.key(step) + lane_index() % kStep;
      if (has_flags && key < steps.end) flag = global_load<uint8_t>(flags + key);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        pages[run] = sequence.fetch_page(steps.key(step) + run * kPageMultiple,
                                         step < steps.last ? steps.end : 0);
      }
    };
    KeyCopy key_copy;
    PageCopy<ValueTile, kThreads, Page> value_copy;
    // Gives a bit for each key that has a slot within the rows' reach. The others may hold NaN.
    const auto fetch = [&](int step, uint32_t stage) {
      int64_t slots[kRuns];
      const int key = steps.key(step);
      uint32_t present = 0;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        slots[run] = sequence.slot(pages[run], key + run * kPageMultiple);
        if (sequence.is_page(pages[run]))
          present |= bits_below(kPageMultiple) << run * kPageMultiple;
      }
      present &= bits_below(steps.end - key);
      if (has_flags) present &= ballot(flag != 0);
      if (step <= steps.sinks) {
        present &= paged_mask(args, steps.first_position).onward(key);
      }
      key_copy.fetch(key_tile(stage), keys, args.key_heads * args.key_dim, args.key_dim, slots,
                     present);
      value_copy.fetch(value_tile(stage), values, args.key_heads * args.value_dim,
                       args.value_dim - place.first_column, slots, present);
      look_up(step + 1);
      return present;
    };

    // Half the lanes take the rows of the keys, and half those of the values.
    const auto prefetch = [&](int step) {
      const uint32_t lane = unhoisted(thread_index());
      const int key = steps.key(step) + lane % kStep;
      const int dim = lane < kStep ? args.key_dim : args.value_dim;
      if (!sequence.is_page(pages[0]) || key >= steps.end) return;
      const Page* row =
          (lane < kStep ? keys : values) + sequence.slot(pages[0], key) * (args.key_heads * dim);
#pragma unroll 1
      for (int i = 0; i < dim; i += 64 / sizeof(Page)) prefetch_line(row + i);
    };

    const auto amax_table = [](uint32_t stage) {
      return kAmaxOffset + (stage == 0 ? 0 : plan::kAmaxBytes / 2);
    };
    const auto commit = [&](uint32_t stage) {
      key_copy.commit(key_tile(stage), amax_table(stage), args.page_dtype);
      value_copy.commit(value_tile(stage), amax_table(stage) + 2, args.page_dtype);
      sync_transfers();
    };

    look_up(steps.next);
    const QueryTile query_tile{kQueryOffset +
                               (place.warp_row - place.block_row) * QueryTile::kPitch};
    const float scale = place.scale(args) * load_queries<Page>(args, place, sequence, query_tile,
                                                               args.query, args.key_dim, 0);
    const Queries queries(query_tile);
    // Where logits are only a positive multiple of the products, the softmax applies it for
    // nothing.
    const bool has_bias = kTakesDense && args.bias.data != nullptr;
    const bool plain = !converts<Page>(args) && args.soft_cap == 0 && args.slopes.data == nullptr &&
                       !has_bias && plan::keeps_order(scale);
    Softmax softmax = start_softmax<Page, Output::kLaneRows>(args, plain ? scale : 1);
    Output output{};
    // All the warp's rows see the whole steps that start between these keys.
    const int last_token = place.token(args, place.warp_row + kWarpRows - 1);
    const int covered_from = paged_mask(args, last_key(args, sequence.length, last_token)).start();
    const int covered_to =
        place.warp_row < place.rows
            ? Reach(args, sequence, place.token(args, place.warp_row)).shared_keys - kStep
            : -plan::kMaxAxis;
    // Steps from this far past those hold nothing for the warp.
    const int unseen_from = kStep + (args.is_causal ? kWarpRows : args.tokens);

    uint32_t stage = 0, coming = kPrefetch || kHolds ? fetch(steps.next, 0) : 0;
    bool steady = false;
#pragma unroll 1
    for (int step = steps.next; step < steps.last; ++step) {
      if (!kPrefetch) sync_block();
      if (!kPrefetch && !kHolds) coming = fetch(step, 0);
      if constexpr (kWarmsL2) prefetch(step + 1);
      commit(stage);
      const uint32_t present = coming, own = stage;
      if (kPrefetch) stage = kStageBytes - stage;
      if (kPrefetch || kHolds) coming = fetch(step + 1, stage);
      const int key = steps.key(step);
      if (key >= covered_to + unseen_from || present == 0) continue;
      const bool covered = present == bits_below(kStep) && key >= covered_from && key <= covered_to;
      const KeyAmaxes amaxes =
          kRescaled ? shared_load<KeyAmaxes>(amax_table(own) + lane_index() % kStep * 4)
                    : KeyAmaxes{};
      TileScores weights;
#pragma unroll 1
      for (steady &= covered;; steady = false) {
        weights = {};
        queries.mma_abt(weights, key_tile(own));
        if (!plain) {
          if constexpr (kRescaled) {
            scale_columns(weights, [&](int j) {
              return column_scale(amaxes.of_column<TileScores>(j).key());
            });
          }
          const Scales factors =
              apply_cap(weights,
                        converts<Page>(args) ? Scales::template gathered<kWarpRows>(scale)
                                             : Scales::all(scale),
                        args.soft_cap);
          for_each_element<TileScores>([&](int i, int j) { weights.at[i][j] *= factors.at[i]; });
          if (args.slopes.data != nullptr) {
            add_alibi<Place>(args, weights, sequence.length, [&](int j) -> int {
              return key + TileScores::first_column() + TileScores::column(j);
            });
          }
          if (has_bias) add_bias(args, weights, key);
        }
        if (!steady) {
          if (!covered) hide(args, weights, sequence.length, key, present);
          steady = softmax.update(weights, amaxes, output);
          break;
        }
        if constexpr (kRescaled) {
          if (softmax.try_lazy_update_mixed(weights, amaxes)) break;
        } else {
          if (softmax.try_lazy_update(weights)) break;
        }
      }
      mma_ab(output, to_operand<Element>(weights), value_tile(own));
    }
    finish_transfers();
    store_rows<Place>(args, softmax, output);
  }
};

// choose(a PlannedPaged) gives the kernel.
template <bool kDecodes, class Choose>
void launch_paged(const plan::PagedPlan& plan, const PagedArguments& args, Stream stream,
                  Choose choose) {
  const auto launch_row = [&](auto index) {
    constexpr int kHeadDim = kPagedTable<kDecodes>.row(decltype(index)::value).head_dim;
    if (plan.tiles.head_dim != kHeadDim) return false;
    const auto instance = [&](auto page) {
      return choose(PlannedPaged<kHeadDim, kDecodes, decltype(page)>{});
    };
    using Widest = std::conditional_t<kDecodes, float, BFloat>;
    launch(dispatch_dtype<int8_t, Half, BFloat, Widest>(moved_as(args.page_dtype), instance),
           plan.launch, stream, args);
    return true;
  };
  launch_first_row(plan.tiles, std::make_integer_sequence<int, kPagedTable<kDecodes>.size()>{},
                   launch_row);
}

}  // namespace voltur
