// voltur._plan: the planners for Python, so that it pads and refuses by the launchers' own rules.
// A refusal arrives as ValueError.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "plan/bias_gradient.h"
#include "plan/convention.h"
#include "plan/matmul.h"
#include "plan/mhc.h"
#include "plan/norm.h"
#include "plan/paged.h"
#include "plan/quantized.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace voltur::plan;

NB_MODULE(_plan, m) {
  m.attr("CALLING_CONVENTION") = kCallingConvention;
#define VOLTUR_NAME(name) #name,
  m.attr("HANDLERS") = std::vector<const char*>{VOLTUR_HANDLERS(VOLTUR_NAME)};
  m.attr("FP16_AMAX") = kFp16Amax;
  m.attr("MIN_AMAX") = kMinAmax;
  m.attr("MAX_AMAX") = kMaxAmax;
  m.attr("AMAX_ROWS") = kAmaxRows;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("MAX_QUERY_OFFSET") = kMaxQueryOffset;
  m.attr("MAX_AXIS") = kMaxAxis;
  m.attr("VERSION") = VOLTUR_VERSION;

  nb::class_<Launch>(m, "Launch")
      .def_ro("blocks", &Launch::blocks)
      .def_ro("threads", &Launch::threads)
      .def_ro("shared_bytes", &Launch::shared_bytes);

  m.def("has_bfloat16", [](int sm) { return has_bfloat16(Architecture{sm}); });
  m.def("multiprocessors", [](int sm) { return planned_card(Architecture{sm}).multiprocessors; });
  m.def("stored_head_dim", stored_head_dim);
  m.def("stored_bias_keys", stored_bias_keys);
  m.def("stored_channels", stored_channels);
  m.def("rescales_rows", rescales_rows);
  m.def("fills_a_tile", fills_a_tile);

  nb::class_<AttentionProblem>(m, "Attention")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, float,
                    bool, bool, bool, bool, bool, bool, bool>(),
           "groups"_a, "batch"_a, "heads"_a, "key_heads"_a, "queries"_a, "keys"_a, "key_dim"_a,
           "value_dim"_a, "scale"_a = 1.0f, "needs_general_path"_a = false, "has_bias"_a = false,
           "bias_is_aligned"_a = false, "bias_varies_by_batch"_a = false, "is_bfloat16"_a = false,
           "is_float32"_a = false, "has_mixed_bias"_a = false)
      .def("launches",
           [](const AttentionProblem& problem, int sm, bool backward) {
             const auto launch = [&](Pass pass) {
               return plan_attention(Architecture{sm}, pass, problem).launch;
             };
             const bool converts = is_rescaled(Architecture{sm}, problem);
             const auto prepare = [&](int64_t heads, int64_t rows) {
               plan_prepare(problem.groups * problem.batch * heads, rows, kChunkElements, converts);
             };
             check_limits(problem);
             if (converts) prepare(problem.key_heads, problem.keys);
             if (backward) prepare(problem.heads, problem.queries);
             return backward ? std::vector{launch(Pass::kBwdDq), launch(Pass::kBwdDkv)}
                             : std::vector{launch(Pass::kForward)};
           })
      .def("takes_gate", takes_gate)
      .def("section_columns",
           [](const AttentionProblem& problem, int sm) {
             const auto columns = [&](Pass pass) {
               return section_columns(Architecture{sm}, pass, problem.heads / problem.key_heads);
             };
             return std::array{columns(Pass::kForward), columns(Pass::kBwdDq),
                               columns(Pass::kBwdDkv)};
           })
      .def("bias_gradient_splits", [](const AttentionProblem& problem, int sm, int multiprocessors,
                                      bool by_batch, bool by_head, bool by_query) {
        return plan_bias_gradient(card_tiles(Architecture{sm}).bias_gradient, problem, by_batch,
                                  by_head, by_query, 0, multiprocessors)
            .splits;
      });
  m.def("norm", [](int64_t rows, int64_t width, int element_bytes, bool backward) {
    return (backward ? plan_norm_backward(kMostMultiprocessors, 1, rows, width, element_bytes)
                     : plan_norm(1, rows, width, element_bytes))
        .launch;
  });
  const auto gated = [](int sm, int64_t rows, int64_t depth, int64_t channels, bool backward) {
    return plan_gated(Architecture{sm}, backward, kMostMultiprocessors, 1, rows, depth, channels);
  };
  m.def("gated", [=](int sm, int64_t rows, int64_t depth, int64_t channels, bool backward) {
    return gated(sm, rows, depth, channels, backward).launch;
  });
  m.def("gated_partial_sums", [=](int sm, int64_t rows, int64_t depth, int64_t channels) {
    return gated(sm, rows, depth, channels, true).row_blocks;
  });
  m.def("single_span", [](int sm) { return card_tiles(Architecture{sm}).single.channels(); });
  m.def("single", [](int sm, int64_t rows, int64_t depth, int64_t channels) {
    return plan_single(Architecture{sm}, 1, rows, depth, channels).launch;
  });

  m.attr("BLOCK_K") = kBlockK;
  m.attr("WARP_M") = kWarpM;
  m.attr("WARP_N") = kWarpN;
  m.attr("MAX_RESIDENT_K") = kMaxResidentK;
  m.attr("MAX_SIDE_CHANNELS") = kMaxSideChannels;
  m.attr("MAX_WIDE_K") = kMaxWideK;
  m.def("fragment_order",
        [](int sm, bool channel_major) { return fragment_order(Architecture{sm}, channel_major); });
  nb::class_<ResidentAPlan>(m, "ResidentA")
      .def_ro("n_warps", &ResidentAPlan::n_warps)
      .def_ro("launch", &ResidentAPlan::launch);
  m.def("linear", [](int sm, int64_t rows, int64_t depth, int64_t n_tiles, bool gated) {
    return plan_linear(Architecture{sm}, 1, rows, depth, n_tiles, gated);
  });
  m.def("transition", [](int sm, int64_t rows, int64_t depth, int64_t width, bool gated) {
    return plan_transition(Architecture{sm}, 1, rows, depth, width, gated);
  });
  m.def("triangle_output", [](int sm, int64_t rows, int64_t product, int64_t depth, int64_t width) {
    return plan_triangle_output(Architecture{sm}, 1, rows, product, depth, width);
  });

  nb::class_<StreamingPlan>(m, "Streaming")
      .def_prop_ro("rows", [](const StreamingPlan& plan) { return plan.tiles.rows(); })
      .def_prop_ro("columns", [](const StreamingPlan& plan) { return plan.tiles.columns(); })
      .def_ro("splits", &StreamingPlan::splits)
      .def_ro("steps", &StreamingPlan::split_k_tiles)
      .def_ro("launch", &StreamingPlan::launch);
  nb::class_<MatmulProblem>(m, "Matmul")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t>())
      .def("shallow", [](const MatmulProblem& problem,
                         int sm) { return plan_shallow(Architecture{sm}, problem).launch; })
      .def("quantized",
           [](const MatmulProblem& problem, int sm, int bits) {
             return plan_quantized(Architecture{sm}, problem, bits).launch;
           })
      .def("streaming", [](const MatmulProblem& problem, int sm, int multiprocessors) {
        return plan_streaming(Architecture{sm}, problem,
                              streaming_splits(Architecture{sm}, multiprocessors, problem));
      });

  m.attr("MAX_STREAMS") = kMaxStreams;
  m.attr("MAX_SINKHORN_REPEAT") = kMaxSinkhornRepeat;
  m.attr("PASS_MIXES") = kPassMixes;
  m.def("check_streams", check_streams);
  m.def("keeps_tokens", [](int sm, int64_t streams, int64_t width, int64_t mixes, int bytes) {
    return keeps_tokens(Architecture{sm}, streams, width, mixes, bytes);
  });
  m.attr("FEW_TOKENS") = kFewTokens;
  m.def("direct_splits",
        [](int64_t depth) { return plan_direct_projection(1, 1, depth, 1).splits; });
  m.def("mhc_splits", [](int sm, int64_t tokens, int64_t depth, int64_t mixes, int bytes) {
    return plan_mhc_projection(Architecture{sm}, 1, tokens, depth, mixes, bytes).splits;
  });
  nb::class_<MhcBackwardPlan>(m, "MhcBackward")
      .def_ro("mixes", &MhcBackwardPlan::mixes)
      .def_ro("splits", &MhcBackwardPlan::splits);
  m.def("mhc_backward", [](int64_t tokens, int64_t streams, int64_t width, int64_t mixes) {
    return plan_mhc_backward(1, tokens, streams, width, mixes);
  });

  nb::class_<PagedProblem>(m, "Paged")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t,
                    bool, int64_t, int64_t, bool>(),
           "groups"_a, "batch"_a, "tokens"_a, "heads"_a, "key_heads"_a, "key_dim"_a, "value_dim"_a,
           "page_size"_a, "table_pages"_a, "is_dense"_a, "rope_dim"_a = 0, "selected_keys"_a = 0,
           "selects_by_token"_a = false)
      .def("append", plan_append)
      .def("attention", [](const PagedProblem& problem, int sm) {
        const PagedPlan plan = plan_paged(Architecture{sm}, problem);
        return std::pair{plan.launch, plan.splits};
      });
}
