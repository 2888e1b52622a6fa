// One head of one batch row, and where its arrays are.
#pragma once

#include "cuda/attention/attention.h"
#include "cuda/common/tile_copy.cuh"

namespace voltur {

struct Head {
  int group, batch, head;
  int shift = 0;  // the position of its first query; the kernels that take none fold this away

  VOLTUR_DEVICE Head shifted(const AttentionArguments& args) const {
    const int own = entry(args.query_offset, 0), most = plan::kMaxQueryOffset;
    return {group, batch, head, std::min(std::max(own, -most), most)};
  }

  VOLTUR_DEVICE Band band(const AttentionArguments& args) const {
    return {args.band.low + shift, args.band.high + shift, args.band.width};
  }

  template <class T>
  VOLTUR_DEVICE int64_t offset(const Strided<T>& array, int row = 0, int column = 0) const {
    return group * array.group + batch * array.batch + head * array.head +
           int64_t{row} * array.row + column * array.column;
  }

  template <class T>
  VOLTUR_DEVICE T* at(const Strided<T>& array, int row = 0, int column = 0) const {
    return array.data + offset(array, row, column);
  }

  template <class T>
  VOLTUR_DEVICE Matrix<T> matrix(const Strided<T>& array, int rows, int columns) const {
    return {at(array), array.row, rows, columns};
  }

  // The same for an array that holds T.
  template <class T, class Stated>
  VOLTUR_DEVICE Matrix<T> matrix_of(const Strided<Stated>& array, int rows, int columns) const {
    return {reinterpret_cast<T*>(array.data) + offset(array), array.row, rows, columns};
  }

  // The head's entry in an array that may be absent.
  template <class T>
  VOLTUR_DEVICE T entry(const Strided<const T>& array, T if_absent) const {
    return array.data == nullptr ? if_absent : global_load<T>(at(array));
  }

  VOLTUR_DEVICE int length(const Strided<const int>& lengths, int all) const {
    return std::min(std::max(entry(lengths, all), 0), all);
  }
  VOLTUR_DEVICE int queries(const AttentionArguments& args) const {
    return length(args.query_lengths, args.queries);
  }
  // Those that lie past the band of the last query count as past the length.
  VOLTUR_DEVICE int keys(const AttentionArguments& args) const {
    return std::min(length(args.key_lengths, args.keys),
                    std::max(queries(args) + band(args).high, 0));
  }

  VOLTUR_DEVICE float scale(const AttentionArguments& args) const {
    return args.scale * entry(args.scale_factor, 1.0f);
  }

  // The first column of this call's section.
  VOLTUR_DEVICE int section(const AttentionArguments& args) const {
    return std::min<uint32_t>(entry(args.section, 0), plan::kMaxAxis) / kWarpSize * kWarpSize;
  }

  VOLTUR_DEVICE Head key_head(const AttentionArguments& args) const {
    return {group, batch, args.heads_per_key_head == 1 ? head : head / args.heads_per_key_head,
            shift};
  }
  // Of a key head, one of the query heads that read it.
  VOLTUR_DEVICE Head member(int heads_per_key_head, int index) const {
    return {group, batch, head * heads_per_key_head + index, shift};
  }

  VOLTUR_DEVICE float bias(const AttentionArguments& args, int query, int key) const {
    return load_any({args.bias.data, args.bias_dtype}, offset(args.bias, query, key), 0);
  }
};

}  // namespace voltur
