// A few rows of float16 times int4 or int8 weights, which go from memory to the tensor cores
// without passing shared memory.
//
// An integer less its zero point is exact in float16. The scales apply to the float32 sums of each
// run of steps, so no weight is ever rounded.
#include "bytes.cuh"
#include "cuda/matmul/quantized.h"
#include "thin.cuh"

namespace voltur {

using plan::kQuantizedColumns;
using plan::kQuantizedRows;
using plan::kQuantizedStep;

// kRunSteps steps in a row have the same scales.
template <int kBits, int kRunSteps, int kTiles>
struct QuantizedBlock {
  // Volta's registers do not hold the scales of four steps beside their weights.
  static constexpr int kSteps =
      ThinTile::kLaneQuads > 1 && kRunSteps < 4 ? 2 : plan::quantized_steps(kBits);
  static constexpr int kTurn = kSteps * kQuantizedStep;
  static constexpr int kWords = kBits / 4;  // that hold one column's 8 depths
  static constexpr int kRows = kTiles * kQuantizedRows;
  // Whether 64 registers are enough, which lets 32 warps share an SM.
  static constexpr bool kIsLight =
      kTiles * ThinTile::kLaneQuads == 1 && (kBits == 8 || kRunSteps == 4);
  using Four = Vector<float, 4>;

  // Under the exponent of 1024, a float16's low bits count ones. Under that of 64, they count
  // sixteenths, which suits the upper half of a byte where it lies.
  static constexpr uint32_t k1024 = 0x64006400, k64 = 0x54005400, k960 = 0x63806380;

  // A column's 8 depths. `offset` is twice 1024 + the zero point.
  static VOLTUR_DEVICE Chunk in_fp16(const Chunk (&words)[kWords], int column, uint32_t offset) {
    Chunk fp16;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      if constexpr (kBits == 8) {
        const uint32_t word = words[w / 2].word[column];
        fp16.word[w] = subtract_fp16(permute_bytes(word, k1024, w % 2 ? 0x5352 : 0x5150), offset);
      } else {
        const uint32_t word = words[0].word[column] >> w / 2 * 8;
        fp16.word[w] =
            w % 2 ? subtract_fp16(and_or(word, 0x00f000f0, k64), subtract_fp16(offset, k960))
                  : subtract_fp16(and_or(word, 0x000f000f, k1024), offset);
      }
    }
    return fp16;
  }

  // int4 comes out with depths n and n + 4 as a pair, so x must too.
  static VOLTUR_DEVICE Chunk in_same_order(const Chunk& x) {
    Chunk paired = x;
#pragma unroll
    for (int w = 0; w < 4 && kBits == 4; ++w) {
      paired.word[w] = permute_bytes(x.word[w / 2], x.word[w / 2 + 2], w % 2 ? 0x7632 : 0x5410);
    }
    return paired;
  }

  template <class Visit>
  static VOLTUR_DEVICE void for_each_sum(Visit visit) {
#pragma unroll
    for (int n = 0; n < kTiles * ThinTile::kLaneQuads; ++n) {
#pragma unroll
      for (int e = 0; e < 4 * ThinTile::kLaneRows; ++e) visit(n % kTiles, n / kTiles, e % 4, e / 4);
    }
  }

  struct Place {
    int first_row, first_column, group;

    VOLTUR_DEVICE explicit Place(const QuantizedArguments& args) {
      uint32_t index = unhoisted(block_index());
      first_row = divmod(index, args.row_blocks) * kRows;
      first_column = divmod(index, args.column_blocks) * kQuantizedColumns;
      group = index;
    }

    template <class T>
    VOLTUR_DEVICE const T* own(const Grouped<const T*>& array) const {
      return array.data + group * array.group_stride;
    }
    // Past the edge, a lane repeats the last quad, and its results are dropped.
    VOLTUR_DEVICE int column(const QuantizedArguments& args, int quad) const {
      return std::min(first_column + 4 * quad, args.columns - 4);
    }
  };

