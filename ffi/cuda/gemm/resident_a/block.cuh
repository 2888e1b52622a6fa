// A resident-A block's rows: where they lie, which of them count, and their results' way out.
#pragma once

#include "cuda/gemm/resident_a/prologue.cuh"

namespace voltur {

using StagingTile = FragmentTile<32, kWarpN>;
static_assert(StagingTile::kBytes == plan::staging_bytes(kArchitecture) &&
              StagingTile::kBytes >= FragmentLayout::kScratchBytes);

template <class Stored, int kRows>
class ResidentABlock {
 public:
  VOLTUR_DEVICE explicit ResidentABlock(const ResidentAArguments& args,
                                        uint32_t index = unhoisted(block_index()))
      : args_(args) {
    row_ = divmod(index, args.row_blocks) * kRows;
    group_ = index;
  }

  VOLTUR_DEVICE int group() const { return group_; }
  VOLTUR_DEVICE int first_row() const { return row_; }

  VOLTUR_DEVICE Matrix<const Stored> x() const {
    const auto* x = reinterpret_cast<const Stored*>(args_.x.data + group_ * args_.x.group_stride);
    return Matrix<const Stored>{x, args_.depth, args_.rows, args_.depth}.from(row_, 0);
  }

  // The mask at a row of the block; zero past the last row.
  VOLTUR_DEVICE float mask(int row) const {
    row += row_;
    return row < args_.rows ? load_any(args_.mask.data, group_ * args_.mask.group_stride + row, 1)
                            : 0;
  }

  // A bit for each of 32 rows, set if its mask is not zero.
  VOLTUR_DEVICE uint32_t live_rows(int row) const { return ballot(mask(row + lane_index()) != 0); }

  // Starts the reads of a warp's residuals, which would otherwise follow the GEMM.
  VOLTUR_DEVICE void prefetch_residual(int n_tile) const {
    const Matrix<const Half> lines = residual(lane_index(), n_tile);
    if (lines.holds(0, 0)) prefetch_line(lines.at(0, 0));
    if (kRows > kWarpSize && lines.holds(kWarpSize, 0)) prefetch_line(lines.at(kWarpSize, 0));
  }

  // Rounds an accumulator, adds the residual and writes them. live(piece) gives the bits of each
  // 32 rows.
  template <class Result = Stored, class Live>
  VOLTUR_DEVICE void store(const WarpAccumulator<kRows>& acc, const FragmentLayout& layout,
                           const StagingTile& tile, Half* output, int n_tile, Live live) const {
    constexpr int kFragments = StagingTile::kRows / kFragment;
    const Matrix<Half> target{output + int64_t{group_} * args_.rows * args_.width, args_.width,
                              args_.rows, args_.width};
#pragma unroll
    for (int piece = 0; piece < kRows / StagingTile::kRows; ++piece) {
      const int row = piece * StagingTile::kRows;
      AddResidual<Result, StagingTile, kWarpSize> residuals;
      if (has_residual()) residuals.fetch(residual(row, n_tile));
      layout.store<Result>([&](auto put) {
#pragma unroll
        for (int n = 0; n < kFragments * kFragmentsN; ++n) {
          const int r = n / kFragmentsN, c = n % kFragmentsN;
          put(acc.fragment[piece * kFragments + r][c], tile.from_row(r * kFragment), 0,
              c * kFragment);
        }
      });
      const MaskRows mask{live(piece)};
      sync_warp();
      const auto write = [&](const auto&... epilogues) {
        store_tile<kWarpSize>(tile, target.from(row_ + row, n_tile * kWarpN), epilogues...);
      };
      has_residual() ? write(mask, residuals) : write(mask);
      sync_warp();
    }
  }

 private:
  VOLTUR_DEVICE bool has_residual() const { return args_.residual.data != nullptr; }

  VOLTUR_DEVICE Matrix<const Half> residual(int row, int n_tile) const {
    return Matrix<const Half>{args_.residual.data + group_ * args_.residual.group_stride,
                              args_.width, has_residual() ? args_.rows : 0, args_.width}
        .from(row_ + row, n_tile * kWarpN);
  }

  const ResidentAArguments& args_;
  int group_, row_;
};

}  // namespace voltur
