// The operands that the paged handlers start with: the keys' and the values' pages [group, page,
// slot, key head, dim], the table [group, batch, pages], the lengths and the optional query lengths
// [group, batch], and two optional scales [group, key head]. A latent cache has no values' pages.
#pragma once

#include "cuda/paged/paged.h"
#include "handler.h"

namespace voltur {

constexpr size_t kCacheOperands = 7;

// `queries` is a result or an operand [group, batch, tokens, heads, dim].
struct PagedCache {
  PagedCache(const Call& call, const Buffer& queries, int64_t groups, bool is_dense = false,
             int64_t rope_dim = 0)
      : call(call),
        keys(call.operand(0, "k_pages", 5, or_bytes({queries.dtype()})).required()),
        values(call.operand(1, "v_pages", 5, {keys.dtype()})) {
    const Buffer table = call.operand(2, "page_table", 3, {Dtype::kInt32}).required();
    const int64_t dim = queries.size(4);
    if (rope_dim > 0) {
      require(!values.present() && keys.size(3) == 1, "a latent cache has one pool, of one head");
    } else {
      values.required();
    }
    problem = {groups,
               queries.size(1),
               queries.size(2),
               queries.size(3),
               keys.size(3),
               dim,
               rope_dim > 0 ? dim : values.size(4),
               keys.size(2),
               table.size(2),
               is_dense,
               rope_dim};
    plan::check_limits(problem);
    plan::require_within("the number of pages", keys.size(1), plan::kMaxAxis);
    require(problem.heads % problem.key_heads == 0, "the key heads must divide the query heads");
    const Axis group = or_one(groups);
    expect_pages(keys, group, dim + rope_dim);
    expect_pages(values, group, problem.value_dim);
    const auto lengths = [&](size_t index, const char* name) {
      return call.operand(index, name, 2, {Dtype::kInt32}).expect({group, {problem.batch}});
    };
    sequences = {table.expect({group, {problem.batch}}).grouped<const int>(),
                 lengths(3, "lengths").required().grouped<const int>(),
                 lengths(4, "query_lengths").grouped<const int>(),
                 floats(5, "k_scale", problem.key_heads),
                 floats(6, "v_scale", problem.key_heads),
                 queries.dtype(),
                 keys.dtype(),
                 int(problem.batch),
                 int(problem.tokens),
                 int(problem.heads),
                 int(problem.key_heads),
                 int(problem.key_dim),
                 int(problem.value_dim),
                 int(keys.size(1)),
                 int(problem.table_pages),
                 FastDivmod(problem.page_size)};
  }

  const Buffer& expect_pages(const Buffer& pages, Axis group, int64_t dim) const {
    return pages.expect({group, {keys.size(1)}, {problem.page_size}, {problem.key_heads}, {dim}});
  }

  Grouped<const float*> floats(size_t index, const char* name, int64_t size) const {
    return call.operand(index, name, 2, {Dtype::kFloat32})
        .expect({or_one(problem.groups), {size}})
        .grouped<const float>();
  }

  // [group, batch, tokens]
  Grouped<const int*> positions(size_t index) const {
    return call.operand(index, "positions", 3, {Dtype::kInt32})
        .expect({or_one(problem.groups), {problem.batch}, {problem.tokens}})
        .grouped<const int>();
  }

  static Dtypes or_bytes(Dtypes dtypes) {
    dtypes.insert(dtypes.end(), kByteDtypes.begin(), kByteDtypes.end());
    return dtypes;
  }

  const Call& call;
  Buffer keys, values;
  plan::PagedProblem problem;
  Sequences sequences;
};

}  // namespace voltur