  static VOLTUR_DEVICE void multiply(const QuantizedArguments& args, ThinTile (&totals)[kTiles]) {
    const Place place(args);
    const int column = place.column(args, ThinTile::operand_index());
    const int row = place.first_row + ThinTile::operand_index();
    const int part = ThinTile::operand_part() * kChunkElements;
    const uint32_t pitch = args.columns;
    const uint32_t stride = args.warps * kTurn;
    int first = warp_index() * kTurn;
    // These move with the loop, or the compiler would compute each address from the start.
    const Half* x = place.own(args.x) + int64_t{row} * args.depth + first + part;
    const uint32_t* packed =
        place.own(args.packed) + uint64_t{pitch} * ((first + part) / 8 * kWords) + column;
    const auto exists = [&](int turn, int step) {
      return turn + step * kQuantizedStep + part < args.depth;
    };
    const auto group_row = [&](int turn, int step) {
      const uint32_t depth = std::min(turn + step * kQuantizedStep, args.depth - 1);
      return uint64_t{pitch} * (depth >> args.group_shift);
    };
    // Two lanes take each of a turn's rows of words, and bring those of a later turn into L2.
    const auto prefetch = [&](int turn) {
      const uint32_t lane = unhoisted(thread_index()) % kWarpSize,
                     word = turn / 8 * kWords + lane / 2;
      if (word * (8 / kWords) >= std::min<uint32_t>(args.depth, turn + kTurn)) return;
      prefetch_line(place.own(args.packed) + uint64_t{pitch} * word +
                    place.column(args, lane % 2 * 4));
    };

#pragma unroll 1
    for (; first < args.depth; first += stride, x += stride) {
      prefetch(first + stride);
      Chunk words[kSteps][kWords];
#pragma unroll
      for (int n = 0; n < kSteps * kWords; ++n) {
        const int step = n / kWords;
        const uint32_t word = step * kQuantizedStep / 8 * kWords + n % kWords;
        words[step][n % kWords] =
            exists(first, step) ? global_load<Chunk>(packed + uint64_t{pitch} * word) : Chunk{};
      }
      packed += uint64_t{pitch} * (stride / 8 * kWords);
#pragma unroll
      for (int run = 0; run < kSteps; run += kRunSteps) {
        const auto zeros =
            global_load<uint32_t>(place.own(args.zero_points) + group_row(first, run) + column);
        Four scales[ThinTile::kLaneQuads];
#pragma unroll
        for (int q = 0; q < ThinTile::kLaneQuads; ++q) {
          scales[q] = global_load<Four>(place.own(args.scales) + group_row(first, run) +
                                        place.column(args, ThinTile::quad(q)));
        }
        ThinTile sums[kTiles] = {};
#pragma unroll
        for (int step = run; step < run + kRunSteps; ++step) {
          Chunk weights[4];
#pragma unroll
          for (int c = 0; c < 4; ++c) {
            weights[c] = in_fp16(words[step], c, permute_bytes(zeros, k1024, 0x5050 + 0x0101 * c));
          }
#pragma unroll
          for (int t = 0; t < kTiles; ++t) {
            const Half* own = x + int64_t{t * kQuantizedRows} * args.depth + step * kQuantizedStep;
            const bool real = exists(first, step) && row + t * kQuantizedRows < args.rows;
            sums[t].mma(weights, in_same_order(real ? global_load<Chunk>(own) : Chunk{}));
          }
        }
        for_each_sum([&](int t, int q, int c, int r) {
          totals[t].at[q][c][r] =
              fmaf(sums[t].at[q][c][r], scales[q].element[c], totals[t].at[q][c][r]);
        });
      }
    }
  }

  static VOLTUR_DEVICE void run(const QuantizedArguments& args) {
    ThinTile totals[kTiles] = {};
    multiply(args, totals);

    constexpr int kSums = kRows * kQuantizedColumns;
    // The rotation puts the rows that a warp stores together in different banks.
    const auto at = [](uint32_t warp, uint32_t row, uint32_t column) {
      return 4 * (warp * kSums + row * kQuantizedColumns + (column + row / 2) % kQuantizedColumns);
    };
    const uint32_t own = warp_index();
    for_each_sum([&](int t, int q, int c, int r) {
      const float total = ThinTile::total(totals[t].at[q][c][r]);
      const uint32_t row = t * kQuantizedRows + ThinTile::row(r);
      if (!ThinTile::is_owner()) return;
      shared_store(at(own, row, 4 * ThinTile::quad(q) + c), total);
    });
    sync_block();
    const Place place(args);
    for (int i = thread_index(); i < kSums; i += args.warps * kWarpSize) {
      const int row = place.first_row + i / kQuantizedColumns;
      const int column = place.first_column + i % kQuantizedColumns;
      if (row >= args.rows || column >= args.columns) continue;
      float sum = 0;
      for (int warp = 0; warp < args.warps; ++warp)
        sum += shared_load<float>(at(warp, i / kQuantizedColumns, i % kQuantizedColumns));
      if (args.row_scales.data != nullptr)
        sum *= global_load<float>(place.own(args.row_scales) + row);
      store_any(args.result, args.dtype,
                (int64_t{place.group} * args.rows + row) * args.columns + column, sum);
    }
  }
};

template <int kBits, int kRunSteps, int kTiles>
VOLTUR_KERNEL(plan::kMostQuantizedWarps* kWarpSize,
              (QuantizedBlock<kBits, kRunSteps, kTiles>::kIsLight ? 2 : 1))
quantized_matmul_kernel(const QuantizedArguments args) {
  QuantizedBlock<kBits, kRunSteps, kTiles>::run(args);
}

template <int kTiles>
auto choose_quantized(const QuantizedArguments& args) {
  const int group_size = 1 << args.group_shift;
  if (args.bits == 8) {
    return group_size == 32 ? quantized_matmul_kernel<8, 1, kTiles>
                            : quantized_matmul_kernel<8, 2, kTiles>;
  }
  return group_size == 32   ? quantized_matmul_kernel<4, 1, kTiles>
         : group_size == 64 ? quantized_matmul_kernel<4, 2, kTiles>
                            : quantized_matmul_kernel<4, 4, kTiles>;
}

void launch_quantized_matmul(const plan::QuantizedPlan& plan, const QuantizedArguments& args,
                             Stream stream) {
  constexpr int kMostTiles = plan::most_quantized_tiles(kArchitecture);
  launch(plan.tiles == 1 ? choose_quantized<1>(args) : choose_quantized<kMostTiles>(args),
         plan.launch, stream, args);
}

}  // namespace voltur
