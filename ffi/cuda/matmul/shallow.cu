// A matmul of at most kMaxResidentK in depth, as a resident-A GEMM. A block converts its rows of
// the left operand once. The right one comes scaled and packed, straight into registers.
#include "cuda/gemm/resident_a/mainloop.cuh"
#include "cuda/matmul/results.cuh"

namespace voltur {

template <bool kWide>
class ShallowBlock {
  using Results = SlabAccumulator<kFragmentsM>;
  static constexpr int kSlabs = kWarpM / kSlabRows;
  static_assert(FragmentLayout::kScratchBytes == plan::scratch_bytes(kArchitecture));

 public:
  static VOLTUR_DEVICE void run(const ShallowArguments& args) {
    const ShallowBlock block(args);
    const FragmentLayout layout(block.scratch());
    block.load_rows();
    WeightStream<BFloat, false, true> stream(block.weights(block.first_n_tile_));
    sync_block();
#pragma unroll 1
    for (int n_tile = block.first_n_tile_; n_tile < block.end_n_tile_; n_tile += args.warps) {
      WarpAccumulator<> acc{};
      stream.mma(acc, block.resident_a(), ShallowBlock(args).weights(n_tile + args.warps));
      ShallowBlock(args).store(acc, n_tile, layout.afresh());
    }
  }

 private:
  // Found again where it is needed, which costs less than its registers.
  VOLTUR_DEVICE explicit ShallowBlock(const ShallowArguments& args)
      : args_(args), warp_(warp_uniform(unhoisted(thread_index()) / kWarpSize)) {
    instance_ = unhoisted(block_index());
    first_row_ = divmod(instance_, args.row_blocks) * kWarpM;
    const int first = divmod(instance_, args.column_blocks) * args.n_tiles;
    first_n_tile_ = first + warp_;
    end_n_tile_ = std::min(first + args.n_tiles, args.right_scales.rows / kWarpN);
    group_ = instance_;
    batch_ = divmod(group_, args.left.batch);
  }

  VOLTUR_DEVICE ResidentA<> resident_a() const { return {0, args_.k_tiles}; }
  VOLTUR_DEVICE uint32_t scale_at(uint32_t row) const {
    return resident_a().from_m_tile(1).base + 4 * row;
  }
  // The largest and the least magnitude of a row in one K tile.
  VOLTUR_DEVICE uint32_t part_at(uint32_t k_tile, uint32_t row) const {
    return scale_at(kWarpM) + 8 * (k_tile * kWarpM + row);
  }
  VOLTUR_DEVICE uint32_t scratch() const {
    return part_at(args_.k_tiles, 0) + warp_ * FragmentLayout::kScratchBytes;
  }

  VOLTUR_DEVICE const Half* weights(int n_tile) const {
    const int64_t first =
        int64_t{batch_} * args_.right_scales.rows + std::min(n_tile, end_n_tile_ - 1) * kWarpN;
    return args_.packed.data + group_ * args_.packed.group_stride +
           first * args_.k_tiles * kBlockK + packed_fragment_start();
  }

  // Each warp takes a slab of one K tile, as far as there are any.
  VOLTUR_DEVICE void load_rows() const {
    const OperandMatrix left(args_.left, instance_);
    const Octet octet(left.transposed);
    const int k_tile = warp_ / kSlabs, slab = warp_ % kSlabs * kSlabRows;
    const int rows = slab + octet.index * kOctet, own = rows + octet.member;
    if (k_tile >= args_.k_tiles) return sync_block_apart();

    RawSquare<kWide> raw;
    raw.fetch(left, first_row_ + rows, k_tile * kBlockK + octet.member * kChunkElements);
    raw.with_square(left, [&](const Square& square) {
      shared_store(part_at(k_tile, own), Vector<float, 2>{square.amax(octet), square.least(octet)});
    });
    sync_block_apart();

    float amax = 0, least = kInfinity;
#pragma unroll 1
    for (int other = 0; other < args_.k_tiles; ++other) {
      const auto part = shared_load<Vector<float, 2>>(part_at(other, own));
      amax = fmaxf(amax, part.element[0]);
      least = fminf(least, part.element[1]);
    }
    const float scale = scale_for(amax);
    ScaledSquare scaled;
    raw.with_square(left, [&](const Square& square) { scaled.convert(square, octet, scale); });
    scaled.store(resident_a().k_tile(0, k_tile).from_row(slab), octet);
    if (k_tile == 0) {
      shared_store(scale_at(own), row_scale_of(amax, scale, least < kLeastNormalHalf * scale));
    }
  }

  VOLTUR_DEVICE void store(const WarpAccumulator<>& acc, int n_tile,
                           const FragmentLayout& layout) const {
    const int column = n_tile * kWarpN + Results::column(), depth = args_.left.depth;
    const ColumnScales columns([&](int i) {
      return global_load<Chunk>(scales_of(args_.right_scales, group_, batch_) + column + i);
    });
    const ResultMatrix result(args_, instance_, args_.left.rows);
    const uint32_t doubts = Results::store(acc.fragment, layout, scratch(), scale_at(0), columns,
                                           trusted_sum(depth), result, first_row_, n_tile * kWarpN);
    const auto row = [&](int pass) { return first_row_ + Results::row(pass); };
    recompute<1>(args_, {instance_, 0, depth}, result, doubts, row, column);
  }

  const ShallowArguments& args_;
  uint32_t warp_, instance_, group_;
  int batch_, first_row_, first_n_tile_, end_n_tile_;
};

// The bound caps the registers, so that an SM holds three blocks of four warps where it can.
constexpr int kBoundThreads = std::min(kCardTiles.resident_a.linear_threads, 384);

template <bool kWide>
VOLTUR_KERNEL(kBoundThreads, 1)
matmul_shallow_kernel(const ShallowArguments args) {
  ShallowBlock<kWide>::run(args);
}

void launch_matmul_shallow(const plan::Launch& shape, const ShallowArguments& args, Stream stream) {
  launch_by_width(shape, args, stream, is_float(args.left),
                  [](auto wide) { return matmul_shallow_kernel<decltype(wide)::value>; });
}

}  // namespace voltur
