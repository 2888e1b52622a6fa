// The twin of ffi/cuda/arch/primitives.cuh for the CPU.
#pragma once

#include <cmath>
#include <cstring>

#include "cuda/common/types.h"
#include "host/half.h"
#include "host/machine.h"
#include "host/tensor.h"

#define VOLTUR_DEVICE inline
#define VOLTUR_KERNEL(threads, resident_blocks) void

namespace voltur {

constexpr plan::Card kHostCard = plan::planned_card(plan::Architecture{VOLTUR_ARCHITECTURE});

template <class Arguments>
void launch(void (*kernel)(Arguments), const plan::Launch& shape, Stream, Arguments args) {
  host::run(shape, kHostCard, reinterpret_cast<const void*>(kernel), [&] { kernel(args); });
}

// Few, so that small problems already give a block several tiles.
inline int query_multiprocessors() { return host::is_metering() ? kHostCard.multiprocessors : 2; }

// Threads

using host::block_index;
using host::sync_block;
using host::thread_index;

inline void sync_block_apart() { sync_block(); }

inline uint32_t unhoisted(uint32_t value) { return value; }

inline void sync_warp() {
  host::warp_collective([](void* const*) {}, nullptr);
}

// Gives every lane all lanes' values.
struct Gathered {
  uint32_t own, all[plan::kWarpSize];
};

inline Gathered gather_lanes(uint32_t value) {
  Gathered result;
  result.own = value;
  host::warp_collective(
      [](void* const* operands) {
        const auto lane = [&](int i) { return static_cast<Gathered*>(operands[i]); };
        for (int i = 0; i < plan::kWarpSize; ++i) lane(0)->all[i] = lane(i)->own;
        for (int i = 1; i < plan::kWarpSize; ++i) {
          std::memcpy(lane(i)->all, lane(0)->all, sizeof(Gathered::all));
        }
      },
      &result);
  return result;
}

inline uint32_t ballot(bool vote) {
  const Gathered votes = gather_lanes(vote);
  uint32_t bits = 0;
  for (int i = 0; i < plan::kWarpSize; ++i) bits |= votes.all[i] << i;
  return bits;
}

inline bool any_lane(bool vote) { return ballot(vote) != 0; }
inline uint32_t shuffle_xor(uint32_t value, int lanes) {
  return gather_lanes(value).all[(thread_index() % plan::kWarpSize) ^ lanes];
}
inline uint32_t shuffle(uint32_t value, uint32_t lane) {
  return gather_lanes(value).all[lane % plan::kWarpSize];
}
inline uint32_t warp_uniform(uint32_t value) { return gather_lanes(value).all[0]; }

// Memory

template <class T>
T global_load(const void* address) {
  return read_bytes<T>(host::global_bytes(address, sizeof(T), false));
}

template <class T>
void global_store(void* address, const T& value) {
  std::memcpy(host::global_bytes(address, sizeof(T), true), &value, sizeof(T));
}

inline void global_store_if(bool wanted, void* address, const Chunk& chunk) {
  if (wanted) global_store(address, chunk);
}

inline void global_store_pair(float* address, float low, float high) {
  struct alignas(8) Pair {
    float low, high;
  };
  global_store(address, Pair{low, high});
}

inline void prefetch_line(const void* address) { host::global_bytes(address, 1, false); }

template <class T>
T shared_load(uint32_t offset) {
  return read_bytes<T>(host::shared_bytes(offset, sizeof(T), sizeof(T)));
}

template <class T>
void shared_store(uint32_t offset, const T& value) {
  std::memcpy(host::shared_bytes(offset, sizeof(T), sizeof(T)), &value, sizeof(T));
}

inline void copy_async(uint32_t offset, const void* source, bool valid) {
  host::start_copy(offset, valid ? source : nullptr);
}

inline void wait_async_copies() { host::wait_copies(); }

// Arithmetic

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? x * 0 : x; }
inline float fast_log2(float x) { return std::log2(flushed(x)); }
inline float fast_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float fast_rsqrt(float x) { return 1 / std::sqrt(x); }
inline float relu(float x) { return x < 0 ? 0 : x; }

inline uint32_t pack_fp16(float low, float high) {
  return to_half(low).bits | uint32_t{to_half(high).bits} << 16;
}

inline uint32_t high_halves(uint32_t low, uint32_t high) { return low >> 16 | (high & 0xffff0000); }

inline uint32_t pack_bf16(float low, float high) {
  const auto to_even = [](float x) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    return std::isnan(x) ? 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1);
  };
  return high_halves(to_even(low), to_even(high));
}

inline void unpack_fp16(uint32_t pair, float& low, float& high) {
  low = half_of(&pair, 0);
  high = half_of(&pair, 1);
}

inline uint32_t spread_signs(uint32_t low, uint32_t high, int byte) {
  const int bit = 8 * byte + 7;
  return (low >> bit & 1) * 0xffff | (high >> bit & 1) * 0xffff0000;
}

}  // namespace voltur
