// How the attention kernels take float32, at the precision of TF32.
//
// It reaches the tensor cores as float16 times a power of two, as bfloat16 does where they lack it.
// There the two share their kernels, and differ only in how queries come in and results go out.
#pragma once

#include "cuda/attention/head.cuh"
#include "cuda/scaling/amax.cuh"

namespace voltur {

// The stored type of the kernels that take float32.
using Float32Instance = std::conditional_t<kIsRescaled<BFloat>, BFloat, float>;

// Gives choose(the stored type of the kernel for this dtype).
template <class Choose>
auto dispatch_instance(Dtype dtype, Choose choose) {
  return dtype == Dtype::kFloat32 ? choose(Float32Instance{})
                                  : dispatch_dtype<Half, BFloat>(dtype, choose);
}

// The kernels for an aligned bias take only 16 bits.
template <class Config>
VOLTUR_DEVICE bool is_float32(const AttentionArguments& args) {
  constexpr bool kShared = Config::kRescaled && Config::kTiles.bias != plan::BiasPath::kAligned;
  return std::is_same_v<typename Config::Stored, float> ||
         (kShared && args.dtype == Dtype::kFloat32);
}

// Eight consecutive numbers of a row, as they are stored.
template <class T>
struct Eight {
  Chunk chunk[sizeof(T) / 2] = {};

  static VOLTUR_DEVICE Eight load(const T* first) {
    Eight eight;
#pragma unroll
    for (int i = 0; i < int{sizeof(T) / 2}; ++i) {
      eight.chunk[i] = global_load<Chunk>(reinterpret_cast<const Chunk*>(first) + i);
    }
    return eight;
  }

  static VOLTUR_DEVICE void store(T* first, const float (&values)[kChunkElements]) {
    if constexpr (sizeof(T) == 2) {
      global_store(first, round_to<T>(values));
    } else {
#pragma unroll
      for (int i = 0; i < kChunkElements; i += 4) {
        global_store(first + i,
                     Vector<float, 4>{values[i], values[i + 1], values[i + 2], values[i + 3]});
      }
    }
  }

  VOLTUR_DEVICE void widen(float (&values)[kChunkElements]) const {
    if constexpr (sizeof(T) == 2) {
      unpack<T>(chunk[0], values);
    } else {
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) values[i] = bit_cast<float>(word(i));
    }
  }

  // Of a row that lies in an aligned group of `lanes` lanes.
  VOLTUR_DEVICE float amax(int lanes) const {
    Chunk bfloat = chunk[0];
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int w = 0; w < 4; ++w) bfloat.word[w] = high_halves(word(2 * w), word(2 * w + 1));
    }
    return row_amax(bfloat, lanes);
  }

  VOLTUR_DEVICE Chunk in_fp16(float amax) const {
    if constexpr (sizeof(T) == 2) return rescaled(chunk[0], amax);
    float values[kChunkElements];
    widen(values);
#pragma unroll
    for (float& x : values) {
      x *= factor_for(amax);
      // The largest float32 numbers lie above kMaxAmax, and would round up to inf.
      if (fabsf(x) < kInfinity) x = fminf(fmaxf(x, -kLargestHalf), kLargestHalf);
    }
    return bit_cast<Chunk>(round_to<Half>(values));
  }

 private:
  VOLTUR_DEVICE uint32_t word(int i) const { return chunk[i / 4 % (sizeof(T) / 2)].word[i % 4]; }
};

// As rescale_rows(), from float32 rows in global memory. load(row) gives the lane's part of the row
// that lies that far below its first; see ChunkGrid.
template <class Tile, class Load>
VOLTUR_DEVICE float load_rescaled_rows(const Tile& tile, Load load) {
  using Grid = ChunkGrid<Tile, kWarpSize>;
  // Passes whose reads are in flight. The kernels of narrow heads have fewer registers.
  constexpr int kBatch = std::min(Grid::kPasses, plan::is_narrow(Tile::kColumns) ? 2 : 4);
  static_assert(Tile::kRows % (kBatch * Grid::kPassRows) == 0);
  const int own_row = lane_index() / (kWarpSize / Tile::kRows);
  float own_amax = 0;
#pragma unroll 1
  for (int first = 0; first < Tile::kRows; first += kBatch * Grid::kPassRows) {
    Eight<float> rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = load(first + i * Grid::kPassRows);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * Grid::kPassRows;
      const float amax = rows[i].amax(Grid::kRowChunks);
      shared_store(tile.at(row + Grid::row(), Grid::column()), rows[i].in_fp16(amax));
      const uint32_t holder = own_row % Grid::kPassRows * Grid::kRowChunks;
      const float found = bit_cast<float>(shuffle(bit_cast<uint32_t>(amax), holder));
      if (own_row >= row) own_amax = found;
    }
  }
  sync_warp();
  return own_amax;
}

// Straight from the registers: a row's lanes fill whole sectors with float32.
template <class Result>
VOLTUR_DEVICE void store_float32(const Result& acc, const Matrix<float>& target) {
  const Matrix<float> share = target.from(Result::first_row(), Result::first_column());
  for_each_element<Result>([&](int i, int j) {
    if (j % 2 == 0 && share.holds(Result::row(i), Result::column(j))) {
      global_store_pair(share.at(Result::row(i), Result::column(j)), acc.at[i][j],
                        acc.at[i][j + 1]);
    }
  });
}

}  // namespace voltur
