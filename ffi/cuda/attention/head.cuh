// One head of one batch row, and where its matrices are.
#pragma once

#include "cuda/attention/attention.h"
#include "cuda/common/tile_copy.cuh"

namespace voltur {

struct Head {
  int group, batch, head;

  VOLTUR_DEVICE int64_t offset(const AttentionStrides& strides) const {
    return group * strides.group + batch * strides.batch + head * strides.head;
  }

  template <class T>
  VOLTUR_DEVICE Matrix<T> matrix(T* data, const AttentionStrides& strides, int rows,
                                 int columns) const {
    return {data + offset(strides), strides.row, rows, columns};
  }

  VOLTUR_DEVICE Head key_head(const AttentionArguments& args) const {
    return {group, batch, args.heads_per_key_head == 1 ? head : head / args.heads_per_key_head};
  }

  VOLTUR_DEVICE Matrix<const Half> queries(const AttentionArguments& args) const {
    return matrix(args.query, args.query_strides, args.queries, args.key_dim);
  }
  VOLTUR_DEVICE Matrix<const Half> keys(const AttentionArguments& args) const {
    return key_head(args).matrix(args.key, args.key_strides, args.keys, args.key_dim);
  }
  VOLTUR_DEVICE Matrix<const Half> values(const AttentionArguments& args) const {
    return key_head(args).matrix(args.value, args.value_strides, args.keys, args.value_dim);
  }
  VOLTUR_DEVICE Matrix<Half> output(const AttentionArguments& args) const {
    return matrix(args.output, args.output_strides, args.queries, args.value_dim);
  }

  // Where a score's bias or mask is.
  VOLTUR_DEVICE int64_t offset(const AttentionStrides& strides, int query, int key) const {
    return offset(strides) + int64_t{query} * strides.row + key * strides.column;
  }
};

}  // namespace voltur
