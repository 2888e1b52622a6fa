#include "cuda/paged/attention.cuh"

namespace voltur {

void launch_paged_prefill(const plan::PagedPlan& plan, const PagedArguments& args, Stream stream) {
  launch_paged<false>(plan, args, stream);
}

}  // namespace voltur
