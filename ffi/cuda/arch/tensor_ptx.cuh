// The tensor-core instructions, one wrapper each. Which lane holds what is the tiles' business.
#pragma once

namespace voltur {

// ldmatrix, from sm_75: lanes 8i to 8i + 7 give the rows of the i-th 8 x 8 matrix.
template <int kCount, bool kTranspose>
VOLTUR_DEVICE Words<kCount> load_matrices(uint32_t offset) {
  static_assert(kCount == 2 || kCount == 4);
  Words<kCount> result;
  uint32_t* r = result.word;
  if constexpr (kCount == 4 && kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(offset))
                 : "memory");
  } else if constexpr (kCount == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(offset))
                 : "memory");
  } else {
    static_assert(kCount == 2 && !kTranspose);
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(r[0]), "=r"(r[1])
                 : "r"(shared_address(offset))
                 : "memory");
  }
  return result;
}

// From sm_75, and for BFloat from sm_80.
template <class T>
VOLTUR_DEVICE void mma_16x8x8(float (&c)[4], const uint32_t (&a)[2], uint32_t b) {
#define VOLTUR_MMA(type)                                         \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type      \
      ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (std::is_same_v<T, Half>) VOLTUR_MMA("f16");
  if constexpr (std::is_same_v<T, BFloat>) VOLTUR_MMA("bf16");
#undef VOLTUR_MMA
}

// From sm_80.
template <class T>
VOLTUR_DEVICE void mma_16x8x16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define VOLTUR_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, Half>) VOLTUR_MMA("f16");
  if constexpr (std::is_same_v<T, BFloat>) VOLTUR_MMA("bf16");
#undef VOLTUR_MMA
}

// Four independent 8 x 8 x 4 products. A lane holds a row of a, and a column or half a row of b.
template <bool kRowOfB>
VOLTUR_DEVICE void mma_8x8x4(float (&c)[8], const uint32_t (&a)[2], const uint32_t (&b)[2]) {
  if constexpr (kRowOfB) {
    asm("mma.sync.aligned.m8n8k4.row.row.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
        "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
          "+f"(c[7])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]));
  } else {
    asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "
        "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
          "+f"(c[7])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]));
  }
}

// wmma, 16 x 16 x 16. These are the instructions behind nvcuda::wmma, issued directly so that the
// loads' address space is known. Pitches count elements.

struct WmmaOperand {
  uint32_t opaque[8];
};

#define VOLTUR_WMMA_LOAD(which, space, address)                                          \
  asm volatile("wmma.load." which ".sync.aligned.m16n16k16." space                       \
               ".f16 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;"                        \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]), "=r"(r[4]), "=r"(r[5]), \
                 "=r"(r[6]), "=r"(r[7])                                                  \
               : address, "r"(pitch)                                                     \
               : "memory")

template <bool kLeft, bool kRowMajor>
VOLTUR_DEVICE WmmaOperand wmma_load(uint32_t offset, uint32_t pitch) {
  WmmaOperand result;
  uint32_t* r = result.opaque;
  const uint32_t at = shared_address(offset);
  if constexpr (kLeft && kRowMajor) VOLTUR_WMMA_LOAD("a.row", "shared", "r"(at));
  if constexpr (kLeft && !kRowMajor) VOLTUR_WMMA_LOAD("a.col", "shared", "r"(at));
  if constexpr (!kLeft && kRowMajor) VOLTUR_WMMA_LOAD("b.row", "shared", "r"(at));
  if constexpr (!kLeft && !kRowMajor) VOLTUR_WMMA_LOAD("b.col", "shared", "r"(at));
  return result;
}

// From 16 x 16 consecutive numbers in global memory, whose rows are depths.
template <bool kLeft>
VOLTUR_DEVICE WmmaOperand wmma_load_global(const Half* fragment) {
  WmmaOperand result;
  uint32_t* r = result.opaque;
  const uint32_t pitch = 16;
  if constexpr (kLeft) VOLTUR_WMMA_LOAD("a.col", "global", "l"(fragment));
  if constexpr (!kLeft) VOLTUR_WMMA_LOAD("b.row", "global", "l"(fragment));
  return result;
}

#undef VOLTUR_WMMA_LOAD

VOLTUR_DEVICE void wmma_load_accumulator(float (&c)[8], uint32_t offset, uint32_t pitch) {
  asm volatile(
      "wmma.load.c.sync.aligned.row.m16n16k16.shared.f32 "
      "{%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;"
      : "=f"(c[0]), "=f"(c[1]), "=f"(c[2]), "=f"(c[3]), "=f"(c[4]), "=f"(c[5]), "=f"(c[6]),
        "=f"(c[7])
      : "r"(shared_address(offset)), "r"(pitch)
      : "memory");
}

// By how the operands were loaded.
template <bool kRowMajor, bool kRightRowMajor = kRowMajor>
VOLTUR_DEVICE void wmma_multiply(float (&c)[8], const WmmaOperand& left, const WmmaOperand& right) {
  const uint32_t* a = left.opaque;
  const uint32_t* b = right.opaque;
#define VOLTUR_WMMA(layouts)                                                                    \
  asm("wmma.mma.sync.aligned." layouts                                                          \
      ".m16n16k16.f32.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "                                   \
      "{%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23}, "      \
      "{%0, %1, %2, %3, %4, %5, %6, %7};"                                                       \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),     \
        "+f"(c[7])                                                                              \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(a[4]), "r"(a[5]), "r"(a[6]), "r"(a[7]), \
        "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(b[4]), "r"(b[5]), "r"(b[6]), "r"(b[7]))
  if constexpr (kRowMajor && kRightRowMajor) VOLTUR_WMMA("row.row");
  if constexpr (kRowMajor && !kRightRowMajor) VOLTUR_WMMA("row.col");
  if constexpr (!kRowMajor && kRightRowMajor) VOLTUR_WMMA("col.row");
  if constexpr (!kRowMajor && !kRightRowMajor) VOLTUR_WMMA("col.col");
#undef VOLTUR_WMMA
}

}  // namespace voltur
