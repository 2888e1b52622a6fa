#include "host/meter.h"

#include <dlfcn.h>

#include <algorithm>
#include <fstream>

#include "host/machine.h"
#include "library.h"

namespace voltur::host {
namespace {

constexpr int kBanks = 32, kPassBytes = 4 * kBanks, kSectorBytes = 32;

std::string log_path;
bool with_dram;

}  // namespace

thread_local Meter* meter;

// Meters all later launches into this file, or none if the path is empty. DRAM's traffic takes two
// waves of blocks to learn, and the rest one block.
VOLTUR_EXPORT void voltur_meter(const char* path, bool dram) {
  log_path = path;
  with_dram = dram;
}

bool is_metering() { return !log_path.empty(); }

// A wave is taken to be eight warps on each multiprocessor.
Meter::Meter(const plan::Launch& shape, const plan::Card& card)
    : shape_(shape),
      card_(card),
      wave_(card.multiprocessors * std::max(256 / shape.threads, 1)),
      sampled_(with_dram ? std::min(2 * wave_, shape.blocks) : 1) {}

void Meter::note(const void* site, bool shared, int lane, uintptr_t address, int size) {
  auto found = sites_.find(site);
  if (found == sites_.end()) found = sites_.emplace(site, Site{shared, size}).first;
  Site& own = found->second;
  if (own.count == 0) busy_.push_back(&own);
  own.addresses[lane].push_back(address);
  own.count = std::max(own.count, own.addresses[lane].size());
}

void Meter::shared_access(const void* site, int lane, uint32_t offset, int size) {
  note(site, true, lane, offset, size);
}

// L1 is taken to serve a block's repeated reads, and L2 those of a wave.
void Meter::global_access(const void* site, int lane, const void* address, int size, bool writing) {
  note(site, false, lane, reinterpret_cast<uintptr_t>(address), size);
  const uintptr_t sector = reinterpret_cast<uintptr_t>(address) / kSectorBytes * 2 + writing;
  if (!block_sectors_.insert(sector).second) return;
  ++l2_sectors_;
  dram_sectors_ += wave_sectors_.insert(sector).second && cached_sectors_.count(sector) == 0;
}

// Lanes go in groups that ask for 128 bytes. A group takes a pass for each word in its busiest bank
// of shared memory, or for each four sectors that it touches.
void Meter::count_instruction(const Site& site, size_t index) {
  const int group = std::clamp(kPassBytes / site.size, 1, plan::kWarpSize);
  for (int first = 0; first < plan::kWarpSize; first += group) {
    uintptr_t units[plan::kWarpSize], *end = units;
    // Aligned vectors meet in all their banks or in none, so their first words decide.
    int words[kBanks] = {}, passes = 0;
    for (int lane = first; lane < first + group; ++lane) {
      if (index >= site.addresses[lane].size()) continue;
      const uintptr_t unit = site.addresses[lane][index] / (site.shared ? 4 : kSectorBytes);
      if (std::find(units, end, unit) != end) continue;
      *end++ = unit;
      passes = std::max(passes, ++words[unit % kBanks]);
    }
    if (!site.shared) {
      global_passes_ += (end - units) / 4.0;
    } else if (passes > 0) {
      shared_passes_ += passes;
      conflict_passes_ += passes - 1;
    }
  }
}

void Meter::warp_met() {
  for (Site* site : busy_) {
    for (size_t index = 0; index < site->count; ++index) count_instruction(*site, index);
    for (auto& lane : site->addresses) lane.clear();
    site->count = 0;
  }
  busy_.clear();
}

// Only the second wave counts for DRAM. It finds the first one's sectors in L2 if they all fit.
void Meter::block_ended() {
  block_sectors_.clear();
  if (++ended_ != wave_ || sampled_ < 2 * wave_) return;
  if (wave_sectors_.size() * kSectorBytes <= static_cast<size_t>(card_.l2_bytes)) {
    cached_sectors_ = wave_sectors_;
  }
  wave_sectors_.clear();
  dram_sectors_ = 0;
}

void Meter::write(const void* kernel) const {
  Dl_info library;
  dladdr(kernel, &library);
  const double times = static_cast<double>(shape_.blocks) / sampled_;
  const double dram_times = sampled_ == 2 * wave_ ? 2 * times : times;
  std::ofstream(log_path, std::ios::app)
      << "{\"address\": "
      << static_cast<const char*>(kernel) - static_cast<char*>(library.dli_fbase)
      << ", \"threads\": " << shape_.threads                       //
      << ", \"shared_bytes\": " << shape_.shared_bytes             //
      << ", \"operations\": " << times * operations_               //
      << ", \"shared_passes\": " << times * shared_passes_         //
      << ", \"conflict_passes\": " << times * conflict_passes_     //
      << ", \"global_passes\": " << times * global_passes_         //
      << ", \"l2_bytes\": " << times * l2_sectors_ * kSectorBytes  //
      << ", \"dram_bytes\": " << dram_times * dram_sectors_ * kSectorBytes << "}\n";
}

}  // namespace voltur::host
