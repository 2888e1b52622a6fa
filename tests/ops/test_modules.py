"""AlphaFold's whole modules."""

import re

import jax
import numpy as np
import pytest
import voltur
from support import assert_close
from voltur._ops.alphafold import outer_product
from voltur._testing import oracle
from voltur._testing.comparison import Sample
from voltur._testing.draw import Draw

DTYPES = ["float16", "bfloat16"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "sizes",
    [(70, 128, 264), (140, 256, 264), (3, 64, 128, "swiglu"), (9, 576, 40, "swiglu")],
    ids=str,
)
def test_transition(everywhere, dtype, sizes):
    sample = Draw(dtype).transition(*sizes)
    everywhere.check_sample(
        Sample(sample.op, sample.args, sample.options | {"add_input": sizes[1] == 64})
    )


@pytest.mark.parametrize("width", [8, 200, 37])
def test_a_transition_with_no_optional_operand(everywhere, width):
    draw = Draw()
    args = (draw.normal(2, 5, 64), None, None, draw.weights(64, 50), None, draw.weights(50, width))
    everywhere.check("transition", *args, None)


@pytest.mark.parametrize(
    ("dtype", "direction"), [("float16", "outgoing"), ("bfloat16", "incoming")]
)
def test_triangle_multiplication(everywhere, dtype, direction):
    everywhere.check_sample(Draw(dtype).triangle_multiplication(13, 128, 64, direction=direction))


@pytest.mark.parametrize(("dtype", "node"), [("float16", "starting"), ("bfloat16", "ending")])
def test_triangle_attention(everywhere, dtype, node):
    everywhere.check_sample(Draw(dtype).triangle_attention(21, 64, 16, node=node))


@pytest.mark.parametrize("op", ["triangle_attention", "triangle_multiplication"])
def test_batch_axes_and_only_the_required_weights(everywhere, op):
    draw = Draw()
    weights = getattr(draw, op)(12, 32, 16).options
    required = {name: w for name, w in weights.items() if name[0] == "w" or name == "output_wg"}
    if op == "triangle_attention":
        del required["wg"]
    everywhere.check(op, draw.normal(2, 1, 12, 12, 32), add_input=True, **required)


@pytest.mark.parametrize("op", ["triangle_attention", "triangle_multiplication", "transition"])
def test_empty(everywhere, op):
    sample = getattr(Draw(), op)(0, 16, 8)
    assert sample.call(everywhere.name)(sample.arrays).shape == sample.args[0].shape


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("rows", "most_bytes"), [(3, 2**28), (40, 2**28), (40, 2**12)])
def test_outer_product_mean(host, monkeypatch, dtype, rows, most_bytes):
    monkeypatch.setattr(outer_product, "OUTER_BYTES", most_bytes)
    host.check_sample(Draw(dtype).outer_product_mean(rows, 11, 64, 8))


def test_the_outer_product_mean_of_padded_residues_has_gradients(host):
    sample = Draw().outer_product_mean(40, 7, 16, 8)
    sample.args[1][:, 4:] = False
    host.check_sample(Sample(sample.op, sample.args, sample.options | {"bo": None}), ["msa", "lw"])


@pytest.mark.parametrize("op", ["triangle_attention", "triangle_multiplication"])
def test_masked_zeros_with_no_epsilon(kernels, op):
    sample, live = getattr(Draw(), op)(5, 16, 8, eps=0), np.arange(5) < 4
    mask = np.outer(live, live)
    actual = kernels.run(op, sample.args[0] * mask[..., None], mask, **sample.options)
    assert_close(actual[:4, :4], getattr(oracle, op)(sample.args[0][:4, :4], **sample.options))
    assert not actual[~mask].any()


@pytest.mark.parametrize("op", ["triangle_attention", "triangle_multiplication"])
def test_a_refusal_names_the_module(host, op):
    sample = getattr(Draw("float32"), op)(5, 16, 8)
    with pytest.raises(voltur.Unsupported, match=f"^{op} cannot run on sm75-host: x is float32"):
        sample.call(host.name)(sample.arrays)


def test_padding_does_not_leak_through_four_blocks(kernels):
    draw = Draw()
    attention, product = draw.triangle_attention(37, 16, 8), draw.triangle_multiplication(37, 16, 8)

    def blocks(x, mask, ops):
        for node, direction in [("starting", "outgoing"), ("ending", "incoming")] * 2:
            x = ops("triangle_attention")(x, mask, node=node, add_input=True, **attention.options)
            x = ops("triangle_multiplication")(
                x, mask, direction=direction, add_input=True, **product.options
            )
        return x

    x, live = attention.args[0], np.arange(48) < 37
    padded = np.pad(x, [(0, 11), (0, 11), (0, 0)], constant_values=99)
    actual = kernels.jit(lambda *args: blocks(*args, kernels.op), padded, np.outer(live, live))
    assert_close(actual[:37, :37], blocks(x, None, lambda op: getattr(oracle, op)), times=3)
    np.testing.assert_array_equal(actual[37:], 99)


def test_the_hidden_layer_is_never_written(kernels):
    sample = Draw().transition(8, 256, 1024)
    arrays = sample.arrays | {"x": jax.ShapeDtypeStruct((2**16, 256), "float16"), "mask": None}
    compiled = kernels.compile(sample.call(kernels.name), arrays, calls=1)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**16 * 1024 * 2 / 10


def test_every_matmul_has_dtypes_that_cublas_takes(kernels):
    """Its result is float32 or of its operands' dtype. XLA refuses others without Triton."""
    sample = Draw().triangle_multiplication(12, 35, 8)
    program = jax.jit(sample.program(kernels.name, sample.differentiable))
    text = program.lower(sample.arrays, sample.args[0]).as_text()
    found = re.findall(r"dot_general.*x(\w+)>, tensor<\S*x(\w+)>\) -> tensor<\S*x(\w+)>", text)
    assert found
    assert [(a, b, y) for a, b, y in found if a != b or y not in (a, "f32")] == []
