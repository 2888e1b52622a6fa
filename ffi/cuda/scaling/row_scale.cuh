// The scale of a row of a general matmul; RowScale in cuda/matmul/matmul.h gives its bits.
#pragma once

#include "cuda/matmul/matmul.h"
#include "cuda/scaling/amax.cuh"

namespace voltur {

constexpr float kLeastNormalHalf = 0x1p-14f;

VOLTUR_DEVICE float power_below(float magnitude) {
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) & kExponentBits);
}

// Brings a magnitude to between kFp16Amax / 2 and kFp16Amax, even the largest float32.
VOLTUR_DEVICE float scale_for(float amax) {
  return fminf(fmaxf(power_below(amax), kMinAmax / 2), kMaxAmax) * (2 / kFp16Amax);
}

VOLTUR_DEVICE RowScale row_scale_of(float amax, float scale, bool lossy, float least = 0) {
  return {(amax == 0 ? 0 : bit_cast<uint32_t>(scale)) | uint32_t{lossy} << 31 |
          bit_cast<uint32_t>(least) >> 23};
}

VOLTUR_DEVICE float scale_of(RowScale row) { return bit_cast<float>(row.word & kExponentBits); }
VOLTUR_DEVICE bool is_lossy(RowScale row) { return row.word >> 31; }
VOLTUR_DEVICE float least_of(RowScale row) { return bit_cast<float>((row.word & 255) << 23); }

// The smaller scale goes first, so that nothing overflows unless the true sum does.
VOLTUR_DEVICE float restored(float sum, float first, float second) {
  return sum * fminf(first, second) * fmaxf(first, second);
}

}  // namespace voltur
