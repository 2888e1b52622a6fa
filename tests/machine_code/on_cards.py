"""Tests that compile for a V100 and a T4, and run nothing. test_card_compile.py starts them.

Alone: python -m tools.card_compile -m pytest tests/machine_code/on_cards.py
"""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
import slices
import voltur
from voltur._bench import matmul_workloads, program_workloads
from voltur._testing.comparison import Sample
from voltur._testing.draw import Draw
from voltur._testing.samples import samples

from tools import fits, hlo
from tools.card_compile import compile_for, pretending
from tools.cards import CARDS

HALF_DTYPES = ("float16", "bfloat16")
SAMPLES = samples()
SLICES = {
    f"{program}: {label}": case
    for program, cases in slices.PROGRAMS.items()
    for label, case in cases.items()
}


def large_attention(draw):
    args = (draw.normal(2, 512, 8, 64), *draw.normal(2, 2, 512, 2, 64), draw.normal(8, 512, 512))
    return Sample("dot_product_attention", args, {"sinks": draw.floats(8)})


# At a model's sizes, where XLA leaves every matmul to cuBLAS and the ops take their other paths.
LARGE = {
    "attention": large_attention,
    "gated_dual_proj": lambda draw: slices.projection(draw, 1024),
    "transition": lambda draw: draw.transition(4096, 128, 512),
    "wide transition": lambda draw: draw.transition(1024, 768, 1536, "swiglu"),
    "triangle_multiplication": lambda draw: draw.triangle_multiplication(128, 128, 128),
    "triangle_attention": lambda draw: draw.triangle_attention(128, 128, 32),
    "outer_product_mean, shallow": lambda draw: draw.outer_product_mean(8, 128, 64, 32),
    "outer_product_mean, deep": lambda draw: draw.outer_product_mean(512, 128, 64, 32),
    "morpho_attention": lambda draw: draw.morpho_attention(512, 512, 8, 32),
    "mHC pre": lambda draw: draw.pre(512, 4, 1024),
    "mHC post": lambda draw: draw.post(512, 4, 1024),
    "mHC head": lambda draw: draw.head(512, 4, 1024),
}


@pytest.fixture(params=CARDS, ids=lambda card: card.name)
def card(request):
    if not voltur.available(request.param.sm):
        pytest.skip(f"needs the sm{request.param.sm} library")
    return request.param


def with_gradients(card, sample, implementation=None):
    cotangent = jax.eval_shape(sample.call("xla"), sample.arrays)
    program = sample.program(implementation, sample.differentiable)
    return compile_for(card, program, sample.arrays, cotangent)


def assert_calls_its_library(card, compiled):
    assert {target.split("_")[1] for target in hlo.handlers(compiled)} == {f"sm{card.sm}"}


def off_the_tensor_cores(compiled):
    """The matmuls with an operand that is not float16."""
    found = hlo.matmuls(compiled)
    return [x for x in found if not all(kind.startswith("f16[") for kind in x[1:])]


class TestOps:
    @pytest.mark.parametrize("label", SAMPLES)
    def test_the_cases_of_voltur_check(self, card, label):
        sample = SAMPLES[label]
        compiled = with_gradients(card, sample)
        assert_calls_its_library(card, compiled)
        if sample.args[0].dtype.name in HALF_DTYPES or sample.tolerances["float32"] > 1e-5:
            assert off_the_tensor_cores(compiled) == []

    @pytest.mark.parametrize("dtype", HALF_DTYPES)
    @pytest.mark.parametrize("op", LARGE)
    def test_large_matmuls_are_float16(self, card, op, dtype):
        compiled = with_gradients(card, LARGE[op](Draw(dtype)))
        assert_calls_its_library(card, compiled)
        assert off_the_tensor_cores(compiled) == []

    @pytest.mark.parametrize(
        ("size", "way", "dtype"),
        [*((1024, "cuBLAS", dtype) for dtype in (*HALF_DTYPES, "float32")), (4, "dot", "bfloat16")],
    )
    def test_a_plain_matmul_is_noticed_unless_float16(self, card, size, way, dtype):
        x = jax.ShapeDtypeStruct((size, size), dtype)
        compiled = compile_for(card, jnp.matmul, x, x)
        assert [found[0] for found in hlo.matmuls(compiled)] == [way]
        assert bool(off_the_tensor_cores(compiled)) == (dtype != "float16")

    def test_the_matmuls_of_a_bfloat16_reference_are_noticed(self, card):
        compiled = with_gradients(card, LARGE["gated_dual_proj"](Draw("bfloat16")), "xla")
        assert not hlo.handlers(compiled)
        assert off_the_tensor_cores(compiled)


