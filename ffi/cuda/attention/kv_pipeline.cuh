// Brings the forward pass its keys, values and bias through shared memory, a step at a time.
#pragma once

#include "cuda/attention/mainloop.cuh"

namespace voltur {

template <class Config>
class KvPipeline {
  static constexpr plan::AttentionTiles kTiles = Config::kTiles;
  static constexpr BiasPath kBias = kTiles.bias;
  static constexpr int kStep = kTiles.step;
  static constexpr int kThreads = kTiles.row_warps * kWarpSize;  // of one batch row
  static constexpr bool kRescaled = Config::kRescaled;
  static constexpr bool kPrefetch = kTiles.stages == 2;
  static constexpr bool kFetchEarly = kPrefetch && !kTiles.fetches_late;
  static constexpr bool kFetchLate = kPrefetch && kTiles.fetches_late;
  static constexpr uint32_t kPairBytes = kTiles.pair_bytes();
  static constexpr uint32_t kStageBytes = kTiles.stage_bytes();
  static constexpr uint32_t kBiasOffset = kTiles.bias_offset();
  // Finding the stage from the key takes more instructions, and saves a register where none is
  // left.
  static constexpr bool kDerivesStage =
      kTiles.resident_blocks > 2 &&
      (kRescaled || (kCopiesAreAsync &&
                     (kBias != BiasPath::kAligned || !Format<typename Config::Stored>::kFitsFp16)));

  using KeyTile = SwizzledTile<typename Config::Element, kStep, Config::kTiles.head_dim>;
  using ValueTile = SwizzledTile<typename Config::Element, kStep, Config::kTiles.slice()>;
  template <class Tile>
  using Copy = TileCopy<Tile, kThreads, kFetchEarly ? Edge::kStale : Edge::kZero>;

 public:
  // Reads a head's keys from origin.column up to `keys`, and their values from `value_column` on.
  VOLTUR_DEVICE KvPipeline(const ForwardArguments& args, const Head& head, const Head& key_head,
                           int keys, uint32_t batch_row, int value_column, const WarpOrigin& origin)
      : batch_row_(batch_row),
        key_copy_(key_head.matrix(args.key, keys, args.key_dim).from(origin.column, 0)),
        value_copy_(
            key_head.matrix(args.value, keys, args.value_dim).from(origin.column, value_column)),
        bias_(args, origin),
        mask_(key_flags(args, head, origin.column), args.key_mask.column, keys - origin.column),
        amaxes_(key_head.at(args.key_amaxes) + origin.column) {}

  // Brings the first step, and calls commit_queries() where that waits least.
  template <class Commit>
  VOLTUR_DEVICE void start(Commit commit_queries) {
    if (!kFetchEarly) commit_queries();
    fetch(0);
    if (kFetchEarly) commit_queries();
    commit(0);
    sync_block();
  }

  // Either starts the next step's reads, as the tiles say. Past the last key it reads nothing.
  VOLTUR_DEVICE void prefetch_early() {
    if (kFetchEarly) fetch(kStageBytes - stage_);
  }
  VOLTUR_DEVICE void prefetch_late() {
    if (kFetchLate) fetch(kStageBytes - stage_);
  }

  VOLTUR_DEVICE void advance() {
    if (kPrefetch) {
      stage_ =
          kDerivesStage ? uint32_t(key_ + kStep) / kStep % 2 * kStageBytes : kStageBytes - stage_;
    } else {
      sync_block_apart();
      fetch(stage_);
    }
    commit(stage_);
    sync_block_apart();
    key_ += kStep;
    prefetch_early();  // ahead of the loop's branch, or the compiler sinks the loads towards their
                       // use
  }

  // After this, other tiles may overlay the stages.
  VOLTUR_DEVICE void drain() const {
    if (kFetchEarly && kCopiesAreAsync) sync_transfers();
  }

  // The current step: its first key, counted from origin.column, and what it holds.
  VOLTUR_DEVICE int key() const { return key_; }
  VOLTUR_DEVICE KeyTile keys() const { return key_tile(stage_); }
  VOLTUR_DEVICE ValueTile values() const { return value_tile(stage_); }
  VOLTUR_DEVICE KeyAmaxes amaxes() const { return amaxes_.amaxes(); }
  // With -inf for hidden keys.
  VOLTUR_DEVICE auto bias() const {
    return bias_.template terms<kStep>(stage_ + kBiasOffset, 0,
                                       [&](auto& bias) { hide_columns(bias, mask_.visible()); });
  }
  VOLTUR_DEVICE uint32_t visible() const { return mask_.visible(); }
  VOLTUR_DEVICE bool is_visible() const { return mask_.visible() != 0; }
  VOLTUR_DEVICE bool is_plain() const { return is_visible() && !(kRescaled && amaxes().mixed()); }

 private:
  VOLTUR_DEVICE KeyTile key_tile(uint32_t stage) const { return {stage + batch_row_ * kPairBytes}; }
  VOLTUR_DEVICE ValueTile value_tile(uint32_t stage) const {
    return {key_tile(stage).base + KeyTile::kBytes};
  }

  VOLTUR_DEVICE void fetch(uint32_t stage) {
    mask_.fetch();
    amaxes_.fetch(mask_.coming());
    key_copy_.fetch_rows(key_tile(stage), mask_.coming());
    value_copy_.fetch_rows(value_tile(stage), mask_.coming());
    bias_.fetch(stage + kBiasOffset);
  }

  // Commits the step that was fetched last, and moves the copies on to the next.
  VOLTUR_DEVICE void commit(uint32_t stage) {
    key_copy_.commit(key_tile(stage));
    value_copy_.commit(value_tile(stage));
    bias_.commit(stage + kBiasOffset);
    mask_.commit();
    amaxes_.commit();
    key_copy_.move(kStep, 0);
    value_copy_.move(kStep, 0);
    finish_transfers();
  }

  uint32_t batch_row_;
  Copy<KeyTile> key_copy_;
  Copy<ValueTile> value_copy_;
  Bias<Config> bias_;
  ColumnMask<kStep> mask_;
  KeyAmaxCopy<kStep, kRescaled> amaxes_;
  uint32_t stage_ = 0;
  int key_ = 0;
};

}  // namespace voltur
