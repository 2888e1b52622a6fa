// How a matmul's operand gets from memory, in either dtype and layout, to rows of float16.
//
// A lane takes a square of 8 rows by 8 depths. It reads runs along whichever axis is contiguous, so
// a transposition costs only a choice of registers. Eight lanes, an octet, have the same rows at
// the 64 depths of a K tile, and each of them keeps the statistics of one row.
#pragma once

#include "cuda/matmul/matmul.h"
#include "cuda/scaling/row_scale.cuh"

namespace voltur {

using plan::kOctet;
using plan::kSlabRows;

// One matrix of the batch.
class OperandMatrix {
 public:
  VOLTUR_DEVICE OperandMatrix(const MatmulOperand& operand, uint32_t instance)
      : rows(operand.rows),
        depth(operand.depth),
        transposed(operand.transposed),
        is_float(operand.array.data.dtype == Dtype::kFloat32),
        pitch_(operand.inner.value * length()) {
    uint32_t outer = divmod(instance, operand.batch);
    const int inner = divmod(outer, operand.inner);
    const int64_t first = instance * operand.array.group_stride + outer * operand.outer_stride +
                          int64_t{inner} * length();
    origin_ = static_cast<const char*>(operand.array.data.data) + first * (is_float ? 4 : 2);
  }

  // Memory holds this many lines of this length.
  VOLTUR_DEVICE int lines() const { return transposed ? depth : rows; }
  VOLTUR_DEVICE int length() const { return transposed ? rows : depth; }
  VOLTUR_DEVICE int pitch() const { return pitch_; }

  template <class T>
  VOLTUR_DEVICE const T* at(int line, int position) const {
    return reinterpret_cast<const T*>(origin_) + int64_t{line} * pitch_ + position;
  }

  // Starts the reads of a row's elements at k, k + step and so on. From `end` on they are zeros.
  template <int kCount>
  VOLTUR_DEVICE Words<kCount> fetch(int row, int k, int step, int end) const {
    Words<kCount> words;
    const auto read = [&](const auto* next) {
      const int64_t stride = int64_t{step} * (transposed ? pitch_ : 1);
#pragma unroll
      for (int u = 0; u < kCount; ++u, next += stride) {
        words.word[u] = k + u * step < end ? global_load<std::decay_t<decltype(*next)>>(next) : 0;
      }
    };
    const int line = transposed ? k : row, position = transposed ? row : k;
    is_float ? read(at<uint32_t>(line, position)) : read(at<uint16_t>(line, position));
    return words;
  }

  VOLTUR_DEVICE float widen(uint32_t word) const {
    return bit_cast<float>(word << (is_float ? 0 : 16));
  }

  int rows, depth;
  bool transposed, is_float;

 private:
  int pitch_;
  const char* origin_;
};

// Neighbouring lanes read neighbouring memory, so an octet's lanes depend on the layout.
class Octet {
 public:
  VOLTUR_DEVICE explicit Octet(bool transposed,
                               uint32_t lane = unhoisted(thread_index()) % kWarpSize)
      : index(transposed ? lane % plan::kWarpOctets : lane / kOctet),
        member(transposed ? lane / plan::kWarpOctets : lane % kOctet),
        stride_(transposed ? plan::kWarpOctets : 1) {}

  // Each member gets the reduction of values[member] over the octet.
  template <class Reduce>
  VOLTUR_DEVICE float reduce(float (&values)[kOctet], Reduce reduce) const {
#pragma unroll
    for (int half = kOctet / 2; half > 0; half /= 2) {
      const bool upper = member & half;
#pragma unroll
      for (int i = 0; i < half; ++i) {
        const float sent = upper ? values[i] : values[i + half];
        values[i] = reduce(upper ? values[i + half] : values[i], shuffle_xor(sent, half * stride_));
      }
    }
    return values[0];
  }

  VOLTUR_DEVICE float from_member(float value, int other) const {
    return bit_cast<float>(shuffle(bit_cast<uint32_t>(value), first_lane() + other * stride_));
  }

  VOLTUR_DEVICE bool any(bool vote) const {
    return ballot(vote) >> first_lane() & (stride_ == 1 ? 0xff : 0x11111111);
  }

  uint32_t index, member;  // in the warp; in the octet

 private:
  VOLTUR_DEVICE uint32_t first_lane() const { return lane_index() - member * stride_; }

  uint32_t stride_;
};

struct Square {
  float at[kOctet][kChunkElements];

  // The largest magnitude of the member's row. NaN does not count.
  VOLTUR_DEVICE float amax(const Octet& octet) const {
    float largest[kOctet] = {};
#pragma unroll
    for (int n = 0; n < kOctet * kChunkElements; ++n) {
      largest[n / kChunkElements] =
          fmaxf(largest[n / kChunkElements], fabsf(at[n / kChunkElements][n % kChunkElements]));
    }
    return octet.reduce(largest, [](float a, float b) { return fmaxf(a, b); });
  }

  // The least magnitude but zero, in this lane's part of a row. It is infinite if there is none.
  VOLTUR_DEVICE float least(int row) const {
    // Doubling drops the sign, and taking one off makes zero the largest.
    uint32_t below = 2 * kExponentBits - 1;
#pragma unroll
    for (float x : at[row]) below = std::min(below, 2 * bit_cast<uint32_t>(x) - 1);
    return bit_cast<float>((below + 1) / 2);
  }

  // The same in all of the member's row.
  VOLTUR_DEVICE float least(const Octet& octet) const {
    float parts[kOctet];
#pragma unroll
    for (int row = 0; row < kOctet; ++row) parts[row] = least(row);
    return octet.reduce(parts, [](float a, float b) { return fminf(a, b); });
  }

