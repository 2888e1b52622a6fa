"""The pieces behind ColabFold's selectors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, changed, forward, skip_unless_memory
from voltur._testing import oracle
from voltur._testing.draw import Draw

# Those whose widths are no multiples of 8, or too large, take norms and products in turn.
CASES = [
    ("ln_projection", 150, 136, 72, 4),
    ("ln_projection", 70, 64, 0, 8),
    ("ln_projection", 9, 20, 6, 17),
    ("output_projection", 70, 256, 72),
    ("ln_gated_dual_proj", 77, 64, 21),
    ("ln_gated_dual_proj", 136, 200, 32),
    ("trimul_epilogue_ln", 77, 128, 128),
    ("trimul_epilogue_ln", 72, 40, 64),
    ("trimul_epilogue_ln", 9, 136, 16),
    ("trimul_epilogue_ln", 77, 256, 256),
    ("trimul_epilogue_ln", 72, 512, 512),
    ("trimul_epilogue_ln", 37, 24, 392),
    ("ln_projection", 37, 512, 40, 4),
    ("output_projection", 70, 384, 72),
    ("ln_gated_dual_proj", 41, 448, 21),
    ("transition", 37, 512, 136),
    ("transition", 70, 384, 264, "swiglu"),
    ("opm_projection", 37, 256, 32),
    ("opm_update", 131, 40, 2, 128),
    ("opm_update", 5, 37, 3, 22),
    ("packed_attention", 3, 37, 32),
    ("packed_attention", 3, 37, 16, True),
]


def check_forward(kernels, sample):
    assert_close(forward(kernels, sample), oracle.vjp(sample.op, *sample.args, **sample.options)[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_results_and_gradients(kernels, case, dtype):
    kernels.check_sample(getattr(Draw(dtype), case[0])(*case[1:]))


@pytest.mark.parametrize("width", [256, 384, 512])
@pytest.mark.parametrize("op", ["triangle_multiplication", "triangle_attention", "transition"])
def test_wide_modules_stay_fused(kernels, op, width):
    sample = getattr(Draw(), op)(8, width, 64 if op == "triangle_attention" else width)
    text = jax.jit(sample.call(kernels.name)).lower(sample.arrays).as_text()
    assert text.count("dot_general") == (op == "triangle_multiplication")
    assert "_norm_v" not in text


@pytest.mark.parametrize("case", {case[0]: case for case in CASES}.values(), ids=str)
def test_the_reference(case):
    sample = getattr(Draw("float32"), case[0])(*case[1:])
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(sample.call("xla"))(sample.arrays), sample.expected()[0])


@pytest.mark.parametrize(
    ("length", "dim", "slots"), [(5, 8, 4), (20, 12, 4), (20, 64, 4), (20, 8, 3)]
)
def test_packed_attention_where_the_kernel_takes_no_gate(kernels, length, dim, slots):
    sample = Draw().packed_attention(3, length, dim, column=True)
    if slots == 3:
        sample = changed(sample, p=sample.args[0][:, :, :3], gate_bias=None, bias=None)
    kernels.check_sample(sample)


def test_trimmed_attention_reads_no_padding(kernels):
    sample = Draw().packed_attention(3, 70, 32)
    live = np.arange(70) < np.array([[70], [33], [0]])
    expected = changed(sample, kmask=live).expected()[0] * live[..., None, None]
    padded = np.where(live[..., None, None, None], sample.args[0], np.nan)
    assert_close(forward(kernels, changed(sample, p=padded, kmask=live, trim=True)), expected)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (("ln_projection", 300, 64, 16, 0), "keep"),
        (("output_projection", 300, 64, 16), "keep"),
        (("ln_gated_dual_proj", 300, 64, 16), "mask"),
        (("trimul_epilogue_ln", 300, 64, 16), "keep"),
        (("transition", 300, 256, 16), "mask"),
    ],
    ids=str,
)
def test_blocks_of_padded_rows_are_skipped(kernels, case, name):
    live = (np.arange(300) < 100) | (np.arange(300) == 299)
    sample = changed(getattr(Draw(), case[0])(*case[1:]), **{name: live})
    x = "o" if "o" in sample.arrays else "x"
    poisoned = sample.arrays[x].copy()
    poisoned[128:256] = np.nan
    assert_close(forward(kernels, changed(sample, **{x: poisoned})), sample.expected()[0])


def test_a_keep_that_is_not_positive_is_dead(kernels):
    keep = np.array([2, 0.5, 0, -1], "float16")
    sample = changed(Draw().output_projection(4, 16, 8), keep=keep)
    check_forward(kernels, sample)
    np.testing.assert_array_equal(forward(kernels, sample)[2:], sample.arrays["residual"][2:])


def test_a_large_mean_does_not_cost_the_norm_its_precision(kernels):
    sample = Draw().trimul_epilogue_ln(20, 64, 64)
    check_forward(kernels, changed(sample, x=sample.args[1] + 500, x_cm=sample.args[0] + 1e7))


def test_a_bfloat16_residual_does_not_drift(kernels):
    """The sum of two bfloat16 numbers is often a tie, and a deep stack adds hundreds."""
    sample = Draw("bfloat16").output_projection(64, 16, 16)
    sample = changed(sample, w=np.eye(16, dtype=jnp.bfloat16), b=None, keep=None)
    expected = sample.arrays["o"] + sample.arrays["residual"]
    np.testing.assert_array_equal(forward(kernels, sample), expected)


def test_a_bfloat16_product(kernels):
    sample = Draw("bfloat16").trimul_epilogue_ln(70, 64, 128)
    kernels.check_sample(changed(sample, x_cm=sample.args[0].astype(jnp.bfloat16)))


@pytest.mark.parametrize(
    ("case", "factors"),
    [
        (("output_projection", 20, 64, 16), {"o": 1e6, "w": 1e-6}),
        (("ln_projection", 20, 64, 72, 4), {"x": 1e5, "w": 1e6}),
        (("transition", 20, 64, 72), {"w1": 1e6, "b1": 1e6, "w2": 1e-6}),
        (("transition", 20, 64, 72, "swiglu"), {"w1": 1e4, "b1": 1e4, "w2": 1e-8}),
        (("opm_update", 20, 64, 2, 16), {"lhs": 1e6, "t": 1e-6}),
    ],
    ids=str,
)
def test_bfloat16_keeps_its_range(kernels, case, factors):
    sample = getattr(Draw("bfloat16"), case[0])(*case[1:])
    scaled = {name: (sample.arrays[name] * factors[name]).astype(jnp.bfloat16) for name in factors}
    kernels.check_sample(changed(sample, **scaled), cotangent_size=1e-7)


@pytest.mark.parametrize("depth", [64, 320, 576])
def test_a_shut_gate_hides_a_sum_past_float16(kernels, depth):
    signs = np.resize(np.array([1, -1], "float16"), depth)
    wp, wg = (np.outer(signs, np.full(16, size)).astype("float16") for size in (32, -0.05))

    def both(x):
        op = kernels.op("ln_gated_dual_proj")
        results, pull_back = jax.vjp(
            lambda x: op(x, np.full(depth, 35.0), None, wp, None, wg, None, None), x
        )
        return results, pull_back(jax.tree.map(jnp.ones_like, results))

    for y in jax.tree.leaves(kernels.jit(both, np.tile(signs, (3, 1)))):
        np.testing.assert_array_equal(y, 0)


def test_opm_outer_sums_past_float16(kernels):
    draw = Draw()
    left, right, w = 70 + draw.normal(16, 9, 8), 70 + draw.normal(16, 5, 4), draw.weights(32, 24)
    expected = oracle.opm_outer(left, right, w)
    assert expected.max() > 65504
    assert oracle.relative_error(kernels.run("opm_outer", left, right, w), expected) <= 1e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("op", ["triangle_attention", "triangle_multiplication", "transition"])
def test_no_pass_takes_a_product_that_the_tensor_cores_lack(op, dtype):
    sample = getattr(Draw(dtype), op)(12, 16, 8)
    program = jax.jit(sample.program("sm75-host", sample.differentiable))
    text = program.lower(sample.arrays, sample.expected()[1]).as_text()
    products = re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>\)", text)
    # In bfloat16 our kernels take matmuls this small.
    assert set(products) == ({("f16", "f16")} if dtype == "float16" else set())


@pytest.mark.xdist_group("large")
def test_a_packed_projection_past_32_bits(gpu):
    skip_unless_memory(9)
    sample = Draw().triangle_attention(40, 64, 16)
    options = {name: x for name, x in sample.options.items() if name != "wb"}

    def last_of_many(x, rows):
        x = jnp.pad(x, [(rows - len(x), 0), (0, 0), (0, 0)])
        return gpu.op("self_attention", column=False, **options)(x, None, None)[-40:]

    expected = oracle.triangle_attention(sample.args[0], wb=np.zeros((64, 4)), **options)
    assert_close(
        gpu.jit(lambda x: last_of_many(x, 2**31 // (40 * 256) + 50), sample.args[0]), expected
    )
