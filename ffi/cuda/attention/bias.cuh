// The ways in which a block brings its bias tile through shared memory: one per plan::BiasPath.
//
// fetch() and land() are the halves of copying the next tile to `offset`. logits() gives a warp's
// masked logits, calling multiply(scores) to add the products of its queries and keys, and gain()
// is the factor that takes logits to base-2 exponents.
#pragma once

#include "cuda/attention/key_mask.cuh"

namespace voltur {

using plan::BiasPath;

template <class Scores>
VOLTUR_DEVICE void scale_and_add(Scores& scores, float scale, const Scores& bias) {
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
#pragma unroll
    for (int j = 0; j < Scores::kLaneColumns; ++j) {
      scores.at[i][j] = fmaf(scores.at[i][j], scale, bias.at[i][j]);
    }
  }
}

// kAligned: the tile stays float16.
template <class Config, BiasPath kPath = Config::kTiles.bias>
class Bias {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr int kWarpQueries = kTiles.warp_queries;
  using Tile = SwizzledTile<Half, kTiles.queries(), kKeyTile>;

 public:
  VOLTUR_DEVICE Bias(const AttentionArguments& args, const Head& head, int first_query)
      : scale_(args.scale),
        copy_(head.matrix(static_cast<const Half*>(args.bias.data), args.bias_strides, args.queries,
                          args.keys)
                  .from(first_query, 0)) {}

  VOLTUR_DEVICE float gain() const { return kLog2E; }
  VOLTUR_DEVICE void fetch(uint32_t offset) { copy_.fetch({offset}); }

  VOLTUR_DEVICE void land(uint32_t offset) {
    copy_.land({offset});
    copy_.move(0, Tile::kColumns);
  }

  template <class Scores, class Multiply>
  VOLTUR_DEVICE Scores logits(uint32_t offset, int row, uint32_t visible, Multiply multiply) const {
    auto bias = load_scores<kWarpQueries, kKeyTile>(Tile{offset}.from_row(row));
    hide_keys(bias, visible);  // which also clears whatever the copy left past the last key
    Scores scores{};
    multiply(scores);
    scale_and_add(scores, scale_, bias.unpack());
    return scores;
  }

 private:
  float scale_;
  TileCopy<Tile, kTiles.threads(), Edge::kStale> copy_;
};

template <class Config>
class Bias<Config, BiasPath::kNone> {
 public:
  VOLTUR_DEVICE Bias(const AttentionArguments& args, const Head&, int) : scale_(args.scale) {}
  VOLTUR_DEVICE float gain() const { return scale_ * kLog2E; }
  VOLTUR_DEVICE void fetch(uint32_t) {}
  VOLTUR_DEVICE void land(uint32_t) {}

  template <class Scores, class Multiply>
  VOLTUR_DEVICE Scores logits(uint32_t, int, uint32_t visible, Multiply multiply) const {
    Scores scores{};
    hide_keys(scores, visible);
    multiply(scores);
    return scores;
  }

 private:
  float scale_;
};

// The bias and a mask per query are merged, an element at a time, into a float32 tile.
template <class Config>
class Bias<Config, BiasPath::kGeneral> {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr int kPassRows = kTiles.threads() / kKeyTile;
  static constexpr int kBatch = 8;  // loads in flight
  using Tile = SwizzledTile<float, kTiles.queries(), kKeyTile>;
  static_assert(kTiles.batch_rows == 1 && Tile::kRows % (kPassRows * kBatch) == 0);

 public:
  VOLTUR_DEVICE Bias(const AttentionArguments& args, const Head& head, int first_query)
      : args_(args), head_(head), first_query_(first_query) {}

  VOLTUR_DEVICE float gain() const { return kLog2E; }
  VOLTUR_DEVICE void fetch(uint32_t) {}

  VOLTUR_DEVICE void land(uint32_t offset) {
    const uint32_t column = thread_index() % Tile::kColumns;
    const int key = first_key_ + column;
    first_key_ += Tile::kColumns;
    if (key >= args_.keys) return;  // the key mask overwrites those scores
#pragma unroll 1
    for (uint32_t row = thread_index() / Tile::kColumns; row < Tile::kRows;
         row += kPassRows * kBatch) {
      const int query = first_query_ + row;
      uint8_t visible[kBatch];
      float bias[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visible[i] = 1;
      if (args_.mask_strides.row != 0) {
        gather<uint8_t>(args_.mask, args_.mask_strides, query, key,
                        [&](int i, uint8_t flag) { visible[i] = flag; });
      }
      if (args_.bias.data != nullptr) gather_bias(bias, query, key);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        shared_store(Tile{offset}.at(row + i * kPassRows, column),
                     visible[i] ? bias[i] : -kInfinity);
      }
    }
  }

  template <class Scores, class Multiply>
  VOLTUR_DEVICE Scores logits(uint32_t offset, int row, uint32_t visible, Multiply multiply) const {
    Scores scores{};
    multiply(scores);
    const Tile tile = Tile{offset}.from_row(row);
    Scores bias;
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
#pragma unroll
      for (int j = 0; j < Scores::kLaneColumns; j += 2) {
        const auto pair = shared_load<Vector<float, 2>>(tile.at(
            Scores::first_row(), Scores::first_column(), Scores::row(i), Scores::column(j)));
        bias.at[i][j] = pair.element[0];
        bias.at[i][j + 1] = pair.element[1];
      }
    }
    scale_and_add(scores, args_.scale, bias);
    hide_keys(scores, visible);
    return scores;
  }

 private:
  // Reads a key's column at kBatch queries. Those past the end repeat the last one.
  template <class T, class Take>
  VOLTUR_DEVICE void gather(const void* data, const AttentionStrides& strides, int query, int key,
                            Take take) const {
    const T* column = static_cast<const T*>(data) + head_.offset(strides, 0, key);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = std::min(query + i * kPassRows, args_.queries - 1);
      take(i, global_load<T>(column + int64_t{row} * strides.row));
    }
  }

  VOLTUR_DEVICE void gather_bias(float (&bias)[kBatch], int query, int key) const {
    const auto take = [&](int i, auto value) { bias[i] = to_float(value); };
    const AnyArray& array = args_.bias;
    if (array.dtype == Dtype::kFloat32) {
      gather<float>(array.data, args_.bias_strides, query, key, take);
    } else if (array.dtype == Dtype::kFloat16) {
      gather<Half>(array.data, args_.bias_strides, query, key, take);
    } else {
      gather<BFloat>(array.data, args_.bias_strides, query, key, take);
    }
  }

  const AttentionArguments& args_;
  Head head_;
  int first_query_, first_key_ = 0;
};

}  // namespace voltur
