// What differs between a handler for the CPU and one for CUDA; see ffi/cuda/arch/platform.h.
#pragma once

#include "cuda/common/types.h"
#include "host/machine.h"
#include "xla/ffi/api/ffi.h"

namespace voltur {

using host::declare_buffer;
using host::forget_buffers;

struct StreamContext {};

}  // namespace voltur

// The CPU backend has no stream to give.
template <>
struct xla::ffi::CtxDecoding<voltur::StreamContext> {
  using Type = voltur::Stream;
  static std::optional<Type> Decode(const XLA_FFI_Api*, XLA_FFI_ExecutionContext*,
                                    DiagnosticEngine&) {
    return Type{};
  }
};
