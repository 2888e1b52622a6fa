// Grids of the general matmul, for bfloat16 and float32 on tensor cores that take only float16.
//
// Both operands are [rows, depth], so the right one's rows are the result's columns. An instance is
// one matrix of a batch.
#pragma once

#include "plan/resident_a.h"

namespace voltur::plan {

// Eight lanes, an octet, convert 8 rows of a K tile. A warp's four make a slab of 32 rows.
constexpr int kOctet = 8, kWarpOctets = kWarpSize / kOctet, kSlabRows = kWarpOctets * kOctet;
static_assert(kSlabRows == kWarpN && kOctet * kChunkElements == kBlockK);

constexpr int slab_bytes(Architecture architecture) {
  return a_tile_bytes(architecture) * kSlabRows / kWarpM;
}

struct MatmulProblem {
  int64_t instances, rows, depth, columns;

  void check_limits() const {
    require_within("the number of matrices", instances, kMaxAxis);
    require_within("the number of rows", rows, kMaxAxis);
    require_within("the depth", depth, kMaxAxis);
    require_within("the number of columns", columns, kMaxAxis);
  }
};

// The product of some counts, which may not fit 64 bits.
inline int64_t block_count(std::initializer_list<int64_t> factors) {
  int64_t count = 1;
  for (int64_t factor : factors) count = std::min(count * factor, kMaxBlocks + 1);
  return count;
}

// The scaling pass. A block takes whole rows, and its octets form a grid over them.
struct ScalePlan {
  int row_octets, k_octets, row_blocks;
  Launch launch;
};

// By the registers that an operand's squares take.
constexpr int most_scale_octets(int element_bytes) { return 128 / element_bytes; }

// `transposed`: memory runs along the rows, so a block needs several octets of them for 64 bytes.
// Shared memory: a factor and a summary for each thread, and its square if that is to be packed.
inline ScalePlan plan_scale(int64_t instances, int64_t rows, int64_t depth, bool transposed,
                            int element_bytes, bool packed) {
  MatmulProblem{instances, rows, depth, 1}.check_limits();
  const int least = transposed ? 64 / (kOctet * element_bytes) : 1;
  const int64_t k_tiles = divide_up(depth, kBlockK);
  const int64_t rounds = divide_up(k_tiles, most_scale_octets(element_bytes) / least);
  const int k_octets = divide_up(k_tiles, rounds);
  const int row_octets = std::max(least, 16 / power_of_two_from(k_octets));
  const int row_blocks = divide_up(rows, row_octets * kOctet);
  const int threads = round_up(row_octets * k_octets * kOctet, kWarpSize);
  return {row_octets, k_octets, row_blocks,
          checked({block_count({instances, row_blocks}), threads,
                   threads * (4 + 16 + (packed ? kOctet * kChunkBytes : 0))})};
}

// The pass after XLA's matmul. A warp takes this much of the result.
constexpr int kRestoreRows = 32, kRestoreColumns = 64, kRestoreWarps = 4;

// In place it mostly only reads the scales, so a warp takes a strip of several such tiles.
constexpr int restore_strip_rows(bool in_place) { return kRestoreRows * (in_place ? 8 : 1); }

inline Launch plan_restore(const MatmulProblem& problem, bool in_place) {
  problem.check_limits();
  const int64_t tiles =
      block_count({problem.instances, divide_up(problem.rows, restore_strip_rows(in_place)),
                   divide_up(problem.columns, kRestoreColumns)});
  require_within("the number of tiles", tiles, kMaxBlocks - kRestoreWarps);
  return {divide_up(tiles, kRestoreWarps), kRestoreWarps * kWarpSize, 0};
}

// The shallow kernel. A block keeps kWarpM rows, and takes up to kShallowNTiles N tiles: so few
// that their weights stay in L2 while all rows pass.
constexpr int kShallowNTiles = 32;

struct ShallowPlan {
  int k_tiles, n_tiles, warps, row_blocks, column_blocks;
  Launch launch;
};

constexpr int scratch_bytes(Architecture architecture) {
  return architecture == Architecture::kSm70 ? kFragment * kFragment * 4 : 0;
}

// Shared memory: the resident A, each row's amax in each K tile and its scale, and the scratch.
inline ShallowPlan plan_shallow(Architecture architecture, const MatmulProblem& problem) {
  problem.check_limits();
  const int k_tiles = k_tiles_of(problem.depth), warps = std::max(k_tiles * kWarpM / kSlabRows, 4);
  const int row_blocks = divide_up(problem.rows, kWarpM);
  // A small matmul needs more blocks to fill the card.
  const auto column_blocks_of = [&](int n_tiles) {
    return divide_up(problem.columns, n_tiles * kWarpN);
  };
  const int enough = 4 * planned_card(architecture).multiprocessors;
  int n_tiles = kShallowNTiles;
  while (n_tiles >= 2 * warps &&
         block_count({problem.instances, row_blocks, column_blocks_of(n_tiles)}) < enough) {
    n_tiles /= 2;
  }
  const int column_blocks = column_blocks_of(n_tiles);
  const int bytes = k_tiles * a_tile_bytes(architecture) + (2 * k_tiles + 1) * kWarpM * 4 +
                    warps * scratch_bytes(architecture);
  return {k_tiles,
          n_tiles,
          warps,
          row_blocks,
          column_blocks,
          checked({block_count({problem.instances, row_blocks, column_blocks}), warps * kWarpSize,
                   bytes})};
}

// The streaming kernel. Each warp converts one slab at a step.
struct StreamingTiles {
  int left_slabs, right_slabs;
  int resident_blocks;  // on one SM; this caps the registers

