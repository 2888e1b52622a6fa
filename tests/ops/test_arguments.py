"""Bad input gets a message that names the argument, from Python and from the handlers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from inputs import OPS, operands
from voltur import _plan
from voltur._runtime import loader
from voltur._testing import oracle
from voltur._testing.comparison import Sample, function_of
from voltur._testing.draw import Draw


def half(*shape):
    return np.ones(shape, "float16")


Q, W = half(2, 5, 4, 8), half(8, 6)
POOL = half(3, 16, 2, 8)
CACHE = {"k_pages": POOL, "v_pages": POOL, "page_table": [[0], [1]], "lengths": [5, 5]}
LATENT_CACHE = {"pages": half(3, 16, 16), "page_table": [[0], [1]], "lengths": [5, 5]}
TREE, ANGLES = np.ones((2, 5, 5), bool), dict.fromkeys(("cos", "sin"), half(9, 4))
VALID = {
    "dot_product_attention": {"query": Q, "key": Q, "value": Q},
    "layer_norm": {"x": half(3, 8)},
    "gated_dual_proj": {"x": half(3, 8), "wp": W, "bp": None, "wg": W, "bg": None},
    "transition": {"x": half(3, 8), "w1": W, "w2": W.T}
    | dict.fromkeys(("scale", "offset", "b1", "b2")),
    "triangle_multiplication": {
        "x": half(3, 3, 8),
        "wp": W,
        "wg": W,
        "wo": half(3, 6),
        "output_wg": W,
    },
    "triangle_attention": {"x": half(3, 3, 8), "wb": half(8, 2), "wo": half(2, 4, 6)}
    | dict.fromkeys(("wq", "wk", "wv"), half(8, 2, 4)),
    "morpho_attention": {
        "x": half(3, 8),
        "w_phi": W,
        "w_v": half(8, 8),
        "num_heads": 2,
        "cube_m": 3,
    }
    | dict.fromkeys(("gate_q", "gate_k"), half(2, 3)),
    "pre": {"residual": half(5, 2, 3), "fn": W, "scale": half(3), "base": half(8)},
    "post": {
        "x": half(5, 3),
        "residual": half(5, 2, 3),
        "post_mix": half(5, 2, 1),
        "comb_mix": half(5, 2, 2),
    },
    "paged_attention": {"query": Q} | CACHE,
    "append_kv": {"qkv": half(2, 5, 64)} | CACHE,
    "latent_attention": {"query_latent": Q, "query_rope": Q, "scale": 1.0} | LATENT_CACHE,
    "append_latent": {"latent": Q[:, :, 0], "rope_key": Q[:, :, 0]} | LATENT_CACHE,
}
BAD = {
    "paged_attention": [
        ({"query": half(2, 5, 4, 16)}, ValueError, "query has shape .*dim = 8"),
        ({"query": half(2, 5, 3, 8)}, ValueError, "k_pages has 2 heads; expected a divisor"),
        ({"query": Q.astype("float32")}, TypeError, "k_pages has dtype float16; expected int8 or"),
        ({"v_pages": half(4, 16, 2, 8)}, ValueError, "v_pages has shape .*pages = 3"),
        ({"page_table": half(2, 1)}, TypeError, "page_table has dtype float16"),
        ({"lengths": np.arange(3)}, ValueError, "lengths has shape .*batch = 2"),
        ({"k_scale": 1.0}, ValueError, "k_scale is 1.0; expected one for int8 pages"),
        (dict.fromkeys(("k_pages", "v_pages"), POOL.astype("int8")), ValueError, "k_scale is None"),
        ({"window": 0}, ValueError, "window is 0; expected at least 1"),
        ({"sink_tokens": -1}, ValueError, "sink_tokens is -1"),
        ({"alibi_slopes": half(2)}, ValueError, "alibi_slopes has shape"),
        ({"tree_mask": TREE[:, 1:]}, ValueError, "tree_mask has shape .*tokens = 5"),
        ({"tree_mask": 1 * TREE}, TypeError, "tree_mask has dtype int32; expected bool"),
        ({"tree_mask": TREE, "is_causal": False}, ValueError, "tree_mask needs .*is_causal=True"),
        ({"window": 3, "is_causal": False}, ValueError, "window needs"),
        ({"selected": np.ones((2, 3, 1, 4), int)}, ValueError, "expected 1 or 5 for its tokens"),
        ({"selected": np.ones((2, 1, 4, 4), int)}, ValueError, "1 or 2 for its key_heads"),
        ({"selected": [[[[0]]]] * 2, "selected_size": 4}, ValueError, "1 or the page size, 16"),
        ({"selected_size": 1}, ValueError, "there is no `selected`"),
        ({"out_dtype": "uint8"}, TypeError, "out_dtype is uint8; expected int8, float8_e4m3fn"),
    ],
    "latent_attention": [
        ({"pages": half(3, 16, 24)}, ValueError, r"pages has shape .*latent_dim\+rope_dim = 16"),
        ({"query_rope": Q[:, :, :2]}, ValueError, "query_rope has shape .*heads = 4"),
        ({"scale": None}, TypeError, "scale is None"),
        ({"pages": np.ones((3, 16, 16), "int8")}, ValueError, "kv_scale is None"),
    ],
    "append_latent": [
        ({"pages": np.ones((3, 16, 16), "float32")}, TypeError, "^pages has dtype float32"),
        ({"cos": half(9, 8), "sin": half(9, 8)}, ValueError, "cos has shape .*rows of 1 to 4"),
    ],
    "append_kv": [
        ({"qkv": half(2, 5, 60)}, ValueError, "qkv has width 60; expected heads of 8, and 32 for"),
        ({"qkv": (Q, Q)}, ValueError, "qkv has 2 parts"),
        ({"qkv": (Q, Q, Q)}, ValueError, "k has shape .*key_heads = 2"),
        ({"cos": half(9, 4)}, TypeError, "sin is a NoneType"),
        ({"positions": np.ones((2, 5), int)}, ValueError, "positions needs cos and sin"),
        (ANGLES | {"positions": np.ones((3, 2, 5), int)}, ValueError, "positions has shape"),
        (ANGLES | {"mrope_sections": (1, 1, 2)}, ValueError, "mrope_sections needs positions"),
        (
            ANGLES | {"mrope_sections": (1, 1, 1), "positions": np.ones((3, 2, 5), int)},
            ValueError,
            "expected a sum of 4",
        ),
        ({"cos": half(9, 8), "sin": half(9, 8)}, ValueError, "cos has shape .*rows of 1 to 4"),
    ],
    "morpho_attention": [
        ({"num_heads": 3}, ValueError, "num_heads is 3; expected a divisor"),
        ({"cube_m": 4}, ValueError, r"w_phi has shape \(8, 6\).*cube_m = 8"),
        ({"cube_m": 3.0}, TypeError, "cube_m is 3.0"),
        ({"gate_k": half(6)}, ValueError, "gate_k has shape"),
        ({"w_v": W}, ValueError, "w_v has shape"),
        ({"scale": 1.7e308}, ValueError, "scale is 1.7e.308; expected a magnitude"),
    ],
    "pre": [
        ({"residual": half(6)}, ValueError, r"residual has shape \(6,\)"),
        ({"fn": W.T}, ValueError, r"fn has shape \(6, 8\); expected \[mixes = 8, n\*width = 6"),
        ({"scale": half(8)}, ValueError, "scale has shape .*parts = 3"),
        ({"norm_weight": half(3)}, ValueError, "norm_weight has shape"),
        ({"sinkhorn_repeat": 0}, ValueError, "sinkhorn_repeat is 0"),
        ({"norm_eps": -1}, ValueError, "norm_eps is -1"),
    ],
    "post": [
        ({"x": half(4, 3)}, ValueError, r"x has shape \(4, 3\)"),
        ({"x": np.ones((5, 3), "float32")}, TypeError, "x has dtype float32; expected residual's"),
        ({"comb_mix": half(2, 2)}, ValueError, "comb_mix has shape"),
        ({"post_mix": half(5, 3)}, ValueError, "post_mix has shape"),
    ],
    "transition": [
        ({"w1": half(7, 6)}, ValueError, r"w1 has shape \(7, 6\); expected \[depth = 8, inner = 6"),
        ({"activation": "swiglu"}, ValueError, "w1 has shape .*inner = 12"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'"),
        ({"w2": half(6, 4), "add_input": True}, ValueError, "w2 has shape .*depth = 8"),
        ({"w2": W.T.astype("float32")}, TypeError, "w2 has dtype float32; expected x's float16"),
        ({"w1": None}, TypeError, "w1 is a NoneType"),
        ({"mask": half(4)}, ValueError, r"mask has shape \(4,\)"),
    ],
    "triangle_multiplication": [
        ({"x": half(3, 4, 8)}, ValueError, r"x has shape \(3, 4, 8\); expected \[..., N, N, depth"),
        ({"direction": "in"}, ValueError, "direction is 'in'"),
        ({"wo": half(6, 6)}, ValueError, r"wp has shape .*2\*inner = 12"),
        ({"center_scale": half(8)}, ValueError, "center_scale has shape"),
        ({"output_wg": half(8, 8)}, ValueError, "output_wg has shape"),
    ],
    "triangle_attention": [
        ({"x": half(3, 8)}, ValueError, r"x has shape \(3, 8\)"),
        ({"node": "end"}, ValueError, "node is 'end'"),
        ({"wv": half(8, 2, 8)}, ValueError, "wv has shape .*dim = 4"),
        ({"wb": half(8, 3)}, ValueError, "wb has shape .*heads = 2"),
        ({"bg": half(2, 4)}, ValueError, "bg came without wg"),
        ({"mask": half(3)}, ValueError, "mask has shape"),
    ],
    "dot_product_attention": [
        ({"query": half(5, 8)}, ValueError, r"query has shape \(5, 8\)"),
        ({"query": Q.astype("int32")}, TypeError, "query has dtype int32"),
        ({"query": None}, TypeError, "query is a NoneType"),
        (
            {"key": Q.astype("float32")},
            TypeError,
            "key has dtype float32; expected query's float16",
        ),
        ({"key": half(3, 5, 4, 8)}, ValueError, r"key has shape \(3, 5, 4, 8\)"),
        ({"key": half(2, 5, 4, 16)}, ValueError, "key has shape"),
        ({"value": half(2, 6, 4, 8)}, ValueError, "value has shape"),
        ({"key": half(2, 5, 3, 8), "value": half(2, 5, 3, 8)}, ValueError, "key has 3 heads"),
        ({"bias": half(5, 4)}, ValueError, r"bias has shape \(5, 4\).*\(2, 4, 5, 5\)"),
        ({"bias": half(1, 1, 1, 1, 1)}, ValueError, "bias has shape"),
        ({"bias": np.ones(5, bool)}, TypeError, "bias has dtype bool"),
        ({"mask": -1e4 * half(5)}, ValueError, "mask has negative entries.* Pass it as bias"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"scale": 1.7e308}, ValueError, "scale is 1.7e.308; expected a magnitude"),
        ({"query_seq_lengths": half(2)}, TypeError, "query_seq_lengths has dtype float16"),
        (
            {"key_value_seq_lengths": np.arange(3)},
            ValueError,
            r"lengths has shape \(3,\); expected \(2,\)",
        ),
        ({"local_window_size": (1, 2, 3)}, TypeError, r"local_window_size is \(1, 2, 3\)"),
        ({"local_window_size": 1.5}, TypeError, "local_window_size is 1.5"),
        ({"sinks": half(5)}, ValueError, r"sinks has shape \(5,\); expected \(4,\)"),
        ({"logits_soft_cap": 0}, ValueError, "logits_soft_cap is 0"),
        ({"layout": "bhsd"}, ValueError, "layout is 'bhsd'; expected one of 'seq', 'heads'"),
        ({"implementation": "cudnn"}, ValueError, "implementation is 'cudnn'"),
    ],
    "layer_norm": [
        ({"x": np.float16(1)}, ValueError, "x is a scalar"),
        ({"x": np.ones(4, "int32")}, TypeError, "x has dtype int32"),
        ({"scale": half(7)}, ValueError, r"scale has shape \(7,\); expected \(8,\)"),
        ({"offset": half(1, 8)}, ValueError, "offset has shape"),
        ({"eps": -1}, ValueError, "eps is -1"),
    ],
    "gated_dual_proj": [
        ({"wp": half(7, 6)}, ValueError, r"wp has shape \(7, 6\)"),
        ({"wg": half(8, 4)}, ValueError, r"wg has shape \(8, 4\); expected \(8, 6\)"),
        ({"wg": W.astype("float32")}, TypeError, "wg has dtype float32"),
        ({"bp": half(8)}, ValueError, "bp has shape"),
        ({"mask": half(4)}, ValueError, r"mask has shape \(4,\); expected \(3,\)"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"wp": half(8, 5), "wg": half(8, 5), "split": True}, ValueError, "even number"),
    ],
}


@pytest.mark.parametrize("implementation", ["xla", "sm75-host"])
@pytest.mark.parametrize(
    ("op", "change", "error", "message"), [(op, *c) for op in BAD for c in BAD[op]]
)
def test_python_refuses(implementation, op, change, error, message):
    with pytest.raises(error, match=message):
        function_of(op)(**{"implementation": implementation, **VALID[op], **change})


def test_a_traced_scale_must_be_one_number():
    with pytest.raises(TypeError, match=r"scale is float32\[2\]; expected one real number"):
        jax.jit(lambda scale: voltur.dot_product_attention(Q, Q, Q, scale=scale))(np.ones(2))


ABSENT = np.zeros(0, "float32")


def every_operand(op, rng):
    """A bfloat16 call that leaves out none."""
    if " " in op:
        route, dtype = op.split()
        return Draw(dtype).matmul(route, 9, 24, 16)
    if op not in OPS:
        sizes = {
            "opm_update": (9, 16, 2, 128),
            "morpho_attention": (9, 16, 2, 8),
            "pre_norm_fn": (33, 4, 16),
            "head": (9, 4, 15),
        }
        sizes |= {"paged_attention": ([300, 9], 2), "append_kv": ([20, 9], 2, (32, 32), 32, "int8")}
        sizes |= {"append_latent": ([20, 9], 2), "quantized_matmul": (3, 64, 8)}
        usual = (9, 4, 16) if hasattr(voltur.mhc, op) else (9, 16, 8)
        return getattr(Draw("bfloat16"), op)(*sizes.get(op, usual))
    args = [x.astype(jnp.bfloat16) if x.dtype == "float16" else x for x in operands(op, rng)]
    lengths = np.array([9, 9], "int32")
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "sinks": half(6)}
    return Sample(op, tuple(args), options if op == "dot_product_attention" else {})


def recorded_calls(kernels, sample, monkeypatch):
    """The first call of each handler, forward and backward."""
    calls, ffi_call = {}, jax.ffi.ffi_call

    def record(target, types, **settings):
        def call(*operands, **numbers):
            arrays = [[np.ones(x.shape, x.dtype) for x in each] for each in (operands, types)]
            calls.setdefault(target, (arrays, numbers, settings))
            return ffi_call(target, types, **settings)(*operands, **numbers)

        return call

    jax.clear_caches()
    with monkeypatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", record)
        program = jax.jit(sample.program(kernels.name, sample.differentiable))
        program.lower(sample.arrays, sample.expected()[1])  # where a matmul takes its route
    return calls


def damaged(arrays):
    """The same arrays with one of the wrong rank, dtype or size, or with one too many."""
    yield [*arrays, ABSENT, ABSENT]
    for i, x in enumerate(arrays):
        longer = (np.ones(x.shape + 101 * step, x.dtype) for step in np.eye(x.ndim, dtype=int))
        for wrong in (x[0], x.astype("int16"), *longer) if x.size else ():
            yield [*arrays[:i], wrong, *arrays[i + 1 :]]


HANDLERS = {
    "dot_product_attention": "attention attention_backward attention_bias_gradient "
    "attention_prepare_keys attention_prepare_queries",
    "layer_norm": "norm norm_backward",
    "gated_dual_proj": "gated_dual_proj gated_dual_proj_backward",
    "scaled bfloat16": "matmul_scale matmul_restore",
    "scaled float32": "matmul_mend",
    "shallow bfloat16": "matmul_shallow",
    "streaming float32": "matmul_streaming",
    "transition": "transition",
    "output_projection": "linear",
    "ln_gated_dual_proj": "linear",
    "trimul_epilogue_ln": "triangle_output",
    "opm_update": "outer_update",
    "morpho_attention": "morpho_projection",
    "post": "mhc_mix mhc_mix_backward",
    "pre": "mhc_kept mhc_gates_backward mhc_projection_backward",
    "pre_norm_fn": "mhc_projection mhc_gates",
    "head": "mhc_direct_projection",
    "paged_attention": "paged_attention paged_combine",
    "append_kv": "append_kv",
    "append_latent": "append_latent",
    "quantized_matmul": "quantized_matmul",
}


def test_every_handler_is_tried():
    assert set(" ".join(HANDLERS.values()).split()) == set(_plan.HANDLERS)


@pytest.mark.parametrize("op", HANDLERS)
def test_handlers_check_again(host, rng, monkeypatch, op):
    calls = recorded_calls(host, every_operand(op, rng), monkeypatch)
    for target in map(loader.Library(75, host=True).target, HANDLERS[op].split()):
        (inputs, results), numbers, settings = calls[target]

        def call(inputs, results, target=target, numbers=numbers, settings=settings):
            jax.block_until_ready(jax.ffi.ffi_call(target, results, **settings)(*inputs, **numbers))

        call(inputs, results)
        needed = int("attention_prepare" in target)  # they start with the lengths
        attempts = [([*inputs[:needed], ABSENT, *inputs[needed + 1 :]], results)]
        attempts += [(inputs, results, target, {})] * bool(numbers)
        # A wider page table is only room for longer sequences.
        wider_table = (1, 2, 101 + inputs[2].shape[-1]) if op in oracle.INFERENCE_OPS else None
        attempts += [
            (wrong, results)
            for wrong in damaged(inputs)
            if not wider_table or wrong[2].shape != wider_table
        ]
        # A longer first axis is only more groups, which share the operands.
        attempts += [
            (inputs, wrong)
            for wrong in damaged(results)
            if {y.shape[:1] for y in wrong if y.size} != {(102,)}
        ]
        for attempt in attempts:
            with pytest.raises(
                (ValueError, RuntimeError), match=r"voltur \w+: |input_output_alias"
            ):
                call(*attempt)
