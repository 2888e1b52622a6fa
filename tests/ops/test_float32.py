"""float32 in the tensor-core ops, at `precision="tensorfloat32"`."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
import voltur
from inputs import projection, qkv
from support import Unnamed, changed, forward, normal, sizes, times
from voltur._testing import oracle
from voltur._testing.comparison import Sample
from voltur._testing.draw import Draw

TF32 = {"precision": "tensorfloat32"}
LIMIT = oracle.TF32_TOLERANCE["float32"]
OPS = {
    "attention": lambda draw: Sample(
        "dot_product_attention", (*draw.normal(3, 2, 70, 2, 32), draw.normal(2, 70, 70))
    ),
    "gated_dual_proj": lambda draw: Sample(
        "gated_dual_proj", tuple(projection(draw.rng, 70, 40, 48, "float32")), {"split": True}
    ),
    "transition": lambda draw: draw.transition(70, 64, 48, "swiglu"),
    "triangle_multiplication": lambda draw: draw.triangle_multiplication(13, 32, 16),
    "triangle_attention": lambda draw: draw.triangle_attention(13, 32, 16, node="ending"),
    "morpho_attention": lambda draw: draw.morpho_attention(70, 48, 2, 20, causal=True),
}


def sample_of(op, **options):
    sample = OPS[op](Draw("float32"))
    return dataclasses.replace(sample, options=sample.options | options)


@pytest.mark.parametrize("op", OPS)
def test_results_and_gradients(kernels, op):
    if "sm80" in kernels.name and op == "gated_dual_proj":  # whose matmuls XLA runs as TF32
        kernels.compile = functools.partial(kernels.compile, calls=0)
    kernels.check_sample(sample_of(op, **TF32), cotangent_size=1e-12)


@pytest.mark.parametrize("op", OPS)
def test_no_matmul_is_left_in_float32(host, op):
    sample = sample_of(op, **TF32)
    program = jax.jit(sample.program(host.name, sample.differentiable))
    text = program.lower(sample.arrays, sample.expected()[1]).as_text()
    assert not re.search(r"stablehlo.dot_general.*: \(tensor<[\dx]*f32>", text)


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("op", OPS)
def test_other_precisions_stay_exact(host, monkeypatch, op, precision):
    sample = sample_of(op, precision=precision)
    with pytest.raises(voltur.Unsupported, match="float32"):
        jax.eval_shape(sample.call(host.name), sample.arrays)
    Unnamed(monkeypatch)
    actual = jax.jit(sample.call(None))(sample.arrays)
    for got, want in zip(*map(jax.tree.leaves, (actual, sample.expected()[0])), strict=True):
        assert oracle.error(got, want) <= oracle.TOLERANCE["float32"]


def test_a_bad_precision():
    with pytest.raises(ValueError, match="Precision argument must be"):
        voltur.dot_product_attention(*np.ones((3, 1, 2, 1, 8), "float32"), precision="tf32")


@pytest.mark.parametrize("lengths", [(70, 90), (3, 4)])
def test_attention_rows_of_any_size(kernels, rng, lengths):
    """Queries and keys far outside float16's range, and values whose size differs by head."""
    q, k, v = qkv(rng, 2, 4, *lengths, dtype="float32")
    args = times(q, 1e15), times(k, 1e-15), times(v, sizes(4, 15)[:, None])
    sample = Sample("dot_product_attention", args, TF32)
    assert oracle.row_error(forward(kernels, sample), sample.expected()[0], floor=0) <= 3 * LIMIT


def test_attention_takes_the_largest_values(kernels, rng):
    q, k, v = qkv(rng, 1, 1, 40, 40, dtype="float32")
    v[:, 0] = np.finfo("float32").max
    sample = Sample("dot_product_attention", (q, k, v), TF32)
    assert oracle.error(forward(kernels, sample), sample.expected()[0]) <= LIMIT


def test_a_gated_projection_with_rows_of_any_size(legacy):
    sample = sample_of("gated_dual_proj", activation="relu", split=False, **TF32)
    x = times(sample.args[0], sizes(70, 12)[:, None])
    sample = changed(sample, x=x, bp=None, bg=None)
    assert oracle.row_error(forward(legacy, sample), sample.expected()[0], floor=0) <= 3 * LIMIT


def test_attention_stores_no_scores(host, rng):
    args = (*normal(rng, 3, 1, 512, 2, 16, dtype="float32"),)
    sample = Sample("dot_product_attention", args, TF32)
    program = jax.jit(sample.program(host.name, sample.differentiable))
    assert "512x512" not in program.lower(sample.arrays, args[0]).as_text()