class TestMatmuls:
    @staticmethod
    def compiled(card, label, dtype):
        equation, sizes = matmul_workloads.TARGETS[label]
        shapes, numbers = matmul_workloads.operands_of(equation, **sizes)
        args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        return compile_for(card, lambda a, b: voltur.dot_general(a, b, numbers), *args), args

    @pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
    @pytest.mark.parametrize("label", matmul_workloads.TARGETS)
    def test_tensor_cores_and_temporary_memory(self, card, label, dtype):
        """Which is at most the operands in float16, their scales, and the result."""
        compiled, args = self.compiled(card, label, dtype)
        assert_calls_its_library(card, compiled)
        assert off_the_tensor_cores(compiled) == []
        copies = sum(2 * x.size + 4 * x.size // min(x.shape[-2:]) for x in args)
        assert temporary_bytes(compiled) <= copies + compiled.memory_analysis().output_size_in_bytes

    @pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
    @pytest.mark.parametrize("label", matmul_workloads.TARGETS)
    def test_xla_copies_and_converts_nothing(self, card, label, dtype):
        """But for the sum of a split depth, and a float32 result's scales."""
        entry = list(hlo.computations(self.compiled(card, label, dtype)[0]).values())[-1]
        passes = [x for x in entry.values() if x.opcode in ("fusion", "copy")]
        assert len(passes) <= 1, passes

    def test_matmuls_of_one_operand_stay_apart(self, card):
        def both(x, *weights):
            return [voltur.dot_general(x, w, (((1,), (0,)), ((), ()))) for w in weights]

        x, w = (jax.ShapeDtypeStruct((rows, 1024), "bfloat16") for rows in (2048, 1024))
        assert len(hlo.matmuls(compile_for(card, both, x, w, w))) == 2

    @pytest.mark.parametrize("columns", [4000, 5000])
    def test_a_vector_is_ours_just_where_xla_would_widen_the_matrix(self, card, columns):
        args = [jax.ShapeDtypeStruct(x, "bfloat16") for x in ((1, 2048), (2048, columns))]
        ours, stock = (
            compile_for(card, lambda a, b, f=f: f(a, b, (((1,), (0,)), ((), ()))), *args)
            for f in (voltur.dot_general, jax.lax.dot_general)
        )
        assert bool(hlo.handlers(ours)) == bool(hlo.matmuls(stock)) == (columns == 5000)

    @pytest.mark.parametrize("op", [*list(LARGE)[:6], "morpho_attention"])
    def test_float32_ops(self, card, op):
        sample = LARGE[op](Draw("float32"))
        sample.options["precision"] = "tensorfloat32"
        compiled = with_gradients(card, sample)
        assert_calls_its_library(card, compiled)
        assert off_the_tensor_cores(compiled) == []


@pytest.mark.parametrize("name", list(program_workloads.PROGRAMS)[:2])
def test_an_unmodified_program_leaves_no_matmul_off_the_tensor_cores(card, name):
    model = program_workloads.PROGRAMS[name]
    args = jax.eval_shape(lambda: model.arguments(name.rpartition(" ")[2]))
    with pretending(card), voltur.install():
        compiled = compile_for(card, model.program(model.forward), *args)
    assert_calls_its_library(card, compiled)
    assert off_the_tensor_cores(compiled) == []


def compiled_case(card, case, **options):
    return compile_for(card, case.function(None), case.draw(0)[0], compiler_options=options)


def temporary_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


XLA_FINDS_A_CYCLE = pytest.mark.xfail(
    raises=jax.errors.JaxRuntimeError,
    strict=True,
    reason="XLA fuses both updates of one buffer into the call, and finds a cycle",
)


class TestSlices:
    @pytest.mark.parametrize("label", SLICES)
    def test_xla_hands_the_slices_to_the_handlers(self, card, label):
        """Or test_slices.py would prove nothing on a GPU."""
        case = SLICES[label]
        compiled = compiled_case(card, case)
        assert_calls_its_library(card, compiled)
        fused = hlo.fused_with(compiled)
        assert "reads" not in case.fused or fused & {"slice", "dynamic-slice"}
        assert "writes" not in case.fused or "dynamic-update-slice" in fused
        assert "slice" not in hlo.fused_with(compiled, "__cublas")  # which refuses odd addresses

    def test_xla_would_hand_cublas_an_unaligned_slice(self, card):
        x, flat = Draw().normal(128, 128), Draw().normal(128 * 128 + 1)
        compiled = compile_for(card, lambda x, flat: x @ flat[1:].reshape(x.shape), x, flat)
        assert "slice" in hlo.fused_with(compiled, "__cublas")

    @pytest.mark.parametrize("mode", slices.MODES)
    @pytest.mark.parametrize("label", ["unaligned norms: x[1:]", "pools in a scan: append_kv"])
    def test_only_one_mode_puts_the_slices_into_a_graph(self, card, tmp_path, label, mode):
        compiled_case(card, SLICES[label], xla_dump_to=str(tmp_path), **slices.MODES[mode])
        thunks = "".join(path.read_text() for path in tmp_path.glob("*thunk_sequence*"))
        assert "kDynamicSliceFusion" in thunks
        recorded = re.search(r"^( *)\d+: kCommandBuffer.*\n\1 +\d+: kDynamicSlice", thunks, re.M)
        assert bool(recorded) == (mode == "graph")

    @pytest.mark.parametrize("label", slices.PROGRAMS["aligned"])
    def test_an_aligned_slice_is_not_copied(self, card, label):
        """The program takes no more temporary memory than the op on whole arrays."""
        case = slices.PROGRAMS["aligned"][label]
        sample = case.sample(Draw(case.dtype))
        whole = compile_for(card, sample.call(None), sample.arrays)
        assert temporary_bytes(compiled_case(card, case)) <= temporary_bytes(whole)

    def test_a_copied_slice_is_noticed(self, card):
        """XLA fuses no slice of this size."""
        x = Draw().normal(34, 100)
        compiled = compile_for(card, lambda x: voltur.layer_norm(x[1:]), x)
        assert not hlo.fused_with(compiled)
        assert temporary_bytes(compiled) >= x[1:].nbytes

    def test_a_layers_pools_are_updated_in_place(self, card):
        qkv, pool, _, table, lengths = slices.append(Draw()).args

        def step(qkv, k_pools, v_pools):
            query, keys, values = voltur.append_kv(qkv, k_pools[1], v_pools[1], table, lengths)
            return query, k_pools.at[1].set(keys), v_pools.at[1].set(values)

        pools = jax.ShapeDtypeStruct((4, 512, *pool.shape[1:]), pool.dtype)
        compiled = compile_for(card, step, qkv, pools, pools, donate_argnums=(1, 2))
        assert temporary_bytes(compiled) < 512 * pool[0].nbytes

    # A barrier after the call would cure the second, but it costs the test above a copy.
    @pytest.mark.parametrize("stacks", [True, pytest.param(False, marks=XLA_FINDS_A_CYCLE)])
    def test_keys_and_values_in_one_buffer(self, card, stacks):
        qkv, *pools, table, lengths = slices.append(Draw()).args

        def step(qkv, pools):
            query, k, v = voltur.append_kv(qkv, pools[0], pools[1], table, lengths)
            return query, jnp.stack([k, v]) if stacks else pools.at[0].set(k).at[1].set(v)

        assert_calls_its_library(card, compile_for(card, step, qkv, jnp.stack(pools)))


def test_needed_memory_counts_each_buffer_once(card):
    x = jax.ShapeDtypeStruct((1 << 20, 128), "float16")
    size = 2 * x.size
    assert fits.needed_bytes(compile_for(card, voltur.layer_norm, x)) // size == 2
    assert fits.needed_bytes(compile_for(card, jnp.negative, x, donate_argnums=0)) // size == 1
    twice = compile_for(card, lambda x: voltur.layer_norm(voltur.layer_norm(x)).sum(), x)
    assert fits.needed_bytes(twice) // size == 3


@pytest.mark.parametrize("tokens", [1, 512])
def test_an_8b_decoder_with_int4_weights_and_8192_cached_tokens_fits(card, tokens):
    """Llama 3's shapes, with the embedding in float16."""
    layers, width, hidden, words, pages = 32, 4096, 14336, 128256, 8192 // 16
    half = functools.partial(jax.ShapeDtypeStruct, dtype="float16")

    def int4(*shape):
        return jax.eval_shape(lambda w: voltur.quantize(w, 4, 128), half(shape))

    shapes = (width, 6144), (width, width), (width, 2 * hidden), (hidden, width)
    weights = half((words, width)), [int4(layers, *shape) for shape in shapes], int4(width, words)
    assert 8.0e9 < 2 * words * width + layers * sum(k * n for k, n in shapes) < 8.1e9
    (cos, sin), dot = voltur.rope_tables(8192, 128), voltur.quantized_matmul

    def step(pools, weights, table, ids, lengths):
        def layer(state, own):
            (x, *pools), (table, (qkv, output, up, down)) = state, own
            new = dot(voltur.rms_norm(x), qkv)
            query, *pools = voltur.append_kv(new, *pools, table, lengths, cos=cos, sin=sin)
            x += dot(voltur.paged_attention(query, *pools, table, lengths).reshape(x.shape), output)
            gate, value = jnp.split(dot(voltur.rms_norm(x), up), 2, -1)
            return (x + dot(jax.nn.swish(gate) * value, down), *pools), None

        (x, *pools), _ = jax.lax.scan(layer, (weights[0][ids], *pools), (table, weights[1]))
        return dot(voltur.rms_norm(x[:, -1]), weights[2]), pools

    pools = [half((layers * pages, 16, 8, 128))] * 2
    indices = (jax.ShapeDtypeStruct(s, "int32") for s in [(layers, 1, pages), (1, tokens), (1,)])
    compiled = compile_for(card, step, pools, weights, *indices, donate_argnums=0)
    print(f"{card.name}, {tokens} tokens: {fits.needed_bytes(compiled) / 1e9:.2f} GB")
    assert fits.needed_bytes(compiled) < 7e9
    assert off_the_tensor_cores(compiled) == []


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_keeping_a_path_does_not_copy_the_pool(card, dtype):
    pool = jax.ShapeDtypeStruct((4096, 16, 8, 128), dtype)
    args = pool, jnp.zeros((8, 512), int), jnp.zeros(8, int), jnp.ones((8, 16), bool)
    assert temporary_bytes(compile_for(card, voltur.keep_accepted, *args, donate_argnums=0)) < 1e6
