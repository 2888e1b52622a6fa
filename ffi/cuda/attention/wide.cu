#include "cuda/attention/forward.cuh"

namespace voltur {

void launch_wide_attention(const plan::AttentionPlan& plan, const AttentionArguments& args,
                           Stream stream) {
  launch_tiled_attention<64, 128>(plan, args, stream);
}

}  // namespace voltur
