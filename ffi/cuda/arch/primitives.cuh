// Everything that a kernel asks of the GPU. ffi/host/primitives.cuh is its twin for the CPU.
// Shared memory is addressed by byte offset.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/common/types.h"
#include "plan/card.h"

#define VOLTUR_DEVICE __device__ __forceinline__
#define VOLTUR_KERNEL(threads, resident_blocks) \
  __global__ void __launch_bounds__(threads, resident_blocks)

namespace voltur {

template <class Arguments>
void launch(void (*kernel)(Arguments), const plan::Launch& shape, Stream stream, Arguments args) {
  const auto* function = reinterpret_cast<const void*>(kernel);
  cudaError_t status = cudaSuccess;
  // The attribute belongs to the current device. Setting it on every launch needs no lock.
  if (shape.shared_bytes > (48 << 10)) {
    status = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  shape.shared_bytes);
  }
  if (status == cudaSuccess) {
    void* pointers[] = {&args};
    status = cudaLaunchKernel(function, dim3(shape.blocks), dim3(shape.threads), pointers,
                              shape.shared_bytes, static_cast<cudaStream_t>(stream));
  }
  if (status != cudaSuccess) {
    throw std::runtime_error("launching with " + std::to_string(shape.shared_bytes) +
                             " bytes of shared memory failed: " + cudaGetErrorString(status));
  }
}

inline int query_multiprocessors() {
  int device = 0, count = 0;
  cudaError_t status = cudaGetDevice(&device);
  if (status == cudaSuccess) {
    status = cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  }
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  return count;
}

// Threads

constexpr uint32_t kAllLanes = 0xffffffff;

VOLTUR_DEVICE uint32_t thread_index() { return threadIdx.x; }
// What is computed from this is not hoisted out of loops, where it would tie up registers.
VOLTUR_DEVICE uint32_t unhoisted(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}
VOLTUR_DEVICE uint32_t block_index() { return blockIdx.x; }
VOLTUR_DEVICE void sync_block() { asm volatile("bar.sync 0;" ::: "memory"); }
// The same where different warps may wait at different places in the code.
VOLTUR_DEVICE void sync_block_apart() { asm volatile("barrier.sync 0;" ::: "memory"); }
VOLTUR_DEVICE void sync_warp() { __syncwarp(); }
VOLTUR_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
VOLTUR_DEVICE bool any_lane(bool vote) { return __any_sync(kAllLanes, vote); }
VOLTUR_DEVICE uint32_t shuffle_xor(uint32_t value, int lanes) {
  return __shfl_xor_sync(kAllLanes, value, lanes);
}
VOLTUR_DEVICE uint32_t shuffle(uint32_t value, uint32_t lane) {
  return __shfl_sync(kAllLanes, value, lane);
}
// Tells the compiler that a value is the same in all lanes, so that branches on it stay converged.
VOLTUR_DEVICE uint32_t warp_uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// Memory

extern __shared__ __align__(128) char shared_memory[];

// The built-in type that moves this many bytes in one instruction.
template <int kBytes>
using Bits = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <class To, class From>
VOLTUR_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
VOLTUR_DEVICE T global_load(const void* address) {
  return bit_cast<T>(__ldg(static_cast<const Bits<sizeof(T)>*>(address)));
}

// Left to itself, the compiler splits such a store in four, and computes its whole address anew
// behind a branch.
VOLTUR_DEVICE void global_store_if(bool wanted, void* address, const Chunk& chunk) {
  asm("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}" ::"r"(
          uint32_t{wanted}),
      "l"(address), "r"(chunk.word[0]), "r"(chunk.word[1]), "r"(chunk.word[2]), "r"(chunk.word[3]));
}

template <class T>
VOLTUR_DEVICE void global_store(void* address, const T& value) {
  if constexpr (sizeof(T) == sizeof(Chunk)) {
    global_store_if(true, address, bit_cast<Chunk>(value));
  } else {
    *static_cast<Bits<sizeof(T)>*>(address) = bit_cast<Bits<sizeof(T)>>(value);
  }
}

// The compiler splits some 8-byte stores too.
VOLTUR_DEVICE void global_store_pair(float* address, float low, float high) {
  asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(low), "f"(high));
}

// Starts to bring a cache line into L2.
VOLTUR_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class T>
VOLTUR_DEVICE T shared_load(uint32_t offset) {
  return bit_cast<T>(*reinterpret_cast<const Bits<sizeof(T)>*>(shared_memory + offset));
}

template <class T>
VOLTUR_DEVICE void shared_store(uint32_t offset, const T& value) {
  *reinterpret_cast<Bits<sizeof(T)>*>(shared_memory + offset) = bit_cast<Bits<sizeof(T)>>(value);
}

VOLTUR_DEVICE uint32_t shared_address(uint32_t offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory)) + offset;
}

// Starts a 16-byte copy, or a fill with zeros that does not touch `source`. From sm_80.
VOLTUR_DEVICE void copy_async(uint32_t offset, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(offset)),
               "l"(source), "r"(valid ? 16 : 0)
               : "memory");
}

VOLTUR_DEVICE void wait_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Arithmetic

VOLTUR_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

VOLTUR_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

VOLTUR_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

VOLTUR_DEVICE float fast_rsqrt(float x) { return rsqrtf(x); }

// Keeps the NaN that arithmetic gives, whose sign is clear, in one instruction.
VOLTUR_DEVICE float relu(float x) { return __int_as_float(max(__float_as_int(x), 0)); }

VOLTUR_DEVICE float to_float(Half x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

VOLTUR_DEVICE Half to_half(float x) {
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}

VOLTUR_DEVICE uint32_t pack_fp16(float low, float high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(to_half(low).bits), "h"(to_half(high).bits));
#endif
  return pair;
}

// From sm_80.
VOLTUR_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

VOLTUR_DEVICE uint32_t high_halves(uint32_t low, uint32_t high) {
  return __byte_perm(low, high, 0x7632);
}

VOLTUR_DEVICE void unpack_fp16(uint32_t pair, float& low, float& high) {
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(low), "=f"(high)
      : "r"(pair));
}

// Fills the low half with the top bit of a byte of `low`, and the high half likewise from `high`.
VOLTUR_DEVICE uint32_t spread_signs(uint32_t low, uint32_t high, int byte) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(0xcc88 + 0x1111 * byte));
  return result;
}

}  // namespace voltur

#include "cuda/arch/tensor_ptx.cuh"
