// What a card's table holds. The tables are sm70.h, sm75.h and sm80.h.
#pragma once

#include <cstddef>

#include "plan/tiles/attention.h"
#include "plan/tiles/gemm.h"

namespace voltur::plan {

// Short names for the tables.
constexpr Pass kForward = Pass::kForward, kBwdDq = Pass::kBwdDq, kBwdDkv = Pass::kBwdDkv;
constexpr BiasPath kNone = BiasPath::kNone, kAligned = BiasPath::kAligned,
                   kGeneral = BiasPath::kGeneral;

// A kernel is compiled for each row, in float16 and in bfloat16. Rows cost compile time, so only
// those that pay exist. A row marked as rescaled replaces the one above it for bfloat16. A row of
// the general path also serves the trimmed dims below it, and may itself have such a dim.
class AttentionTable {
 public:
  constexpr AttentionTable() = default;
  template <size_t kSize>
  constexpr AttentionTable(const AttentionTiles (&rows)[kSize]) : rows_(rows), size_(kSize) {}

  constexpr int size() const { return size_; }
  constexpr const AttentionTiles& row(int index) const { return rows_[index]; }

  // The first row that is wide enough, or -1.
  constexpr int find(Pass pass, int head_dim, BiasPath bias) const {
    for (int i = 0; i < size_; ++i) {
      if (rows_[i].pass == pass && rows_[i].bias == bias && rows_[i].head_dim >= head_dim) return i;
    }
    return -1;
  }

  constexpr AttentionTiles tiles(int index, bool rescaled) const {
    const bool replaced = rescaled && index + 1 < size_ && rows_[index + 1].rescaled;
    AttentionTiles result = rows_[index + replaced];
    result.rescaled = rescaled;
    result.head_dim = power_of_two_from(result.head_dim);
    return result;
  }

 private:
  const AttentionTiles* rows_ = nullptr;
  int size_ = 0;
};

struct CardTiles {
  AttentionTable attention, paged_decode, paged_prefill;
  BiasGradientTiles bias_gradient;
  GemmTiles gated, deep_gated, gated_backward, deep_gated_backward;  // deep: past kStationaryDepth
  GemmTiles single;                                                  // with one weight matrix
  ResidentATiles resident_a;
};

}  // namespace voltur::plan