  VOLTUR_DEVICE Chunk in_fp16(int row, float factor) const {
    float values[kChunkElements];
#pragma unroll
    for (int i = 0; i < kChunkElements; ++i) values[i] = at[row][i] * factor;
    return bit_cast<Chunk>(round_to<Half>(values));
  }
};

// A square as it lies in memory. Without kWide there is room only for bfloat16.
template <bool kWide>
class RawSquare {
 public:
  // Starts the reads. What lies past the matrix becomes zeros.
  VOLTUR_DEVICE void fetch(const OperandMatrix& matrix, int row, int k) {
    const int line = matrix.transposed ? k : row, position = matrix.transposed ? row : k;
    if (kWide && matrix.is_float) {
      fetch_runs<Wide>(matrix, line, position);
    } else {
      fetch_runs<BFloat>(matrix, line, position);
    }
  }

  // Calls use(the Square). Each dtype and layout has its own copy of that code, in which the
  // numbers stay in their registers.
  template <class Use>
  VOLTUR_DEVICE void with_square(const OperandMatrix& matrix, Use use) const {
    if (kWide && matrix.is_float) {
      matrix.transposed ? use(widen<Wide, true>()) : use(widen<Wide, false>());
    } else {
      matrix.transposed ? use(widen<BFloat, true>()) : use(widen<BFloat, false>());
    }
  }

 private:
  using Wide = std::conditional_t<kWide, float, BFloat>;

  template <class T>
  VOLTUR_DEVICE void fetch_runs(const OperandMatrix& matrix, int line, int position) {
    constexpr int kChunks = sizeof(T) / 2;
    // Addresses and bounds that were found ahead of the caller's loop would fill the registers.
    const int elements = unhoisted(matrix.length() - position);
    const int lines = elements > 0 ? matrix.lines() - line : 0, pitch = unhoisted(matrix.pitch());
    const T* next = matrix.at<T>(line, position);
    if (matrix.length() % kChunkElements == 0) {
#pragma unroll
      for (int run = 0; run < kOctet; ++run, next += pitch) {
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          runs_[run][i] = run < lines ? global_load<Chunk>(next + 4 * i) : Chunk{};
        }
      }
      return;
    }
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int run = 0; run < kOctet; ++run, next += pitch) {
        const int count = run < lines ? elements : 0;
#pragma unroll
        for (int i = 0; i < kChunkElements; ++i) {
          runs_[run][i / 4].word[i % 4] = i < count ? global_load<uint32_t>(next + i) : 0;
        }
      }
    } else {
      // A word of each run at a time, or each number would take a register. The first pass fills
      // L1.
#pragma unroll
      for (auto& run : runs_) run[0] = {};
#pragma unroll 1
      for (int i = 0; i < kChunkElements; i += 2) {
#pragma unroll
        for (int run = 0; run < kOctet; ++run) {
          const auto bits = [&](int at) -> uint32_t {
            const T* address = next + int64_t{run} * pitch + at;
            return run < lines && at < elements ? global_load<uint16_t>(address) : 0;
          };
          Chunk& chunk = runs_[run][0];
          chunk = {chunk.word[1], chunk.word[2], chunk.word[3], bits(i) | bits(i + 1) << 16};
        }
      }
    }
  }

  template <class T, bool kTransposed>
  VOLTUR_DEVICE Square widen() const {
    Square square;
#pragma unroll
    for (int run = 0; run < kOctet; ++run) {
      float values[kChunkElements];
      if constexpr (sizeof(T) == 2) unpack<T>(runs_[run][0], values);
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) {
        if constexpr (sizeof(T) == 4) values[i] = bit_cast<float>(runs_[run][i / 4].word[i % 4]);
        (kTransposed ? square.at[i][run] : square.at[run][i]) = values[i];
      }
    }
    return square;
  }

  Chunk runs_[kOctet][sizeof(Wide) / 2];
};

// A slab's rows are permuted on their way to the tensor cores. Its octets then store without bank
// conflicts in either layout, and a lane's accumulator holds 8 consecutive columns of the result.
constexpr uint32_t slab_position(uint32_t octet, uint32_t member) {
  return 2 * octet + member % 2 + member / 2 * 8;
}
constexpr uint32_t slab_row(uint32_t position) {
  return position / 2 % 4 * kOctet + position % 2 + position / 8 * 2;
}

// A square in float16.
struct ScaledSquare {
  Chunk rows[kOctet];
  bool lossy = false;  // whether any number that it has held was

  // `scale` is that of the member's row.
  VOLTUR_DEVICE void convert(const Square& square, const Octet& octet, float scale) {
#pragma unroll
    for (int row = 0; row < kOctet; ++row) {
      const float factor = octet.from_member(inverse_of_power(scale), row);
      rows[row] = square.in_fp16(row, factor);
      lossy |= square.least(row) * factor < kLeastNormalHalf;
    }
  }

  template <class Tile>
  VOLTUR_DEVICE void store(const Tile& slab, const Octet& octet) const {
#pragma unroll
    for (int row = 0; row < kOctet; ++row) {
      shared_store(slab.at(slab_position(octet.index, 0), octet.member * kChunkElements,
                           slab_position(0, row), 0),
                   rows[row]);
    }
  }
};

// For launchers: choose(whether either operand is float32) gives the kernel.
template <class Arguments, class Choose>
void launch_by_width(const plan::Launch& shape, const Arguments& args, Stream stream, bool wide,
                     Choose choose) {
  if constexpr (kHasBFloat) {
    throw std::logic_error("this card multiplies bfloat16 and float32 itself");
  } else {
    launch(wide ? choose(std::true_type{}) : choose(std::false_type{}), shape, stream, args);
  }
}

inline bool is_float(const MatmulOperand& operand) {
  return operand.array.data.dtype == Dtype::kFloat32;
}

}  // namespace voltur
