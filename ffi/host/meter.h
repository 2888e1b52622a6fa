// Counts what a launch would ask of the planned card's memory, for tools/cards.py. A metered launch
// runs only some blocks from the middle of its grid and skips its products, so its results are
// worthless.
#pragma once

#include <array>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "plan/card.h"

namespace voltur::host {

class Meter {
 public:
  Meter(const plan::Launch& shape, const plan::Card& card);

  int64_t first_block() const { return (shape_.blocks - sampled_) / 2; }
  int64_t end_block() const { return first_block() + sampled_; }

  // `site` tells the kernel's accesses apart, so that lanes which skip one stay in step.
  void shared_access(const void* site, int lane, uint32_t offset, int size);
  void global_access(const void* site, int lane, const void* address, int size, bool writing);
  // For an instruction of the whole warp whose addresses are not documented.
  void shared_passes(int count) { shared_passes_ += count; }
  void product(int operations) { operations_ += operations; }

  // Joins the lanes' accesses since the warp last met into instructions.
  void warp_met();
  void block_ended();
  // Appends a line of JSON, with the counts scaled to the whole grid.
  void write(const void* kernel) const;

 private:
  struct Site {
    bool shared;
    int size;
    size_t count = 0;  // of the lane that came most often
    std::array<std::vector<uintptr_t>, plan::kWarpSize> addresses{};
  };

  void note(const void* site, bool shared, int lane, uintptr_t address, int size);
  void count_instruction(const Site& site, size_t index);

  const plan::Launch shape_;
  const plan::Card card_;
  const int64_t wave_, sampled_;  // the blocks that the card runs at once, and those that we do
  int64_t ended_ = 0;
  std::unordered_map<const void*, Site> sites_;
  std::vector<Site*> busy_;
  std::unordered_set<uintptr_t> block_sectors_, wave_sectors_, cached_sectors_;
  double operations_ = 0, shared_passes_ = 0, conflict_passes_ = 0, global_passes_ = 0;
  double l2_sectors_ = 0, dram_sectors_ = 0;
};

// That of the running launch, if it is metered.
extern thread_local Meter* meter;

}  // namespace voltur::host
