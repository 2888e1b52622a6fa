// A matmul of any depth that converts both operands as they pass, for shapes that memory bounds:
// thin ones, deep and narrow ones, and batches of small ones.
//
// At each step every warp converts one slab. A row's scale follows its largest magnitude so far,
// and the accumulator follows the scales, as in an online softmax.
#include "cuda/matmul/results.cuh"

namespace voltur {

using plan::kBlockK;
using plan::kFragment;

template <bool kThin, bool kWide>
class StreamingBlock {
  static constexpr plan::StreamingTiles kTiles = kThin ? plan::kThinTiles : plan::kSquareTiles;
  // The last warps multiply. Each has one slab of the right operand.
  static constexpr int kWarpRows = std::min(kTiles.rows(), int{plan::kWarpM});
  static constexpr int kMultipliers = kTiles.rows() / kWarpRows * kTiles.right_slabs;
  static constexpr int kFragments = kWarpRows / kFragment;
  // Ahead of the conversion, where the registers hold two squares.
  static constexpr bool kFetchesEarly = !kWide;
  using Slab = FragmentTile<kSlabRows, kBlockK>;
  using Results = SlabAccumulator<kFragments>;
  static constexpr uint32_t kTableOffset = kTiles.warps() * Slab::kBytes;
  static_assert(Slab::kBytes == plan::slab_bytes(kArchitecture));

  // A row's scale, by what the lane that keeps it has seen.
  struct RunningScale {
    float amax = 0, first_amax = 0;

    // Gives the factor that takes earlier sums to the new scale.
    VOLTUR_DEVICE float follow(float step_amax) {
      const float before = scale_for(amax);
      amax = fmaxf(amax, step_amax);
      if (first_amax == 0) first_amax = amax;
      return before * inverse_of_power(scale_for(amax));
    }

    // Earlier sums may have underflowed if the scale grew far.
    VOLTUR_DEVICE RowScale final(bool lossy) const {
      const float scale = scale_for(amax);
      const bool grew = amax != 0 && first_amax < kLeastNormalHalf * scale;
      return row_scale_of(amax, scale, lossy || grew);
    }
  };

  struct Place {
    int first_row, first_column, split;
    Terms terms;

    // Row tiles vary fastest: a thin matmul's few then read the same columns together.
    VOLTUR_DEVICE explicit Place(const StreamingArguments& args) {
      uint32_t index = unhoisted(block_index());
      first_row = divmod(index, args.row_blocks) * kTiles.rows();
      first_column = divmod(index, args.column_blocks) * kTiles.columns();
      split = divmod(index, args.splits);
      const int begin = split * args.split_depth;
      terms = {index, begin, std::min(begin + args.split_depth, args.left.depth)};
    }
  };

 public:
  VOLTUR_DEVICE explicit StreamingBlock(const StreamingArguments& args)
      : args_(args), warp_(warp_index()), layout_(slab(warp_ * kSlabRows).base) {}

  VOLTUR_DEVICE void run() {
    const Place place(args_);
    const bool is_left = warp_ < kTiles.left_slabs;
    const OperandMatrix matrix = is_left ? OperandMatrix(args_.left, place.terms.instance)
                                         : OperandMatrix(args_.right, place.terms.instance);
    const int own_slab = warp_ * kSlabRows;
    const int row = (is_left ? place.first_row : place.first_column - kTiles.rows()) + own_slab;
    RawSquare<kWide> raw;
    const auto fetch = [&](int k) {
      const Octet octet(matrix.transposed);
      raw = {};  // so that the last square gives up its registers
      if (k >= place.terms.end) return;
      raw.fetch(matrix, row + octet.index * kOctet, k + octet.member * kChunkElements);
    };

    RunningScale running;
    ScaledSquare scaled;
    fetch(place.terms.begin);
#pragma unroll 1
    for (int k = place.terms.begin; k < place.terms.end; k += kBlockK) {
      const RawSquare<kWide> current = raw;
      if (kFetchesEarly) fetch(k + kBlockK);
      const Octet octet(matrix.transposed);
      float change;
      current.with_square(matrix, [&](const Square& square) {
        change = running.follow(square.amax(octet));
        scaled.convert(square, octet, scale_for(running.amax));
      });
      sync_block();
      scaled.store(slab(own_slab), octet);
      shared_store(table(own_slab + slab_position(octet.index, octet.member)), change);
      if (!kFetchesEarly) fetch(k + kBlockK);
      sync_block();
      if (multiplies()) {
        follow_scales();
        mma();
      }
    }
    sync_block();
    const Octet octet(matrix.transposed);
    shared_store(table(own_slab + octet.index * kOctet + octet.member),
                 running.final(octet.any(scaled.lossy)));
    sync_block();
    if (multiplies()) store();
  }

