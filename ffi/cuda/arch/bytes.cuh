// The instructions that make float16 of small integers and FP8. ffi/host/bytes.cuh is their twin.
#pragma once

#include "primitives.cuh"

namespace voltur {

// prmt. Each hex digit of the selector picks one of the eight bytes, or from 8 on repeats its sign.
VOLTUR_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

VOLTUR_DEVICE uint32_t subtract_fp16(uint32_t pair, uint32_t other) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  return pair;
}

// (word & mask) | bits. With two constants, the compiler would take two instructions.
VOLTUR_DEVICE uint32_t and_or(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

}  // namespace voltur
