// The results of paged attention: a split's, and a query's final ones.
#pragma once

#include "cuda/paged/rows.cuh"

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

template <class Place, class Softmax, class Output>
VOLTUR_DEVICE void store_rows(const PagedArguments& args, const Softmax& softmax,
                              const Output& output) {
  const Place place(args);
  const int first_token = Sequence(args, place.group, place.sequence).first_token;
  const bool whole = args.partial == nullptr;
  const int column = place.first_column + Output::first_column();
  const float value_scale =
      byte_unit(args.page_dtype) * entry(args.value_scales, place.group, place.key_head, 1.0f);
#pragma unroll
  for (int i = 0; i < Output::kLaneRows; ++i) {
    const int row = place.warp_row + Output::first_row() + Output::row(i);
    RowStatistics statistics = softmax.statistics(i);
    if (row >= place.rows) continue;
    const bool real = place.token(args, row) >= first_token;
    if (!real) statistics = {kLowest, 0};
    const float sink =
        whole && real ? entry(args.results.sinks, place.group, place.head(args, row), -kInfinity)
                      : -kInfinity;
    const float factor = close_row(statistics, sink) * softmax.output_scale(i) * value_scale;
    const int64_t query =
        int64_t{place.group} * args.batch * args.tokens * args.heads + place.query(args, row);
    const int64_t part = query * args.splits.value + place.split;
    // A row_sum of -1 marks padding, which has no sink either.
    if (column == 0)
      whole ? store_lse(args.results, query, statistics)
            : global_store(args.statistics + part, real ? statistics : RowStatistics{kLowest, -1});
    if (!whole && statistics.row_sum == 0) continue;
#pragma unroll
    for (int j = 0; j < Output::kLaneColumns; j += 2) {
      if (column + Output::column(j) >= args.value_dim) continue;
      const int64_t at = part * args.value_dim + column + Output::column(j);
      const Vector<float, 2> pair{
          {real ? output.at[i][j] * factor : 0, real ? output.at[i][j + 1] * factor : 0}};
      whole ? store_pair(args.results, args.dtype, at, pair.element[0], pair.element[1])
            : global_store(args.partial + at, pair);
    }
  }
}

}  // namespace voltur