 private:
  // The rows of both operands count through, the left one's first.
  static VOLTUR_DEVICE Slab slab(uint32_t row) { return Slab{0}.from_row(row); }
  static VOLTUR_DEVICE uint32_t table(uint32_t row) { return kTableOffset + 4 * row; }

  VOLTUR_DEVICE bool multiplies() const { return warp_ + kMultipliers >= kTiles.warps(); }
  VOLTUR_DEVICE uint32_t warp_row() const {
    return kThin ? 0 : warp_ / kTiles.right_slabs * kWarpRows;
  }
  VOLTUR_DEVICE uint32_t warp_column() const { return warp_ % kTiles.right_slabs * kSlabRows; }

  VOLTUR_DEVICE void follow_scales() {
    const FragmentLayout layout = layout_.afresh();
#pragma unroll
    for (int s = 0; s < 8; ++s) {
      const uint32_t rows = table(warp_row() + layout.row(s));
      const uint32_t columns = table(kTiles.rows() + warp_column() + layout.column(s));
#pragma unroll
      for (int n = 0; n < kFragments * 2; ++n) {
        acc_[n / 2][n % 2].slot[s] *= shared_load<float>(rows + 4 * (n / 2 * kFragment)) *
                                      shared_load<float>(columns + 4 * (n % 2 * kFragment));
      }
    }
  }

  VOLTUR_DEVICE void mma() {
    const Slab left = slab(warp_row()), right = slab(kTiles.rows() + warp_column());
    // A wmma operand takes twice the registers, so a thin block cannot read them ahead.
    [[maybe_unused]] constexpr bool kRolled = kThin && kArchitecture == plan::Architecture::kSm70;
#pragma unroll(kRolled ? 1 : kBlockK / kFragment)
    for (int k = 0; k < kBlockK; k += kFragment) {
      const OperandFragment columns[] = {load_fragment<false, true>(right, 0, 0, k),
                                         load_fragment<false, true>(right, kFragment, 0, k)};
#pragma unroll
      for (int r = 0; r < kFragments; ++r) {
        const OperandFragment rows = load_fragment<true, false>(left, r * kFragment, 0, k);
#pragma unroll
        for (int c = 0; c < 2; ++c) mma_fragments<Half, false, true>(acc_[r][c], rows, columns[c]);
      }
    }
  }

  VOLTUR_DEVICE void store() const {
    const Place place(args_);
    const Terms& terms = place.terms;
    const int first_row = place.first_row + warp_row();
    const int first_column = place.first_column + warp_column();
    const ColumnScales columns([&](int i) {
      return shared_load<Chunk>(table(kTiles.rows() + warp_column() + Results::column() + i));
    });
    const ResultMatrix result(args_, int64_t{terms.instance} * args_.splits.value + place.split,
                              args_.left.rows);
    const uint32_t doubts =
        Results::store(acc_, layout_, slab(warp_ * kSlabRows).base, table(warp_row()), columns,
                       trusted_sum(args_.split_depth), result, first_row, first_column);
    const auto row = [&](int pass) { return first_row + Results::row(pass); };
    recompute<2>(args_, terms, result, doubts, row, first_column + Results::column());
  }

  const StreamingArguments& args_;
  uint32_t warp_;
  FragmentLayout layout_;
  Fragment acc_[kFragments][2] = {};
};

template <bool kThin, bool kWide>
VOLTUR_KERNEL((kThin ? plan::kThinTiles : plan::kSquareTiles).threads(),
              (kThin ? plan::kThinTiles : plan::kSquareTiles).resident_blocks)
matmul_streaming_kernel(const StreamingArguments args) {
  StreamingBlock<kThin, kWide>(args).run();
}

void launch_matmul_streaming(const plan::Launch& shape, const StreamingArguments& args,
                             Stream stream) {
  launch_by_width(shape, args, stream, is_float(args.left) || is_float(args.right), [&](auto wide) {
    return plan::is_thin(args.left.rows) ? matmul_streaming_kernel<true, decltype(wide)::value>
                                         : matmul_streaming_kernel<false, decltype(wide)::value>;
  });
}

}  // namespace voltur
