#include "cuda/attention/forward.cuh"

namespace voltur {

void launch_narrow_attention(const plan::AttentionPlan& plan, const AttentionArguments& args,
                             Stream stream) {
  launch_tiled_attention<8, 16, 32>(plan, args, stream);
}

}  // namespace voltur
