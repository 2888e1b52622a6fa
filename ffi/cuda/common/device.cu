#include "cuda/common/device.h"

#include "primitives.cuh"

namespace voltur {

int multiprocessor_count() { return query_multiprocessors(); }

}  // namespace voltur