  constexpr int rows() const { return left_slabs * kSlabRows; }
  constexpr int columns() const { return right_slabs * kSlabRows; }
  constexpr int warps() const { return left_slabs + right_slabs; }
  constexpr int threads() const { return warps() * kWarpSize; }
};

constexpr StreamingTiles kThinTiles{1, 4, 2}, kSquareTiles{4, 4, 1};

constexpr bool is_thin(int64_t rows) { return rows <= 2 * kThinTiles.rows(); }

struct StreamingPlan {
  StreamingTiles tiles;
  int row_blocks, column_blocks, splits, split_k_tiles;
  Launch launch;
};

// Shared memory: the slabs, and a float for each of their rows.
inline StreamingPlan plan_streaming(Architecture architecture, const MatmulProblem& problem,
                                    int64_t splits) {
  problem.check_limits();
  const int64_t k_tiles = divide_up(problem.depth, kBlockK);
  require_within("the number of splits", splits, k_tiles);
  const StreamingTiles tiles = is_thin(problem.rows) ? kThinTiles : kSquareTiles;
  const int row_blocks = divide_up(problem.rows, tiles.rows());
  const int column_blocks = divide_up(problem.columns, tiles.columns());
  return {tiles,
          row_blocks,
          column_blocks,
          static_cast<int>(splits),
          static_cast<int>(divide_up(k_tiles, splits)),
          checked({block_count({problem.instances, row_blocks, column_blocks, splits}),
                   tiles.threads(), tiles.warps() * (slab_bytes(architecture) + kSlabRows * 4)})};
}

// How many blocks share the depth of one tile. Each leaves a float32 partial sum.
inline int streaming_splits(Architecture architecture, int multiprocessors,
                            const MatmulProblem& problem) {
  // Tensor cores truncate, so one block's sum stays short.
  constexpr int kMostKTiles = 256, kMostWaves = 4;
  const StreamingPlan whole = plan_streaming(architecture, problem, 1);
  const int64_t at_once = multiprocessors * whole.tiles.resident_blocks;
  const int64_t k_tiles = whole.split_k_tiles, tiles = whole.launch.blocks;
  // In steps. A block costs about two for its start and its results.
  const auto time = [&](int64_t splits) {
    return divide_up(tiles * splits, at_once) * (divide_up(k_tiles, splits) + 2);
  };
  // The partial sums stay under a quarter of what the blocks read in 16 bits. While L2 holds them,
  // they may come to all of it.
  const int64_t rows = std::min<int64_t>(problem.rows, whole.tiles.rows());
  const int64_t columns = std::min<int64_t>(problem.columns, whole.tiles.columns());
  const int64_t read = 2 * problem.depth * (rows + columns);
  const int64_t room = std::max(read / 4, std::min(read, (2 << 20) / tiles));
  const int64_t most =
      std::min({k_tiles, kMostWaves * at_once / tiles, room / (4 * rows * columns)});
  int64_t best = divide_up(k_tiles, kMostKTiles);
  for (int64_t splits = best + 1; splits <= most; ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  return best;
}

}  // namespace voltur::plan
