// What may differ from score to score: a bias of any dtype and broadcast, a mask, segments and
// dropout. A warp reads them for one tile at a time, from global memory straight to registers.
#pragma once

#include "cuda/attention/dropout.cuh"
#include "cuda/attention/mask.cuh"

namespace voltur {

// One head's. An array that is absent is null.
struct HeadTerms {
  struct alignas(16) Dense {
    const void* bias;
    const uint32_t* mask;
  } dense;
  struct alignas(16) Segments {
    const int *queries, *keys;
  } segments;
  struct alignas(16) Dropout {
    const uint32_t* kept;
    uint32_t query_seed, key_seed;
  } dropout;

  static VOLTUR_DEVICE HeadTerms of(const AttentionArguments& args, const Head& head) {
    const int bytes = args.bias_dtype == Dtype::kFloat32 ? 4 : 2;
    const auto seeds =
        args.seeds.data == nullptr ? Words<2>{} : global_load<Words<2>>(head.at(args.seeds));
    return {{static_cast<const char*>(args.bias.data) + head.offset(args.bias) * bytes,
             head.at(args.mask)},
            {head.at(args.query_segments), head.at(args.key_segments)},
            {head.at(args.kept), seeds.word[0], seeds.word[1]}};
  }
};

// A tile's first query and key.
struct ScorePlace {
  int query, key;
};

// The masks of a tile, whose rows are keys if kTransposed. It lies within 32 aligned queries.
// Lane n holds a word for the tile's key n, with a bit for each of its queries.
template <int kRows, int kColumns, bool kTransposed>
class ScoreMasks {
 public:
  using Tile = Scores<kRows, kColumns>;
  static constexpr int kQueries = kTransposed ? kColumns : kRows;
  static constexpr int kKeys = kTransposed ? kRows : kColumns;

  VOLTUR_DEVICE void fetch_mask(const AttentionArguments& args, ScorePlace place,
                                const uint32_t* mask) {
    if (args.mask.data != nullptr)
      visible_ = word_in(args, place, mask, args.mask) & bits_below(kQueries);
  }

  VOLTUR_DEVICE void compare_segments(const AttentionArguments& args, ScorePlace place,
                                      const HeadTerms::Segments& segments) {
    const int query = std::min<int>(place.query + lane() % kQueries, args.queries - 1);
    const auto of_query = global_load<uint32_t>(segments.queries + query * args.query_segments.row);
    const auto of_key =
        global_load<uint32_t>(segments.keys + own_key(args, place) * args.key_segments.column);
    uint32_t same = 0;
#pragma unroll 4
    for (int i = 0; i < kQueries; ++i) same |= uint32_t{shuffle(of_query, i) == of_key} << i;
    visible_ &= same;
  }

  VOLTUR_DEVICE bool hides_all() const { return !any_lane(visible_ != 0); }

  VOLTUR_DEVICE void hide(Tile& logits) const {
    if (any_lane(visible_ != bits_below(kQueries))) fill_unless(logits, visible_, -kInfinity);
  }

  // The same on a word for each of the lane's rows, with bits from its first column on.
  VOLTUR_DEVICE void narrow(uint32_t (&rows)[Tile::kLaneRows]) const {
    if (!any_lane(visible_ != bits_below(kQueries))) return;
#pragma unroll 1
    for (int j = 0; j < Tile::kLaneColumns; ++j) {
      const int column = Tile::column(j);
      const uint32_t hidden =
          ~shuffle(visible_, Tile::first_column() + column) >> Tile::first_row();
#pragma unroll
      for (int i = 0; i < Tile::kLaneRows; ++i)
        rows[i] &= ~((hidden >> Tile::row(i) & 1) << column);
    }
  }

  // Clears the entries of dropped weights.
  static VOLTUR_DEVICE void drop(const AttentionArguments& args, ScorePlace place, Tile& tile,
                                 const HeadTerms::Dropout& dropout) {
    if (args.kept.data != nullptr)
      return fill_unless(tile, word_in(args, place, dropout.kept, args.kept), 0);
    const uint32_t query = dropout_word(dropout.query_seed, place.query + lane());
    const uint32_t key = dropout_word(dropout.key_seed, place.key + lane());
    drop_by_words(tile, kTransposed ? key : query, kTransposed ? query : key, args.drop_below);
  }

 private:
  static VOLTUR_DEVICE uint32_t lane() { return unhoisted(thread_index()) % kWarpSize; }

  static VOLTUR_DEVICE int own_key(const AttentionArguments& args, ScorePlace place) {
    return std::min<int>(place.key + lane() % kKeys, args.keys - 1);
  }

