#include "cuda/paged/attention.cuh"

namespace voltur {

void launch_paged_decoding(const plan::PagedPlan& plan, const PagedArguments& args, Stream stream) {
  launch_paged<true>(plan, args, stream);
}

}  // namespace voltur
