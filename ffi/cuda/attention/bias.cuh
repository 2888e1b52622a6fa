// The ways in which a block brings its bias through shared memory: one per plan::BiasPath.
//
// fetch() and commit() are the two phases of copying the next step's to `offset`. terms() gives
// what a warp adds to its scaled products in kColumns columns from `first`, after hide() has seen
// it.
#pragma once

#include "cuda/attention/instances.cuh"
#include "cuda/attention/mask.cuh"

namespace voltur {

// Where a warp's mainloop starts.
struct BiasOrigin {
  Head head;
  int row, column;  // of the block
  uint32_t warp, warp_row;
  int columns;  // that the warp will look at
};

// kAligned: the tile keeps its type, and has queries as its rows in every pass.
template <class Config, BiasPath kPath = Config::kTiles.bias>
class Bias {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr bool kBwdDkv = kTiles.pass == Pass::kBwdDkv;
  static constexpr int kStep = kTiles.step;
  using Tile = SwizzledTile<typename Config::Stored, kBwdDkv ? kStep : kTiles.rows(),
                            kBwdDkv ? kTiles.rows() : kStep>;

 public:
  VOLTUR_DEVICE Bias(const AttentionArguments& args, const BiasOrigin& origin)
      : warp_row_(origin.warp_row),
        copy_(Matrix<const Half>{
            static_cast<const Half*>(args.bias.data) + origin.head.offset(args.bias), args.bias.row,
            args.queries, args.keys}
                  .from(kBwdDkv ? origin.column : origin.row,
                        kBwdDkv ? origin.row : origin.column)) {}

  VOLTUR_DEVICE void fetch(uint32_t offset) { copy_.fetch({offset}); }

  VOLTUR_DEVICE void commit(uint32_t offset) {
    copy_.commit({offset});
    copy_.move(kBwdDkv ? kStep : 0, kBwdDkv ? 0 : kStep);
  }

  VOLTUR_DEVICE bool hides_all() const { return false; }

  template <int kColumns, class Hide>
  VOLTUR_DEVICE auto terms(uint32_t offset, int first, Hide hide) const {
    auto bias =
        load_scores<Config::kTiles.warp_rows, kColumns, kBwdDkv>(Tile{offset}, warp_row_, first);
    hide(bias);  // which must also clear whatever the copy left past the last column
    return bias.widen();
  }

 private:
  uint32_t warp_row_;
  TileCopy<Tile, kTiles.threads(), Edge::kStale> copy_;
};

template <class Config>
class Bias<Config, BiasPath::kNone> {
 public:
  VOLTUR_DEVICE Bias(const AttentionArguments&, const BiasOrigin&) {}
  VOLTUR_DEVICE void fetch(uint32_t) {}
  VOLTUR_DEVICE void commit(uint32_t) {}
  VOLTUR_DEVICE bool hides_all() const { return false; }

  template <int kColumns, class Hide>
  VOLTUR_DEVICE auto terms(uint32_t, int, Hide hide) const {
    Scores<Config::kTiles.warp_rows, kColumns> terms{};
    hide(terms);
    return terms;
  }
};

// Each warp merges the bias and a mask per query into a float32 tile.
template <class Config>
class Bias<Config, BiasPath::kGeneral> {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr bool kBwdDkv = kTiles.pass == Pass::kBwdDkv;
  using Tile = SwizzledTile<float, kTiles.warp_rows, kTiles.step>;
  static constexpr int kKeys = kBwdDkv ? Tile::kRows : Tile::kColumns;
  static constexpr int kQueries = kBwdDkv ? Tile::kColumns : Tile::kRows;
  static_assert(kTiles.batch_rows == 1);

 public:
  VOLTUR_DEVICE Bias(const AttentionArguments& args, const BiasOrigin& origin)
      : args_(args),
        head_(origin.head),
        warp_(origin.warp),
        row_(origin.row + origin.warp_row),
        column_(origin.column),
        end_(origin.column + origin.columns) {}

  VOLTUR_DEVICE void fetch(uint32_t) {}

