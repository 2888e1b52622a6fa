// voltur._plan: the planners for Python, so that it pads and refuses by the launchers' own rules.
// A refusal arrives as ValueError.
#include <nanobind/nanobind.h>

#include "plan/attention.h"
#include "plan/convention.h"
#include "plan/norm.h"
#include "plan/projection.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace voltur::plan;

NB_MODULE(_plan, m) {
  m.attr("CALLING_CONVENTION") = kCallingConvention;
  m.attr("VERSION") = VOLTUR_VERSION;

  nb::class_<Launch>(m, "Launch")
      .def_ro("blocks", &Launch::blocks)
      .def_ro("threads", &Launch::threads)
      .def_ro("shared_bytes", &Launch::shared_bytes);

  m.def("shared_limit", [](int sm) { return planned_card(Architecture{sm}).shared_bytes; });
  m.def("stored_head_dim", stored_head_dim);
  m.def("stored_bias_keys", stored_bias_keys);
  m.def("stored_channels", stored_channels);

  m.def(
      "attention",
      [](int sm, int64_t batch, int64_t heads, int64_t queries, int64_t keys, int64_t key_dim,
         int64_t value_dim, float scale, bool has_bias, bool bias_is_aligned,
         bool bias_varies_by_batch, bool mask_varies_by_query) {
        return plan_attention(Architecture{sm},
                              {1, batch, heads, queries, keys, key_dim, value_dim, scale, has_bias,
                               bias_is_aligned, bias_varies_by_batch, mask_varies_by_query})
            .launch;
      },
      "sm"_a, "batch"_a, "heads"_a, "queries"_a, "keys"_a, "key_dim"_a, "value_dim"_a,
      "scale"_a = 1.0f, "has_bias"_a = false, "bias_is_aligned"_a = false,
      "bias_varies_by_batch"_a = false, "mask_varies_by_query"_a = false);
  m.def("norm", [](int64_t rows, int64_t width, int element_bytes) {
    return plan_norm(1, rows, width, element_bytes).launch;
  });
  m.def("gated", [](int sm, int64_t rows, int64_t depth, int64_t channels) {
    const Architecture architecture{sm};
    return plan_gated(architecture, planned_card(architecture).multiprocessors, 1, rows, depth,
                      channels)
        .launch;
  });
}
