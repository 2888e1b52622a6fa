#pragma once

namespace voltur::plan {

// Part of every FFI target's name. Raise it when a handler's operands, attributes or results
// change: JAX's compilation cache knows a target by its name alone.
constexpr int kCallingConvention = 8;

}  // namespace voltur::plan

// The handlers. Each is exported as voltur_<name>.
// clang-format off
#define VOLTUR_HANDLERS(X) \
  X(attention) X(attention_backward) X(attention_bias_gradient) \
  X(attention_prepare_keys) X(attention_prepare_queries) \
  X(gated_dual_proj) X(gated_dual_proj_backward) X(outer_update) X(morpho_projection) \
  X(matmul_scale) X(matmul_restore) X(matmul_mend) X(matmul_shallow) X(matmul_streaming) \
  X(mhc_mix) X(mhc_mix_backward) X(mhc_gates) X(mhc_gates_backward) \
  X(mhc_projection) X(mhc_projection_backward) X(mhc_direct_projection) X(mhc_kept) \
  X(linear) X(transition) X(triangle_output) \
  X(paged_attention) X(paged_combine) X(append_kv) X(append_latent) X(quantized_matmul) \
  X(norm) X(norm_backward)
// clang-format on
