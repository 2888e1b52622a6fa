// One sequence's lengths and its row of the page table, whatever they hold.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/paged/paged.h"

namespace voltur {

template <class T>
VOLTUR_DEVICE T entry(const Grouped<const T*>& array, int group, int64_t index, T if_absent) {
  return array.data == nullptr ? if_absent
                               : global_load<T>(array.data + group * array.group_stride + index);
}

struct Sequence {
  const Sequences& all;
  const int* table;
  int length;       // counting the new tokens
  int first_token;  // those before it are padding

  VOLTUR_DEVICE Sequence(const Sequences& all, int group, int index)
      : all(all),
        table(all.table.data + group * all.table.group_stride + int64_t{index} * all.table_pages) {
    const auto within = [](int count, int most) {
      return count < 0 ? 0 : count < most ? count : most;
    };
    length = within(entry(all.lengths, group, index, 0), plan::kMaxAxis);
    const int real = within(entry(all.query_lengths, group, index, all.tokens), all.tokens);
    first_token = all.tokens - (all.has_own_slots ? within(real, length) : real);
  }

  VOLTUR_DEVICE int position(int token) const { return length - all.tokens + token; }

  // That have a slot in the table.
  VOLTUR_DEVICE int keys() const {
    return std::min<int>(length, all.table_pages * all.page_size.value);
  }

  // The two phases of finding a key's slot in the pool. Its page is negative past `end`.
  VOLTUR_DEVICE int fetch_page(uint32_t key, int end) const {
    const bool exists = int(key) < end;
    divmod(key, all.page_size);
    return exists ? global_load<int>(table + key) : -1;
  }
  VOLTUR_DEVICE bool is_page(int page) const { return uint32_t(page) < uint32_t(all.pages); }
  VOLTUR_DEVICE int64_t slot(int page, uint32_t key) const {
    return int64_t{page} * all.page_size.value + divmod(key, all.page_size);
  }
};

}  // namespace voltur
