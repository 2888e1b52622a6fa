// Attention with too few scores to fill a tile, such as one query on four templates.
// A row takes one lane for every eight columns of its head, and no tensor core.
#include "cuda/attention/dropout.cuh"
#include "cuda/attention/float32.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/softmax.cuh"

namespace voltur {

template <class Arguments>
struct SmallArguments : Arguments {
  int row_lanes, block_threads;
};

// A lane's part of a row.
struct RowPart {
  float at[kChunkElements] = {};

  VOLTUR_DEVICE void add(float factor, const RowPart& other, float own_factor = 1) {
#pragma unroll
    for (int c = 0; c < kChunkElements; ++c) at[c] = fmaf(at[c], own_factor, factor * other.at[c]);
  }
};

template <class T>
struct SmallLane {
  Head head;
  int row, column, row_lanes;
  bool exists;  // lanes past the end still take part in the shuffles

  template <class Arguments>
  VOLTUR_DEVICE SmallLane(const Arguments& args, int heads, int rows) : row_lanes(args.row_lanes) {
    uint64_t index = uint64_t{block_index()} * args.block_threads + thread_index();
    column = divmod(index, row_lanes) * kChunkElements;
    row = divmod(index, rows);
    head.head = divmod(index, heads);
    head.batch = divmod(index, args.batch);
    exists = index < static_cast<uint64_t>(args.groups);
    head.group = exists ? index : 0;
    head = head.shifted(args);
  }

  VOLTUR_DEVICE RowPart load(const Head& of, const Strided<const Half>& array, int rows, int dim,
                             int from_row) const {
    const Matrix<const T> matrix = of.matrix_of<const T>(array, rows, dim);
    RowPart part;
    if (matrix.holds(from_row, column)) Eight<T>::load(matrix.at(from_row, column)).widen(part.at);
    return part;
  }

  VOLTUR_DEVICE void store(const Strided<Half>& target, int dim, const RowPart& sums,
                           float factor) const {
    if (!exists || target.data == nullptr || column >= dim) return;
    RowPart part;
    part.add(factor, sums);
    Eight<T>::store(head.matrix_of<T>(target, 0, 0).at(row, column), part.at);
  }

  VOLTUR_DEVICE float dot(const RowPart& a, const RowPart& b) const {
    float sum = 0;
#pragma unroll
    for (int c = 0; c < kChunkElements; ++c) sum = fmaf(a.at[c], b.at[c], sum);
    return sum_over_lanes(sum, row_lanes);
  }
};

struct SmallScore {
  bool visible;
  float logit, cap_slope;
  float kept;  // 0 if dropout drops the weight, else 1

