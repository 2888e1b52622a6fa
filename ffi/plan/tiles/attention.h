// The tiles of the attention kernels: a block keeps some rows of the scores, and takes
// their columns a step at a time.
#pragma once

#include <algorithm>

#include "plan/card.h"

namespace voltur::plan {

enum class Pass {
  kForward,
  kBwdDq,   // the gradient of the queries
  kBwdDkv,  // the gradients of the keys and values; the rows are keys and the columns queries
};

// How the terms that differ from query to query reach the scores. A key mask works with all three.
enum class BiasPath {
  kNone,
  kAligned,  // rows of the queries' 16-bit dtype that start on 16-byte boundaries
  kGeneral,  // any bias, a mask per query, segments, an offset, dropout or a soft cap
};

// The general path also has kernels for these head dims. They keep the tiles of the next power of
// two, and leave out the matmuls of its padding.
inline constexpr int kTrimmedDims[] = {48, 80, 96, 112, 192};
// sm80 holds each kernel six times: for three dtypes, and as sm_80 and sm_90 code. It goes without.
constexpr bool trims(Architecture architecture) { return architecture != Architecture::kSm80; }

constexpr int kWarpStateBytes = 80;  // see cuda/attention/general.cuh

struct AttentionTiles {
  Pass pass;
  int head_dim;
  BiasPath bias;
  bool rescaled;  // bfloat16 or float32 as float16, whose amaxes take registers
  int warp_rows, row_warps;
  int resident_blocks;  // on one SM; this caps the registers
  int step;             // columns between two barriers; their visibility is one word
  int pieces;           // of a step, which the backward pass takes one after the other
  int in_registers;     // of the rows' one or two operands; the rest stay in shared memory
  // With one, a step is fetched only after the last is done, and ties up no registers.
  int stages;
  // Where registers are short: the forward pass fetches the next step only once the scores are
  // packed, and the general path its bias only after their matmul.
  bool fetches_late;
  bool always_mixed;  // the backward pass has no faster step for tiles that are not mixed
  int batch_rows;     // that share one bias tile
  // Parts of a result's head dim, each of which computes the scores again. They go to different
  // blocks in the forward pass, and to different warps in the others.
  int slices;
  int depth = head_dim;  // what the matmuls take of it

  // For arrays with this head dim.
  constexpr AttentionTiles trimmed(int dim) const {
    AttentionTiles result = *this;
    for (int own : kTrimmedDims) {
      if (bias == BiasPath::kGeneral && own >= dim && 2 * own > head_dim && own < result.depth) {
        result.depth = own;
      }
    }
    return result;
  }

  constexpr bool forward() const { return pass == Pass::kForward; }
  constexpr int rows() const { return warp_rows * row_warps; }
  constexpr int slice() const { return head_dim / slices; }
  constexpr int result_columns() const { return slices == 1 ? depth : slice(); }
  constexpr int warps() const { return row_warps * (forward() ? batch_rows : slices); }
  constexpr int threads() const { return kWarpSize * warps(); }

  // A stage of shared memory holds the columns' two operands for each batch row, a chunk per query
  // if those are the columns, and the bias or the general path's state.
  constexpr int pair_bytes() const {
    return step * (head_dim + (forward() ? slice() : head_dim)) * 2;
  }
  constexpr int bias_offset() const {
    return batch_rows * pair_bytes() + (pass == Pass::kBwdDkv ? step * kChunkBytes : 0);
  }
  constexpr int stage_bytes() const {
    if (bias == BiasPath::kGeneral) return bias_offset() + warps() * kWarpStateBytes;
    return bias_offset() + (bias == BiasPath::kAligned ? rows() * step * 2 : 0);
  }
  // The rows' operands follow the stages, or borrow them on their way to registers.
  constexpr int row_bytes() const { return batch_rows * rows() * head_dim * 2; }
  constexpr int row_offset() const {
    if (forward()) return stage_bytes() * (in_registers > 0 ? 1 : stages);
    return in_registers == 2 ? 0 : std::max(stages * stage_bytes() - in_registers * row_bytes(), 0);
  }
  constexpr int shared_bytes() const {
    return std::max(stages * stage_bytes(), row_offset() + (forward() ? 1 : 2) * row_bytes());
  }
};

// Narrow heads do so little work per score that the bias traffic decides their speed.
constexpr int kMaxNarrowDim = 32;
constexpr bool is_narrow(int head_dim) { return head_dim <= kMaxNarrowDim; }

// Whether the backward kernel can also sum each query's row of the logits' gradients.
constexpr bool sums_rows(const AttentionTiles& tiles) {
  return tiles.pass == Pass::kBwdDq && tiles.bias != BiasPath::kAligned && tiles.head_dim <= 128;
}

// A warp has 32 keys, and takes the head dim 32 at a time.
struct BiasGradientTiles {
  static constexpr int kSide = 32;
  int warp_queries, query_warps, key_warps;
  int resident_blocks;  // on one multiprocessor; this caps the registers

  constexpr int queries() const { return warp_queries * query_warps; }
  constexpr int keys() const { return kSide * key_warps; }
  constexpr int threads() const { return kWarpSize * query_warps * key_warps; }
  // Queries, cotangents, keys, values, and a chunk per query.
  constexpr int stage_bytes() const {
    return 2 * (queries() + keys()) * kSide * 2 + queries() * kChunkBytes;
  }
};

}  // namespace voltur::plan
