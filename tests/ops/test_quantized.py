"""`quantize`, its stored form and `quantized_matmul`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from support import assert_close, assert_rows_close, changed, forward, sizes, times
from voltur import QuantizedWeights
from voltur._testing import oracle
from voltur._testing.draw import Draw

FORMATS = [(bits, group_size) for bits in (4, 8) for group_size in (None, 32, 64, 128)]


@pytest.mark.parametrize(("bits", "group_size"), FORMATS)
@pytest.mark.parametrize(("rows", "dtype"), [(1, "float16"), (19, "bfloat16")])
def test_every_format_on_the_kernel(kernels, bits, group_size, rows, dtype):
    """The depth takes each warp round again, and ends within a step and a group."""
    sample = Draw(dtype).quantized_matmul(rows, 2216, 44, bits, group_size)
    assert_rows_close(forward(kernels, sample, calls=1), sample.expected()[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "shape", [(5, 200, 36), (129, 200, 36), (5, 77, 13)], ids=["few", "many", "odd"]
)
def test_gradients_and_the_way_through_xla(everywhere, dtype, shape):
    sample = Draw(dtype).quantized_matmul(*shape)
    result, cotangent, gradients = sample.expected()
    program = jax.jit(sample.program(everywhere.name, ["x", "scales"]))
    text = program.lower(sample.arrays, cotangent).as_text()
    assert ("_quantized_matmul_v" in text) == (shape == (5, 200, 36) and everywhere.name != "xla")
    y, by_name = program(sample.arrays, cotangent)
    assert_close((y, by_name["x"]), (result, gradients["x"]))
    assert oracle.error(by_name["scales"], gradients["scales"]) <= oracle.TOLERANCE[dtype]


@pytest.mark.parametrize("rows", [9, 130])
def test_rows_and_columns_anywhere_in_bfloat16s_range(everywhere, rows):
    sample = Draw("bfloat16").quantized_matmul(rows, 136, 24)
    by_row, by_column = sizes(rows, 15)[:, None], sizes(24, 15)
    x, _, scales = sample.args[:3]
    sample = changed(sample, x=times(x, by_row), scales=times(scales, by_column))
    actual = oracle.wide(jax.jit(sample.call(everywhere.name))(sample.arrays))
    found = (y / by_row / by_column for y in (actual, sample.expected()[0]))
    assert oracle.error(*found) <= oracle.TOLERANCE["bfloat16"]


def test_nan_stays_in_its_row_and_its_column(kernels):
    sample = Draw().quantized_matmul(3, 136, 8)
    sample.args[0][1, 135] = sample.args[2][2, 7] = np.nan
    expected = (np.arange(3) == 1)[:, None] | (np.arange(8) == 7)
    np.testing.assert_array_equal(np.isnan(forward(kernels, sample)), expected)


def test_any_zero_point_is_exact(kernels):
    integers, zero_points = np.arange(16)[:, None].repeat(256, 1), np.arange(256)[None]
    w = QuantizedWeights.from_integers(integers, np.ones((1, 256)), zero_points, bits=4)
    matmul = jax.tree_util.Partial(voltur.quantized_matmul, w=w)
    actual = kernels.jit(
        lambda x: matmul(x, implementation=kernels.name), np.eye(16, dtype="float16")
    )
    np.testing.assert_array_equal(actual, integers - zero_points)


@pytest.mark.parametrize(("bits", "group_size"), FORMATS)
def test_quantising_is_within_half_a_step(rng, bits, group_size):
    weights = (rng.standard_normal((2, 141, 7)) * sizes(7, 30)).astype("float32")
    weights[0, :, 0], weights[1, :, 1] = 0, abs(weights[1, :, 1])
    w = voltur.quantize(weights, bits, group_size)
    assert w.shape == weights.shape
    for first in range(0, 141, group_size or 141):
        group = np.s_[:, first : first + (group_size or 141)]
        span = weights[group].max(1, initial=0) - weights[group].min(1, initial=0)
        errors = abs(np.asarray(w.dequantize())[group] - weights[group]).max(1)
        assert (errors <= 0.5001 * span / (2**bits - 1)).all()


def test_a_weight_that_is_not_finite_spoils_its_group_alone():
    weights = np.ones((64, 2), "float32")
    weights[3, 0], weights[40, 1] = np.inf, np.nan
    spoilt = np.isnan(voltur.quantize(weights, 4, 32).dequantize())
    np.testing.assert_array_equal(spoilt, np.eye(2, dtype=bool).repeat(32, 0))


def test_stacked_layers_scan_and_give_a_gradient_by_x(host, rng):
    x, w = Draw().normal(2, 3, 64), voltur.quantize(rng.standard_normal((3, 64, 64)) / 8, 4, 32)

    def loss(x, w):
        def layer(x, own):
            return voltur.quantized_matmul(x, own, implementation=host.name), None

        return jax.lax.scan(layer, x, w)[0].astype("float32").sum()

    expected = np.linalg.multi_dot(oracle.wide(w.dequantize())).sum(1)
    assert_close(host.jit(jax.grad(loss), x, w), np.broadcast_to(expected, x.shape))


# Version 1 of the stored form. These numbers may never change.
STORED = {
    4: {
        "packed": [[0x76543210, -0x76543211], [0xA9, 0x1F]],
        "weights": [
            [-1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 3.5],
            [-14, -12, -10, -8, -6, -4, -2, 0, -14, 14],
        ],
    },
    8: {
        "packed": [[0x03020100, -0x7F7F0001], [0xFF04, 0x0907]],
        "weights": [[-1.5, -1, -0.5, 0, 0.5, 126], [-494, -494, -240, -240, 2, -2]],
    },
}


@pytest.mark.parametrize("bits", STORED)
def test_the_stored_form_opens_and_is_written_as_ever(bits):
    packed, weights = np.int32(STORED[bits]["packed"]), np.transpose(STORED[bits]["weights"])
    scales, zero_points = np.float32([[0.5, -2]]), np.uint8([[3, 8]])
    w = QuantizedWeights(packed, scales, zero_points, len(weights), bits, None)
    np.testing.assert_array_equal(w.dequantize(), weights)
    integers = (weights / scales + zero_points).astype(int)
    again = QuantizedWeights.from_integers(integers, scales, zero_points, bits=bits)
    paths = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(again)}
    assert list(paths) == [".packed", ".scales", ".zero_points"]
    for actual, expected in zip(paths.values(), (packed, scales, zero_points), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_saved_with_numpy(tmp_path, rng):
    w = voltur.quantize(rng.standard_normal((70, 4)), 4, 32)
    np.savez(tmp_path / "w.npz", packed=w.packed, scales=w.scales, zero_points=w.zero_points)
    loaded = QuantizedWeights(**np.load(tmp_path / "w.npz"), rows=70, bits=4, group_size=32)
    np.testing.assert_array_equal(loaded.dequantize(), w.dequantize())


def test_bad_input_is_named():
    ones = np.ones((64, 4), "float16")
    w, integers = voltur.quantize(ones), np.full((64, 4), 16)
    for call, error, message in [
        (lambda: voltur.quantize(ones, 3), ValueError, "bits is 3; expected 4 or 8"),
        (lambda: voltur.quantize(ones, 4, 16), ValueError, "group_size is 16"),
        (lambda: voltur.quantize(ones[0]), ValueError, "weights has shape"),
        (lambda: voltur.quantize(integers), TypeError, "weights has dtype int32"),
        (lambda: voltur.quantized_matmul(ones.T, ones), TypeError, "what voltur.quantize gives"),
        (lambda: voltur.quantized_matmul(ones, w), ValueError, r"w has shape \(64, 4\)"),
        (dataclasses.replace(w, bits=4).dequantize, ValueError, "packed has shape"),
        (
            dataclasses.replace(w, scales=jnp.ones((1, 4), "float16")).dequantize,
            TypeError,
            "scales",
        ),
        (
            lambda: QuantizedWeights.from_integers(integers, w.scales, w.zero_points, bits=4),
            ValueError,
            "integers has a value outside 0 to 15",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