  // `inside`: the query and the key are within their lengths.
  VOLTUR_DEVICE SmallScore(const AttentionArguments& args, const Head& head, int query, int key,
                           bool inside, float product)
      : cap_slope(1) {
    float scale = head.scale(args);
    const auto bit_in = [&](const Strided<const uint32_t>& words) {
      return words.data == nullptr ||
             global_load<uint32_t>(head.at(words, query / kWarpSize, key)) >> query % kWarpSize & 1;
    };
    const float flag =
        load_any({args.key_mask.data, Dtype::kBool}, head.offset(args.key_mask, 0, key), 1);
    visible = inside && flag != 0 && bit_in(args.mask) &&
              (TileMask<1, 1>(head.band(args), query).row(0).bits(key) & 1);
    if (args.query_segments.data != nullptr) {
      visible &= global_load<int>(head.at(args.query_segments, query)) ==
                 global_load<int>(head.at(args.key_segments, 0, key));
    }
    kept = bit_in(args.kept);
    if (args.seeds.data != nullptr) {
      const auto seeds = global_load<Words<2>>(head.at(args.seeds));
      if (dropout_word(seeds.word[0], query) * dropout_word(seeds.word[1], key) < args.drop_below) {
        kept = 0;
      }
    }
    if (args.soft_cap != 0) {
      product = soft_cap(product * scale, args.soft_cap);
      cap_slope = soft_cap_slope(product, args.soft_cap);
      scale = 1;
    }
    logit = fmaf(product, scale, head.bias(args, query, key));
  }
};

template <class T>
VOLTUR_KERNEL(128, 4)
attention_small_fwd_kernel(const SmallArguments<ForwardArguments> args) {
  const SmallLane<T> lane(args, args.heads, args.queries);
  const Head& head = lane.head;
  const int query = lane.row, key_count = head.keys(args);
  const bool alive = query < head.queries(args);
  const RowPart q = lane.load(head, args.query, args.queries, args.key_dim, query);
  const Head key_head = head.key_head(args);
  RowStatistics row{kLowest, 0};
  RowPart output;
#pragma unroll 2
  for (int key = 0; key < args.keys; ++key) {
    const RowPart k = lane.load(key_head, args.key, key_count, args.key_dim, key);
    const RowPart v = lane.load(key_head, args.value, key_count, args.value_dim, key);
    const SmallScore score(args, head, query, key, alive && key < key_count, lane.dot(q, k));
    if (!score.visible) continue;
    const float row_max = fmaxf(row.row_max, score.logit);
    const float factor = fast_exp2((row.row_max - row_max) * kLog2E);
    const float weight = fast_exp2((score.logit - row_max) * kLog2E);
    row = {row_max, fmaf(row.row_sum, factor, weight)};
    output.add(weight * score.kept, v, factor);
  }
  const float factor = close_row(row, alive ? head.entry(args.sinks, -kInfinity) : -kInfinity);
  lane.store(args.output, args.value_dim, output, factor);
  if (lane.exists && lane.column == 0 && args.statistics.data != nullptr) {
    global_store(head.at(args.statistics, query), row);
  }
}

template <class T, bool kBwdDkv>
VOLTUR_KERNEL(128, 4)
attention_small_bwd_kernel(const SmallArguments<BackwardArguments> args) {
  const SmallLane<T> lane(args, kBwdDkv ? args.key_heads : args.heads,
                          kBwdDkv ? args.keys : args.queries);
  const Head key_head = kBwdDkv ? lane.head : lane.head.key_head(args);
  const int queries = key_head.queries(args), keys = key_head.keys(args);
  float row_sum = 0;
  RowPart gradient, value_gradient;
#pragma unroll 1
  for (int member = 0; member < (kBwdDkv ? args.heads_per_key_head : 1); ++member) {
    const Head head = kBwdDkv ? key_head.member(args.heads_per_key_head, member) : lane.head;
#pragma unroll 1
    for (int other = 0; other < (kBwdDkv ? args.queries : args.keys); ++other) {
      const int query = kBwdDkv ? other : lane.row, key = kBwdDkv ? lane.row : other;
      const RowPart q = lane.load(head, args.query, queries, args.key_dim, query);
      const RowPart k = lane.load(key_head, args.key, keys, args.key_dim, key);
      const RowPart v = lane.load(key_head, args.value, keys, args.value_dim, key);
      const RowPart cotangent = lane.load(head, args.cotangent, queries, args.value_dim, query);
      const auto terms = global_load<QueryTerms>(head.at(args.terms, query));
      const SmallScore score(args, head, query, key, query < queries && key < keys, lane.dot(q, k));
      const float excess = fmaf(lane.dot(cotangent, v), score.kept, -terms.delta);
      if (!score.visible) continue;
      const float weight = weight_again(score.logit, terms);
      gradient.add(weight * excess * score.cap_slope, kBwdDkv ? q : k);
      value_gradient.add(weight * score.kept, cotangent);
      row_sum = fmaf(weight, excess, row_sum);
    }
  }
  lane.store(args.gradient, args.key_dim, gradient, lane.head.scale(args));
  if constexpr (kBwdDkv) {
    lane.store(args.value_gradient, args.value_dim, value_gradient, 1);
  } else if (lane.exists && lane.column == 0 && args.row_sums.data != nullptr) {
    global_store(lane.head.at(args.row_sums, lane.row), row_sum);
  }
}

template <class Arguments, class Choose>
void launch_small(const plan::AttentionPlan& plan, const Arguments& args, Stream stream,
                  Choose choose) {
  launch(
      dispatch_dtype<Half, BFloat, float>(args.dtype, choose), plan.launch, stream,
      SmallArguments<Arguments>{args, plan.tiles.head_dim / kChunkElements, plan.launch.threads});
}

void launch_small_attention(const plan::AttentionPlan& plan, const ForwardArguments& args,
                            Stream stream) {
  launch_small(plan, args, stream,
               [](auto type) { return attention_small_fwd_kernel<decltype(type)>; });
}

void launch_small_backward(const plan::AttentionPlan& plan, const BackwardArguments& args,
                           Stream stream) {
  launch_small(plan, args, stream, [&](auto type) {
    return plan.tiles.pass == plan::Pass::kBwdDkv
               ? attention_small_bwd_kernel<decltype(type), true>
               : attention_small_bwd_kernel<decltype(type), false>;
  });
}

}  // namespace voltur
