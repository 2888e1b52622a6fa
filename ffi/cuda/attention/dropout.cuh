// The counter-based generator of attention's dropout; _ops/attention/dropout.py draws the same.
//
// Each query and each key gets an odd word from its position and a seed of the head. Their weight
// is dropped if the product of the two words, modulo 2^32, is below a threshold. That costs one
// multiplication for each score, in any layout, and the product's high bits are well mixed.
#pragma once

#include "cuda/common/numbers.cuh"

namespace voltur {

// A Weyl sequence, through the finaliser of MurmurHash3.
VOLTUR_DEVICE uint32_t dropout_word(uint32_t seed, uint32_t position) {
  uint32_t x = seed + position * 0x9e3779b9u;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return (x ^ x >> 16) | 1;
}

// Lane n holds the words of the tile's row n and column n.
template <class Scores>
VOLTUR_DEVICE void drop_by_words(Scores& scores, uint32_t row_word, uint32_t column_word,
                                 uint32_t threshold) {
  const uint32_t first_row = unhoisted(Scores::first_row());
  const uint32_t first_column = unhoisted(Scores::first_column());
  uint32_t rows[Scores::kLaneRows];
#pragma unroll
  for (int i = 0; i < Scores::kLaneRows; ++i) {
    rows[i] = shuffle(row_word, first_row + Scores::row(i));
  }
#pragma unroll
  for (int j = 0; j < Scores::kLaneColumns; ++j) {
    const uint32_t column = shuffle(column_word, first_column + Scores::column(j));
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      if (rows[i] * column < threshold) scores.at[i][j] = 0;
    }
  }
}

}  // namespace voltur
