// One pass over the keys or the queries, ahead of the attention kernels. It converts what
// the tensor cores lack, and finds the backward pass's terms. A block takes 32 rows, and a thread
// one chunk of each array. Rows past the length are neither read nor written.
#include "cuda/attention/amax.cuh"
#include "cuda/attention/float32.cuh"

namespace voltur {

using plan::kAmaxRows;

namespace {

// A larger row_max would show its rounding in the weights if it were folded into the shift.
constexpr float kLargestFoldedMax = 128;

struct RowChunk {
  Head head;
  int lanes, block_row, row, column;
  bool exists, inside;  // the head; and the row, within the length

  VOLTUR_DEVICE explicit RowChunk(const PrepareArguments& args) : lanes(1 << args.lanes_log2) {
    block_row = thread_index() >> args.lanes_log2;
    column = (thread_index() & (lanes - 1)) * kChunkElements;
    uint32_t index =
        block_index() * (kAmaxRows >> args.tile_rows_log2) + (block_row >> args.tile_rows_log2);
    head.head = divmod(index, args.heads);
    row = (divmod(index, args.tiles) << args.tile_rows_log2) +
          (block_row & ((1 << args.tile_rows_log2) - 1));
    head.batch = divmod(index, args.batch);
    head.group = index;
    exists = head.group < args.groups;
    inside = exists && row < head.length(args.lengths, args.rows);
  }

  template <class T>
  VOLTUR_DEVICE Eight<T> load(const Strided<const Half>& array, int dim) const {
    if (!inside || column >= dim) return {};
    return Eight<T>::load(reinterpret_cast<const T*>(array.data) + head.offset(array, row, column));
  }

  VOLTUR_DEVICE void store(const Strided<Half>& array, int dim, const Chunk& fp16) const {
    global_store_if(inside && column < dim, head.at(array, row, column), fp16);
  }
};

// Gives all the block's rows the largest of their amaxes, if that costs none of them much range.
class SharedAmax {
 public:
  // Where only its product with another row matters, a row of zeros can take any amax. A value's
  // amax also says how much its key can add to an output.
  VOLTUR_DEVICE SharedAmax(const RowChunk& own, float amax, int table, bool is_value)
      : amax_(amax), table_(table * kAmaxRows * 4) {
    const bool any = !own.inside || (!is_value && amax_ == kMinAmax);
    if (own.column == 0) shared_store(table_ + own.block_row * 4, any ? 0.0f : amax_);
  }

  // After a barrier. Tells whether the rows keep their own.
  VOLTUR_DEVICE bool settle() {
    const float other = shared_load<float>(table_ + lane_index() * 4);
    const float largest = fmaxf(max_over_lanes(other), kMinAmax);
    const bool mixed = any_lane(other != 0 && other < largest * plan::kSharedAmaxRange);
    if (!mixed) amax_ = largest;
    return mixed;
  }

  VOLTUR_DEVICE float amax() const { return amax_; }

 private:
  float amax_;
  uint32_t table_;
};

template <class First, class Second>
VOLTUR_DEVICE float dot(const Eight<First>& first, const Eight<Second>& second, int lanes,
                        float factor = 1) {
  float a[kChunkElements], b[kChunkElements], sum = 0;
  first.widen(a);
  second.widen(b);
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) sum = fmaf(a[i], b[i] * factor, sum);
  return sum_over_lanes(sum, lanes);
}

}  // namespace

template <class T>
VOLTUR_KERNEL(kAmaxRows* kWarpSize, 1)
attention_prepare_keys_kernel(const PrepareKeysArguments args) {
  const RowChunk own(args);
  const Eight<T> key = own.load<T>(args.key, args.key_dim);
  const Eight<T> value = own.load<T>(args.value, args.value_dim);
  SharedAmax keys(own, key.amax(own.lanes), 0, false), values(own, value.amax(own.lanes), 1, true);
  sync_block();
  const bool keys_mixed = keys.settle(), values_mixed = values.settle();
  own.store(args.fp16_key, args.key_dim, key.in_fp16(keys.amax()));
  own.store(args.fp16_value, args.value_dim, value.in_fp16(values.amax()));
  const bool extreme = values.amax() > kPlainAmax || values.amax() < 1 / kPlainAmax;
  if (own.column == 0) {
    global_store(own.head.at(args.amaxes, 0, own.row),
                 KeyAmaxes::of(keys.amax(), values.amax(), keys_mixed || values_mixed || extreme));
  }
}

