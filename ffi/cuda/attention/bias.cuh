// How a block brings an aligned bias through shared memory. The other paths bring nothing.
//
// fetch() and commit() are the two phases of copying the next step's to `offset`. terms() gives
// what a warp adds to its scaled products in kColumns columns from `first`, after hide() has seen
// it.
#pragma once

#include "cuda/attention/general.cuh"
#include "cuda/attention/instances.cuh"

namespace voltur {

// The tile keeps its type, and has queries as its rows in every pass.
template <class Config, bool kAligned = Config::kTiles.bias == BiasPath::kAligned>
class Bias {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr bool kBwdDkv = kTiles.pass == Pass::kBwdDkv;
  static constexpr int kStep = kTiles.step;
  using Tile = SwizzledTile<typename Config::BiasElement, kBwdDkv ? kStep : kTiles.rows(),
                            kBwdDkv ? kTiles.rows() : kStep>;

 public:
  VOLTUR_DEVICE Bias(const AttentionArguments& args, const WarpOrigin& origin)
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
class Bias<Config, false> {
 public:
  VOLTUR_DEVICE Bias(const AttentionArguments&, const WarpOrigin&) {}
  VOLTUR_DEVICE void fetch(uint32_t) {}
  VOLTUR_DEVICE void commit(uint32_t) {}

  template <int kColumns, class Hide>
  VOLTUR_DEVICE auto terms(uint32_t, int, Hide hide) const {
    Scores<Config::kTiles.warp_rows, kColumns> terms{};
    hide(terms);
    return terms;
  }
};

}  // namespace voltur
