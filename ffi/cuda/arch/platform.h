// What differs between a handler for CUDA and one for the CPU; see ffi/host/platform.h.
#pragma once

#include "cuda/common/types.h"
#include "xla/ffi/api/ffi.h"

namespace voltur {

// Only the host build checks a kernel's accesses against the call's buffers.
inline void forget_buffers() {}
inline void declare_buffer(void*, size_t, bool) {}

using StreamContext = xla::ffi::PlatformStream<Stream>;

}  // namespace voltur
