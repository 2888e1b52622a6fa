#pragma once

namespace voltur::plan {

// Part of every FFI target's name. Raise it when a handler's operands, attributes or results
// change: JAX's compilation cache knows a target by its name alone.
constexpr int kCallingConvention = 3;

}  // namespace voltur::plan
