// The keys of one split, 16 at a step and each looked up on its own: those of a selection, or else
// all that the rows reach.
#pragma once

#include "cuda/paged/rows.cuh"

namespace voltur {

// Lanes n and n + 16 follow a step's key n. A selection's entry is read two steps ahead, and the
// table's entry one, so that no read waits for another.
class KeyStream {
  static constexpr int kStep = plan::GatherTiles::kStep;

 public:
  // Both are negative if the key does not exist, or if no row can see it.
  struct Key {
    int index, slot;
  };

  VOLTUR_DEVICE KeyStream(const PagedArguments& args, const PagedRows& place,
                          const Sequence& sequence, int last_token)
      : args_(args), sequence_(sequence) {
    const int token = place.token(args, place.warp_row);
    const int first_token = std::max(token, sequence.first_token);
    least_position_ = Reach(args, sequence, first_token).least_position;
    end_ = first_token > last_token
               ? 0
               : std::min(last_key(args, sequence.length, last_token) + 1, sequence.keys());
    selected_ = Head{place.group, place.sequence, place.key_head}.at(args.selected, token);
    const int count = args.selected.data != nullptr && end_ > 0 ? args.selected_keys : end_;
    const int all_steps = (count + kStep - 1) / kStep, splits = args.splits.value;
    const int share = std::max((all_steps + splits - 1) / splits, plan::kLeastSplitKeys / kStep);
    const int first = std::min(place.split * share, all_steps);
    steps_ = std::min(share, all_steps - first);
    stop_ = std::min((first + steps_) * kStep, count);
    number_ = first * kStep + lane_index() % kStep;
    choose();
    look_up();
  }

  VOLTUR_DEVICE int steps() const { return steps_; }

  VOLTUR_DEVICE Key next() {
    const Key key =
        sequence_.is_page(page_) ? Key{key_, int(sequence_.slot(page_, key_))} : Key{-1, -1};
    look_up();
    return key;
  }

 private:
  VOLTUR_DEVICE void choose() {
    uint32_t index = number_;
    offset_ = divmod(index, args_.selected_size);
    chosen_ = number_ >= stop_                 ? -1
              : args_.selected.data != nullptr ? global_load<int>(selected_ + index)
                                               : int(index);
  }

  VOLTUR_DEVICE void look_up() {
    const int64_t key = int64_t{chosen_} * args_.selected_size.value + offset_;
    key_ = key >= 0 && key < end_ ? key : end_;
    // A slot that no row sees may hold NaN.
    page_ =
        sequence_.fetch_page(key_, paged_mask(args_, least_position_).onward(key_) & 1 ? end_ : 0);
    number_ += kStep;
    choose();
  }

  const PagedArguments& args_;
  const Sequence& sequence_;
  const int* selected_;
  int least_position_, end_;   // the second is a key
  int steps_, number_, stop_;  // the last two count through the selection's keys
  int chosen_, offset_, key_, page_;
};

}  // namespace voltur
