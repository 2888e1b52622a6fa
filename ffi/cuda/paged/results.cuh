// A query's final results.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/paged/sequence.cuh"

namespace voltur {

VOLTUR_DEVICE void store_lse(const PagedResults& results, int64_t query, const RowStatistics& row) {
  if (results.lse != nullptr) global_store(results.lse + query, row.row_max + logf(row.row_sum));
}

VOLTUR_DEVICE void store_pair(const PagedResults& results, Dtype dtype, int64_t index, float low,
                              float high) {
  if (dtype == Dtype::kFloat32) {
    return global_store(static_cast<float*>(results.output) + index, Vector<float, 2>{low, high});
  }
  global_store(
      static_cast<Half*>(results.output) + index,
      with_dtype<Half, BFloat>(dtype, [&](auto type) { return pack<decltype(type)>(low, high); }));
}

}  // namespace voltur