  static VOLTUR_DEVICE uint32_t word_in(const AttentionArguments& args, ScorePlace place,
                                        const uint32_t* words,
                                        const Strided<const uint32_t>& array) {
    const uint32_t* row = words + int64_t{place.query / kWarpSize} * array.row;
    return global_load<uint32_t>(row + own_key(args, place) * array.column) >>
           place.query % kWarpSize;
  }

  static VOLTUR_DEVICE void fill_unless(Tile& tile, uint32_t word, float fill) {
    const uint32_t row = unhoisted(Tile::first_row()), column = unhoisted(Tile::first_column());
    constexpr int kLaneKeys = kTransposed ? Tile::kLaneRows : Tile::kLaneColumns;
    constexpr int kLaneQueries = kTransposed ? Tile::kLaneColumns : Tile::kLaneRows;
#pragma unroll
    for (int k = 0; k < kLaneKeys; ++k) {
      const uint32_t bits = kTransposed ? shuffle(word, row + Tile::row(k)) >> column
                                        : shuffle(word, column + Tile::column(k)) >> row;
#pragma unroll
      for (int q = 0; q < kLaneQueries; ++q) {
        if (!(bits >> (kTransposed ? Tile::column(q) : Tile::row(q)) & 1)) {
          (kTransposed ? tile.at[k][q] : tile.at[q][k]) = fill;
        }
      }
    }
  }

  uint32_t visible_ = bits_below(kQueries);
};

// The bias of such a tile, in two phases, so that a matmul can run while it arrives. Entries past
// the last query or key repeat the last one's.
template <int kRows, int kColumns, bool kTransposed>
class ScoreBias {
  using Tile = Scores<kRows, kColumns>;

 public:
  VOLTUR_DEVICE void fetch(const AttentionArguments& args, const void* bias, ScorePlace place) {
    if (args.bias_dtype == Dtype::kFloat32) {
      fetch_from(args, static_cast<const uint32_t*>(bias), place.query, place.key);
    } else {
      fetch_from(args, static_cast<const uint16_t*>(bias), place.query, place.key);
    }
  }

  // For a tile that is not transposed, and whose keys all exist.
  template <class T>
  VOLTUR_DEVICE void fetch_pairs(const AttentionArguments& args, const T* bias, ScorePlace place) {
    const uint32_t row = unhoisted(Tile::first_row()), column = unhoisted(Tile::first_column());
    for_each_element<Tile>([&](int i, int j) {
      if (j % 2 != 0) return;
      const T* first = row_of(args, bias, place.query + row + Tile::row(i)) + (place.key + column);
      const auto pair = global_load<Words<sizeof(T) / 2>>(first + Tile::column(j));
#pragma unroll
      for (int w = 0; w < int{sizeof(T) / 2}; ++w) held_.at[i][j + w] = pair.word[w];
    });
  }

  VOLTUR_DEVICE Tile widen(Dtype dtype) const {
    if (dtype == Dtype::kFloat32) return bit_cast<Tile>(held_);
    return with_dtype<Half, BFloat>(dtype, [&](auto type) {
      Tile wide;
      for_each_element<Tile>([&](int i, int j) {
        if (kTransposed) {
          wide.at[i][j] = to_float(decltype(type){uint16_t(held_.at[i][j])});
        } else if (j % 2 == 0) {
          unpack<decltype(type)>(held_.at[i][j], wide.at[i][j], wide.at[i][j + 1]);
        }
      });
      return wide;
    });
  }

 private:
  template <class T>
  static VOLTUR_DEVICE const T* row_of(const AttentionArguments& args, const T* bias, int query) {
    return bias + int64_t{std::min(query, args.queries - 1)} * args.bias.row;
  }

  template <class T>
  VOLTUR_DEVICE void fetch_from(const AttentionArguments& args, const T* bias, int query, int key) {
    if (!kTransposed && args.bias_has_pairs && key + kColumns <= args.keys) {
      return fetch_pairs(args, bias, {query, key});
    }
    const uint32_t row = unhoisted(Tile::first_row()), column = unhoisted(Tile::first_column());
    const auto of_query = [&](int i, int j) {
      return row_of(args, bias,
                    query + (kTransposed ? column + Tile::column(j) : row + Tile::row(i)));
    };
    for_each_element<Tile>([&](int i, int j) {
      const int own = key + (kTransposed ? row + Tile::row(i) : column + Tile::column(j));
      held_.at[i][j] =
          global_load<T>(of_query(i, j) + std::min(own, args.keys - 1) * args.bias.column);
    });
    if (!kTransposed && sizeof(T) == 2) {
      for_each_element<Tile>([&](int i, int j) {
        if (j % 2 == 0) held_.at[i][j] |= held_.at[i][j + 1] << 16;
      });
    }
  }

  // Unless it is transposed, a 16-bit pair shares the word of its first column.
  struct {
    uint32_t at[Tile::kLaneRows][Tile::kLaneColumns];
  } held_{};
};

}  // namespace voltur