  VOLTUR_DEVICE void commit(uint32_t offset) {
    const int column = column_;
    column_ += Tile::kColumns;
    if (absent() || column >= end_) return;
    const bool in_fours = args_.keys % 4 == 0 &&
                          (args_.bias.data == nullptr || args_.bias.column) &&
                          (args_.mask.data == nullptr || args_.mask.column);
    hides_all_ = !any_lane(in_fours ? merge<4>(offset, column) : merge<1>(offset, column));
  }

  VOLTUR_DEVICE bool hides_all() const { return hides_all_; }

  template <int kColumns, class Hide>
  VOLTUR_DEVICE auto terms(uint32_t offset, int first, Hide hide) const {
    using Terms = Scores<Tile::kRows, kColumns>;
    Terms terms{};
    if (!absent()) {
      for_each_element<Terms>([&](int i, int j) {
        if (j % 2 != 0) return;
        const auto pair = shared_load<Vector<float, 2>>(tile(offset).at(
            Terms::first_row(), Terms::first_column(), Terms::row(i), first + Terms::column(j)));
        terms.at[i][j] = pair.element[0];
        terms.at[i][j + 1] = pair.element[1];
      });
    }
    hide(terms);
    return terms;
  }

 private:
  VOLTUR_DEVICE bool absent() const {
    return args_.bias.data == nullptr && args_.mask.data == nullptr;
  }
  VOLTUR_DEVICE Tile tile(uint32_t offset) const { return {offset + warp_ * Tile::kBytes}; }

  // A lane reads kRun neighbouring keys at a time. Gives whether it has seen a visible one.
  template <int kRun>
  VOLTUR_DEVICE bool merge(uint32_t offset, int column) const {
    constexpr int kKeyLanes = kKeys / kRun, kPassQueries = kWarpSize / kKeyLanes;
    // Loads in flight. The backward pass has few registers to spare.
    constexpr int kBatch = std::min(kQueries / kPassQueries, kTiles.forward() ? 8 : 8 / kRun);
    const uint32_t lane = unhoisted(thread_index()) % kWarpSize, lane_key = lane % kKeyLanes * kRun;
    const int key = std::min<int>((kBwdDkv ? row_ : column) + lane_key, args_.keys - kRun);
    bool seen = false;
#pragma unroll 1
    for (uint32_t first = lane / kKeyLanes; first < kQueries; first += kPassQueries * kBatch) {
      // Queries past the end repeat the last one.
      const auto gather = [&](auto type, const auto& array, auto take) {
        const auto* keys =
            static_cast<const decltype(type)*>(array.data) + head_.offset(array, 0, key);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int query = (kBwdDkv ? column : row_) + first + i * kPassQueries;
          const int64_t row = std::min(query, args_.queries - 1);
          take(i, global_load<Vector<decltype(type), kRun>>(keys + row * array.row));
        }
      };
      using Flags = std::conditional_t<kRun == 4, uint32_t, uint8_t>;
      uint32_t visible[kBatch];
      Vector<float, kRun> terms[kBatch] = {};
#pragma unroll
      for (uint32_t& flags : visible) flags = ~0u;
      if (args_.mask.data != nullptr) {
        gather(uint8_t{}, args_.mask, [&](int i, auto run) { visible[i] = bit_cast<Flags>(run); });
      }
      if (args_.bias.data != nullptr) {
        with_dtype<float, Half, BFloat>(args_.bias_dtype, [&](auto type) {
          gather(type, args_.bias, [&](int i, auto run) {
#pragma unroll
            for (int e = 0; e < kRun; ++e) terms[i].element[e] = to_float(run.element[e]);
          });
        });
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t query = first + i * kPassQueries;
#pragma unroll
        for (int e = 0; e < kRun; ++e) {
          float& term = terms[i].element[e];
          if ((visible[i] >> 8 * e & 255) == 0) term = -kInfinity;
          seen |= term != -kInfinity;
          if (kBwdDkv) shared_store(tile(offset).at(lane_key, query, e, 0), term);
        }
        if (!kBwdDkv) shared_store(tile(offset).at(query, lane_key), terms[i]);
      }
    }
    return seen;
  }

  const AttentionArguments& args_;
  Head head_;
  uint32_t warp_;
  int row_, column_, end_;
  bool hides_all_ = false;
};

}  // namespace voltur
