// Rotates the new tokens' queries and keys, and writes their keys and values to their slots.
#include "cuda/common/byte_format.cuh"
#include "cuda/paged/sequence.cuh"

namespace voltur {

constexpr int kQueryPart = 0, kValuePart = 2;

template <class T, int kCount>
VOLTUR_DEVICE void read_run(const T* at, float* values) {
  const auto run = global_load<Vector<T, kCount>>(at);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = to_float(run.element[i]);
}

// Turns the eight numbers of a head from `column` on.
template <class T>
VOLTUR_DEVICE void rotate(const AppendArguments& args, const T* head, int column, const float* cos,
                          const float* sin, float (&values)[kChunkElements]) {
  const int half = args.rotated / 2;
  float others[kChunkElements] = {}, cosines[kChunkElements], sines[kChunkElements] = {};
  if (!args.interleaved && half % kChunkElements == 0) {
    const int angle = column < half ? column : column - half;
    read_run<T, kChunkElements>(head + (column < half ? column + half : angle), others);
#pragma unroll
    for (int i = 0; i < kChunkElements; i += 4) {
      read_run<float, 4>(cos + angle + i, cosines + i);
      read_run<float, 4>(sin + angle + i, sines + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kChunkElements; ++i) {
      const int own = column + i, angle = args.interleaved ? own / 2
                                          : own < half     ? own
                                                           : own - half;
      cosines[i] = own < args.rotated ? global_load<float>(cos + angle) : 1;
      if (own >= args.rotated) continue;
      sines[i] = global_load<float>(sin + angle);
      others[i] = args.interleaved
                      ? values[i ^ 1]
                      : to_float(global_load<T>(head + (own < half ? own + half : angle)));
    }
  }
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    const bool first = args.interleaved ? i % 2 == 0 : column + i < half;
    values[i] = fmaf(values[i], cosines[i], (first ? -others[i] : others[i]) * sines[i]);
  }
}

template <class T>
VOLTUR_KERNEL(plan::kAppendThreads, 1)
paged_append_kernel(const AppendArguments args) {
  const int query_width = args.heads * args.key_dim, key_width = args.key_heads * args.key_dim;
  const int value_width = args.key_heads * args.value_dim;
  uint64_t index = uint64_t{block_index()} * plan::kAppendThreads + thread_index();
  int column =
      divmod(index, (query_width + key_width + value_width) / kChunkElements) * kChunkElements;
  Half* query = args.query + index * query_width + column;
  const int token = divmod(index, args.tokens), own = divmod(index, args.batch), group = index;
  if (group >= args.groups) return;
  const int part = (column >= query_width) + (column >= query_width + key_width);
  column -= part == kQueryPart ? 0 : part == kValuePart ? query_width + key_width : query_width;

  const Sequence sequence(args, group, own);
  const int position = sequence.position(token);
  const uint32_t angle = entry(args.positions, group, int64_t{own} * args.tokens + token, position);
  if (token < sequence.first_token || angle >= uint32_t(args.angles)) {
    if (part == kQueryPart) global_store(query, Chunk{});
    return;
  }
  const auto choose = [&](auto q, auto k, auto v) {
    return part == kQueryPart ? q : part == kValuePart ? v : k;
  };
  const Grouped<const Half*> source = choose(args.parts[0], args.parts[1], args.parts[2]);
  const T* at = reinterpret_cast<const T*>(source.data) + group * source.group_stride +
                (int64_t{own} * args.tokens + token) *
                    choose(args.pitches[0], args.pitches[1], args.pitches[2]) +
                column;
  float values[kChunkElements];
  read_run<T, kChunkElements>(at, values);
  const int dim = part == kValuePart ? args.value_dim : args.key_dim, in_head = column % dim;
  if (part != kValuePart && in_head < args.rotated) {
    const int64_t angles = int64_t{angle} * (args.rotated / 2);
    rotate(args, at - in_head, in_head, args.cos.data + group * args.cos.group_stride + angles,
           args.sin.data + group * args.sin.group_stride + angles, values);
  }
  if (part == kQueryPart) return global_store(query, round_to<T>(values));

  const int page = sequence.fetch_page(position, sequence.keys());
  if (!sequence.is_page(page)) return;
  const int64_t slot =
      int64_t{group} * args.pages * args.page_size.value + sequence.slot(page, position);
  const int64_t offset = slot * choose(0, args.key_pitch, args.value_pitch) + column;
  void* pages = part == kValuePart ? args.values : args.keys;
  if (!is_byte(args.page_dtype))
    return global_store(static_cast<T*>(pages) + offset, round_to<T>(values));
  const Grouped<const float*> scales = choose(args.key_scales, args.key_scales, args.value_scales);
  const float scale = entry(scales, group, column / dim, 1.0f);
  Vector<uint8_t, kChunkElements> bytes;
#pragma unroll
  for (int i = 0; i < kChunkElements; ++i) {
    bytes.element[i] = to_byte(args.page_dtype, values[i] / scale);
  }
  global_store(static_cast<uint8_t*>(pages) + offset, bytes);
}

void launch_append(const plan::Launch& shape, const AppendArguments& args, Stream stream) {
  launch(dispatch_dtype<Half, BFloat>(
             args.dtype, [](auto type) { return paged_append_kernel<decltype(type)>; }),
         shape, stream, args);
}

}  // namespace voltur