template <class T, bool kConverts>
VOLTUR_KERNEL(kAmaxRows* kWarpSize, 1)
attention_prepare_queries_kernel(const PrepareQueriesArguments args) {
  const RowChunk own(args);
  const Eight<T> output = own.load<T>(args.output, args.value_dim);
  const Eight<T> cotangent = own.load<T>(args.cotangent, args.value_dim);
  const bool has_upstream = args.upstream.data != nullptr;
  const Eight<T> upstream = has_upstream ? own.load<T>(args.upstream, args.value_dim) : cotangent;
  const Eight<T> query = kConverts ? own.load<T>(args.query, args.key_dim) : Eight<T>{};
  const RowStatistics row = own.inside
                                ? global_load<RowStatistics>(own.head.at(args.statistics, own.row))
                                : RowStatistics{};
  QueryTerms terms{row.row_max, -fast_log2(row.row_sum), dot(output, upstream, own.lanes), 1};
  if (row.row_sum == 0) terms = {0, -kInfinity, 0, 1};
  if (fabsf(terms.row_max) < kLargestFoldedMax) {
    terms.shift = fmaf(-terms.row_max, kLog2E, terms.shift);
    terms.row_max = 0;
  }
  constexpr uint32_t kRowMaxes = kAmaxRows * 4;  // after the table of amaxes
  if (own.column == 0) shared_store(kRowMaxes + own.block_row * 4, terms.row_max);
  if constexpr (kConverts) {
    SharedAmax queries(own, query.amax(own.lanes), 0, false);
    const float amax = cotangent.amax(own.lanes);
    const Eight<Half> rounded{{cotangent.in_fp16(amax)}};
    own.store(args.fp16_cotangent, args.value_dim, rounded.chunk[0]);
    sync_block();
    terms.amax = queries.settle() ? -1 : 1;
    terms.amax *= queries.amax();
    own.store(args.fp16_query, args.key_dim, query.in_fp16(queries.amax()));
    terms.shift += fast_log2(amax);
    terms.delta *= factor_for(amax) / kFp16Amax;
    // delta cancels against sums of the rounded cotangent, so it must come from that too.
    if (sizeof(T) == 4 && !has_upstream) {
      const float delta = dot(output, rounded, own.lanes, 1 / kFp16Amax);
      if (row.row_sum != 0) terms.delta = delta;
    }
  } else {
    sync_block();
  }
  if (any_lane(shared_load<float>(kRowMaxes + lane_index() * 4) != 0))
    terms.amax = -fabsf(terms.amax);
  if (own.exists && own.row < args.rows && own.column == 0) {
    global_store(own.head.at(args.terms, own.row), terms);
  }
}

void launch_prepare_keys(const plan::Launch& shape, const PrepareKeysArguments& args,
                         Stream stream) {
  const auto instance = [](auto type) { return attention_prepare_keys_kernel<decltype(type)>; };
  launch(dispatch_dtype<BFloat, float>(args.dtype, instance), shape, stream, args);
}

void launch_prepare_queries(const plan::Launch& shape, const PrepareQueriesArguments& args,
                            Stream stream) {
  const auto instance = [](auto type) {
    return attention_prepare_queries_kernel<decltype(type), false>;
  };
  const auto converting = [](auto type) {
    return attention_prepare_queries_kernel<decltype(type), true>;
  };
  launch(args.fp16_query.data == nullptr ? dispatch_dtype<Half, BFloat, float>(args.dtype, instance)
                                         : dispatch_dtype<BFloat, float>(args.dtype, converting),
         shape, stream, args);
}

}  // namespace voltur
