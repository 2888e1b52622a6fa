// Converts a matmul's operand to float16, with the depth contiguous and a scale for each row.
//
// A block keeps its rows in registers while it finds their scales. Of rows that are too deep for
// that, it reads the earlier rounds again, the latest first, because L2 is likeliest to hold those.
#include "cuda/matmul/operand.cuh"
#include "cuda/scaling/squares.cuh"

namespace voltur {

using plan::kBlockK;

struct alignas(16) RowSummary {
  float amax = 0, least = kInfinity;
  float squares = 0;  // their sum, over the square of scale_for(amax)

  VOLTUR_DEVICE void add(const RowSummary& other) {
    ScaledSum sum{scale_for(amax), true, squares};
    sum.add(other.squares, scale_for(other.amax));
    *this = {fmaxf(amax, other.amax), fminf(least, other.least), sum.value};
  }

  // Two norms of at most 255 keep a sum within float16, even if every term rounds up.
  VOLTUR_DEVICE float scale_by_norm() const {
    const float power = 2 * power_below(squares * fast_rsqrt(squares) * (1.0f / 255));
    return fminf(fmaxf(power * scale_for(amax), 0x1p-110f), kLargestScale);
  }

  static constexpr float kLargestScale = 0x1p126f;
};

// Where element (position in an N tile, depth) lies in it; see plan::fragment_order().
constexpr int packed_offset(int position, int k) {
  constexpr int kRadices[] = {2, 4, 2, 2, 8};
  const int digits[] = {k / 8 % 2, k / 2 % 4, k % 2, position / 8 % 2, position % 8};
  const auto order = plan::fragment_order(kArchitecture, false);
  int offset = k / plan::kFragment * 2 + position / plan::kFragment;
#pragma unroll
  for (int n = 0; n < 5; ++n) offset = offset * kRadices[order[n]] + digits[order[n]];
  return offset;
}

template <bool kWide, bool kPacked>
class ScaleBlock {
 public:
  VOLTUR_DEVICE explicit ScaleBlock(const ScaleArguments& args, uint32_t index = block_index())
      : args_(args),
        first_row_(divmod(index, args.row_blocks) * block_rows()),
        instance_(index),
        matrix_(args.operand, instance_),
        octet_(matrix_.transposed) {
    const uint32_t octet = warp_index() * plan::kWarpOctets + octet_.index;
    block_row_ = octet * kOctet % block_rows();
    k_octet_ = octet >> args.row_octets_log2;
  }

  VOLTUR_DEVICE void run() const {
    const int round = args_.k_octets * kBlockK;
    RowSummary summary;
    RawSquare<kWide> raw;
    int first = 0;
#pragma unroll 1
    for (;; first += round) {
      fetch(raw, first);
      raw.with_square(matrix_, [&](const Square& square) { summary.add(summarise(square)); });
      if (first + round >= args_.padded_depth) break;
    }
    shared_store(summary_at(k_octet_, block_row_ + octet_.member), summary);
    sync_block();
    if (int(warp_index()) * kWarpSize < block_rows()) settle_scales();
    sync_block();
#pragma unroll 1
    for (;; fetch(raw, first)) {
      Chunk rows[kOctet];
      raw.with_square(matrix_, [&](const Square& square) {
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          rows[i] = square.in_fp16(i, shared_load<float>(factor_at(block_row_ + i)));
        }
      });
      store(rows, first);
      first -= round;
      if (first < 0) break;
    }
    if (kPacked) store_packed();
  }

 private:
  VOLTUR_DEVICE bool is_by_norm() const { return !kPacked && args_.scaling == Scaling::kByNorm; }
  VOLTUR_DEVICE int block_rows() const { return kOctet << args_.row_octets_log2; }
  VOLTUR_DEVICE uint32_t summary_at(uint32_t k_octet, uint32_t row) const {
    return factor_at(block_rows()) + (k_octet * block_rows() + row) * sizeof(RowSummary);
  }
  static VOLTUR_DEVICE uint32_t factor_at(uint32_t row) { return 4 * row; }

  // The lane's first depth in a round. The octets that only fill up a warp lie past the end.
  VOLTUR_DEVICE int depth(int first) const {
    return k_octet_ < args_.k_octets ? first + k_octet_ * kBlockK + octet_.member * kChunkElements
                                     : args_.padded_depth;
  }

  VOLTUR_DEVICE void fetch(RawSquare<kWide>& raw, int first) const {
    raw = {};  // so that the last square gives up its registers
    raw.fetch(matrix_, first_row_ + block_row_, depth(first));
  }

