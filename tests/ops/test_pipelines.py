"""bfloat16 modules, which keep float16 between their kernels on a V100 and a T4.

`check_sample` differentiates, so it never takes this way.
"""

import re

import jax
import numpy as np
import pytest
import voltur
from support import Unnamed, assert_close, assert_rows_close, changed, forward, sizes, times
from voltur._testing import oracle
from voltur._testing.draw import Draw

OPS = ["triangle_attention", "triangle_multiplication"]
UNEVEN = sizes(64, 8)


def check(kernels, sample):
    assert_rows_close(forward(kernels, sample), sample.expected()[0])


def handlers(function, *args):
    text = jax.jit(function).lower(*args).as_text()
    return set(re.findall(r"@voltur_sm\d+_(?:host_)?(\w+)_v", text))


@pytest.mark.parametrize(
    ("op", "shape", "options"),
    [
        ("triangle_attention", (37, 64, 32), {"node": "ending", "add_input": True}),
        ("triangle_attention", (24, 264, 8), {}),
        ("triangle_attention", (17, 32, 64), {}),
        ("triangle_attention", (7, 20, 5), {}),
        ("triangle_multiplication", (21, 128, 128), {"add_input": True}),
        ("triangle_multiplication", (8, 264, 264), {"direction": "incoming"}),
        ("triangle_multiplication", (9, 20, 6), {}),
    ],
    ids=str,
)
def test_results(legacy, op, shape, options):
    check(legacy, getattr(Draw("bfloat16"), op)(*shape, **options))


@pytest.mark.parametrize(("op", "last"), [(OPS[0], "attention"), (OPS[1], "triangle_output")])
def test_no_pass_converts_an_array(legacy, op, last):
    sample = getattr(Draw("bfloat16"), op)(40, 32, 16)
    assert handlers(sample.call(legacy.name), sample.arrays) == {"linear", last}


@pytest.mark.parametrize(
    ("op", "factors"),
    [
        (OPS[0], {"wq": 1e9, "wk": 1e-9, "wv": 1e12, "wo": 1e-3}),
        (OPS[0], {"wq": UNEVEN.reshape(4, 16), "wk": 1 / UNEVEN.reshape(4, 16)}),
        (OPS[0], {"wv": UNEVEN.reshape(4, 16), "wo": 1 / UNEVEN.reshape(4, 16, 1)}),
        (OPS[0], {"x": 1e20, "wv": 1e-20, "bo": 0}),
        (OPS[0], {"wq": 1e-25, "wk": 1e-25}),
        (OPS[0], {"wq": 0, "wv": np.arange(16) % 2}),
        (OPS[0], {"bg": 1e9}),
        (OPS[0], {"wg": 0, "bg": 0, "scale": 0}),
        (OPS[1], {"wp": 1e12, "bp": 1e12}),
        (OPS[1], dict.fromkeys(["wp", "bp"], np.append(UNEVEN[:16], 1 / UNEVEN[:16]))),
        (OPS[1], {"wp": 1e-9, "bp": 1e-9}),
        (OPS[1], dict.fromkeys(["wp", "bp"], np.arange(32) % 3)),
    ],
    ids=lambda x: x if isinstance(x, str) else " ".join(x),
)
def test_bfloat16_keeps_its_range(legacy, op, factors):
    sample = getattr(Draw("bfloat16"), op)(20, 32, 16, eps=0)
    check(legacy, changed(sample, **{k: times(sample.arrays[k], f) for k, f in factors.items()}))


@pytest.mark.parametrize("size", [1e9, 1e-3])
def test_a_mask_that_weighs_its_pairs(legacy, size):
    sample = Draw("bfloat16").triangle_multiplication(12, 32, 16)
    check(legacy, changed(sample, mask=size * sample.arrays["mask"].astype("float32")))


@pytest.mark.parametrize("dim", [8, 16, 32, 64, 128])
def test_a_bfloat16_bias_past_float16(kernels, dim):
    """In some rows, only numbers that float16 lacks tell the best key from the others."""
    draw = Draw()
    q, k, v = draw.normal(3, 3, 70, 2, dim)
    bias = Draw("bfloat16").normal(2, 70, 70)
    bias[:, :20, 5], bias[:, :20, 66], bias[:, 30] = 1e6, 2e6, -1e6
    bias[:, 30, 7] = -9e5
    mask = draw.mask(3, 1, 1, 70) | (np.arange(70) == 7)
    kernels.check("dot_product_attention", q, k, v, bias, mask)


@pytest.mark.parametrize("op", OPS)
def test_gradients_through_a_scan_keep_their_range(host, op):
    sample = getattr(Draw("bfloat16"), op)(12, 32, 16)
    _, cotangent, expected = sample.expected(1e-12)

    def scanned(x):
        step = sample.call(host.name)
        return jax.lax.scan(lambda x, _: (step({"x": x}), None), x, length=1)[0]

    actual = host.jit(lambda x, y: jax.vjp(scanned, x)[1](y)[0], sample.args[0], cotangent)
    assert_close(actual, expected["x"], times=3)


def test_a_late_refusal_names_the_module(host):
    sample = Draw("bfloat16").triangle_multiplication(4, 8, 8)
    jitted = jax.jit(host.op(sample.op, **sample.options))
    with pytest.raises(voltur.Unsupported, match=r"^triangle_multiplication"):
        jax.jvp(jitted, *[sample.args[:1]] * 2)


@pytest.mark.parametrize("op", OPS)
def test_the_reference_takes_the_scaled_layers(monkeypatch, op):
    """As when a process with a GPU places the call on the CPU."""
    choose = jax.lax.platform_dependent
    unnamed = Unnamed(monkeypatch)
    monkeypatch.setattr(jax.lax, "platform_dependent", choose)
    sample = getattr(Draw("bfloat16"), op)(12, 32, 16)
    with jax.default_device(jax.devices("cpu")[0]):
        function = jax.jit(unnamed.op(op, **sample.options))
        assert ":f16[" in str(function.trace(*sample.args).jaxpr)
        assert not handlers(function, *sample.args)
        assert_close(function(*sample.args), getattr(oracle, op)(*sample.args, **sample.options))