  // Of the member's row.
  VOLTUR_DEVICE RowSummary summarise(const Square& square) const {
    const Octet octet(matrix_.transposed);
    RowSummary summary{square.amax(octet), square.least(octet)};
    if (!is_by_norm()) return summary;
    float parts[kOctet];
#pragma unroll
    for (int row = 0; row < kOctet; ++row) {
      const float factor = octet.from_member(inverse_of_power(scale_for(summary.amax)), row);
      parts[row] = 0;
#pragma unroll
      for (float x : square.at[row]) parts[row] = fmaf(x * factor, x * factor, parts[row]);
    }
    summary.squares = octet.reduce(parts, [](float a, float b) { return a + b; });
    return summary;
  }

  // A thread for each row.
  VOLTUR_DEVICE void settle_scales() const {
    const int row = thread_index() % block_rows();
    RowSummary summary;
#pragma unroll 4
    for (int k_octet = 0; k_octet < args_.k_octets; ++k_octet) {
      summary.add(shared_load<RowSummary>(summary_at(k_octet, row)));
    }
    const bool by_norm = is_by_norm();
    // A row with a NaN gives only NaN, so nothing that it loses matters.
    const bool has_norm = by_norm && (summary.squares > 0 || summary.amax == kInfinity);
    const float scale = has_norm ? summary.scale_by_norm() : scale_for(summary.amax);
    const float least = summary.least * inverse_of_power(scale);
    // Down to 2^-17, float16 has as many digits as a bfloat16 result needs. Past the largest scale,
    // a sum may overflow. Float32 sums are mended in runs, so eight rows are lossy together.
    const bool lossy = by_norm
                           ? has_norm && (least < 0x1p-17f || scale == RowSummary::kLargestScale)
                           : Octet(false).any(least < kLeastNormalHalf);
    if (int(thread_index()) >= block_rows()) return;
    shared_store(factor_at(row), inverse_of_power(scale));
    if (first_row_ + row < args_.padded_rows) {
      global_store(args_.scales + int64_t{instance_} * args_.padded_rows + first_row_ + row,
                   row_scale_of(summary.amax, scale, lossy, by_norm ? least : 0));
    }
  }

  VOLTUR_DEVICE void store(const Chunk (&rows)[kOctet], int first) const {
    const int row = unhoisted(first_row_) + block_row_, k = depth(first),
              pitch = unhoisted(args_.padded_depth);
    if (row >= args_.padded_rows || k >= pitch) return;
    Half* matrix = args_.fp16 + int64_t{instance_} * args_.padded_rows * pitch;
    if (!kPacked) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        global_store(matrix + int64_t{row + i} * pitch + k, rows[i]);
      }
      return;
    }
    const uint32_t corner =
        staged_at(block_row_ / kSlabRows * kSlabRows * pitch +
                  packed_offset(slab_position(block_row_ % kSlabRows / kOctet, 0), k));
    using Run = Vector<Half, packed_offset(0, 1) == 1 ? 2 : 1>;  // that stays together
    constexpr int kRun = sizeof(Run) / 2;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const auto runs = bit_cast<std::array<Run, kChunkElements / kRun>>(rows[i]);
#pragma unroll
      for (int e = 0; e < kChunkElements; e += kRun) {
        shared_store(corner + 2 * packed_offset(slab_position(0, i), e), runs[e / kRun]);
      }
    }
  }

  // Packing scatters a lane's numbers, so they leave through shared memory. A block has whole
  // slabs.
  VOLTUR_DEVICE uint32_t staged_at(uint32_t element) const {
    return summary_at(args_.k_octets, 0) + 2 * element;
  }

  VOLTUR_DEVICE void store_packed() const {
    sync_block();
    const int count = std::min(block_rows(), args_.padded_rows - first_row_) * args_.padded_depth;
    const int threads = plan::round_up(block_rows() * args_.k_octets, kWarpSize);
    Half* target =
        args_.fp16 + (int64_t{instance_} * args_.padded_rows + first_row_) * args_.padded_depth;
#pragma unroll 4
    for (int i = thread_index() * kChunkElements; i < count; i += threads * kChunkElements) {
      global_store(target + i, shared_load<Chunk>(staged_at(i)));
    }
  }

  const ScaleArguments& args_;
  int first_row_;
  uint32_t instance_;
  OperandMatrix matrix_;
  Octet octet_;
  int block_row_, k_octet_;
};

template <bool kWide, bool kPacked>
VOLTUR_KERNEL(plan::most_scale_octets(kWide ? 4 : 2) * kOctet, 1)
matmul_scale_kernel(const ScaleArguments args) {
  ScaleBlock<kWide, kPacked>(args).run();
}

void launch_matmul_scale(const plan::Launch& shape, const ScaleArguments& args, Stream stream) {
  launch_by_width(shape, args, stream, is_float(args.operand), [&](auto wide) {
    return args.scaling == Scaling::kPacked ? matmul_scale_kernel<decltype(wide)::value, true>
                                            : matmul_scale_kernel<decltype(wide)::value, false>;
  });
}

}  // namespace voltur
