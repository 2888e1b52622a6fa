"""Attention takes the arguments that `jax.nn` and Flax pass, and means the same by them."""

import jax
import numpy as np
import pytest
from flax import linen
from inputs import qkv
from support import assert_close, normal
from voltur._testing import oracle
from voltur._testing.draw import Draw

OP = "dot_product_attention"


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"local_window_size": (5, 2), "return_residual": True},
        {"local_window_size": 4, "is_causal": True},
        {"query_seq_lengths": [17, 20], "key_value_seq_lengths": [9, 30]},
    ],
    ids=str,
)
def test_it_is_a_drop_in_for_jax(host, rng, batch, options):
    operands = [x if batch else x[0] for x in qkv(rng, 2, 4, 20, 30, key_heads=2)]
    args = (*operands, normal(rng, 4, 20, 30), np.arange(30) % 4 < 3)
    options = {
        k: np.array(v[: 1 + len(batch)], "int32") if "lengths" in k else v
        for k, v in options.items()
    }
    if options.get("return_residual") and jax.__version_info__ < (0, 8):
        pytest.skip("needs a newer jax.nn")
    wide = (x.astype("float32") for x in args[:4])
    assert_close(
        host.run(OP, *args, **options), jax.nn.dot_product_attention(*wide, args[4], **options)
    )


def test_argument_forms_that_jax_takes(host, rng):
    q, k, v = qkv(rng, 2, 2, 20, 20)
    mask, scale = np.tril(np.ones((1, 1, 20, 20), bool)), jax.numpy.float32(0.25)
    expected = oracle.dot_product_attention(q[0], k[0], v[0], scale=0.25, local_window_size=(3, 0))
    options = {"scale": scale, "local_window_size": np.array([3, 5])}
    assert_close(host.run(OP, q[0], k[0], v[0], 0.0, mask, **options), expected)
    expected = oracle.dot_product_attention(q, k, v, key_value_seq_lengths=[3, 20])
    for lengths in ([3, 20], np.array([3, 2**32 + 1])):
        assert_close(host.run(OP, q, k, v, key_value_seq_lengths=lengths), expected)


@pytest.mark.parametrize("unbatched", [(0,), (1, 2), (1,)], ids=["query", "keys", "key"])
def test_some_operands_leave_out_a_batch_of_one(everywhere, rng, unbatched):
    operands = qkv(rng, 1, 2, 5, 7, 8)
    actual = everywhere.run(OP, *(x[0] if i in unbatched else x for i, x in enumerate(operands)))
    expected = oracle.dot_product_attention(*operands)
    assert_close(actual, expected[0] if 0 in unbatched else expected)


@pytest.mark.parametrize("dtype", ["int32", "int8", "float64"])
def test_a_bias_of_another_dtype(everywhere, rng, dtype):
    operands, bias = qkv(rng), normal(rng, 40, 40, dtype=dtype, times=2)
    with jax.enable_x64(dtype == "float64"):
        actual = everywhere.run(OP, *operands, bias)
    assert actual.dtype == "float16"
    assert_close(actual, oracle.dot_product_attention(*operands, bias.astype(float)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_a_mask_of_zeros_and_ones(everywhere, rng, dtype):
    operands, mask = qkv(rng), linen.make_causal_mask(np.ones((1, 40)), dtype=dtype)
    expected = oracle.dot_product_attention(*operands, is_causal=True)
    assert_close(everywhere.run(OP, *operands, None, np.asarray(mask)), expected)


@pytest.mark.parametrize(("dtype", "length"), [("float16", 8), ("float16", 70), ("bfloat16", 70)])
def test_a_traced_scale(everywhere, rng, dtype, length):
    q, k, v = operands = qkv(rng, 1, 2, length, length, dtype=dtype)

    def both(scale, *operands):
        output, pull_back = jax.vjp(lambda s, *x: everywhere.op(OP, scale=s)(*x), scale, *operands)
        return output, *pull_back(v)

    compiled = everywhere.compile(both, np.float32(1), *operands)
    for scale in np.float32([32**-0.5, -0.3, 0]):
        output, by_scale, *gradients = map(np.asarray, compiled(scale, *operands))
        expected, pull_back = oracle.vjp(OP, q, k, v, scale=float(scale))
        assert_close(output, expected)
        assert_close(gradients, [pull_back(v)[name] for name in ("query", "key", "value")], 3)
        # Scaling the logits is scaling the queries.
        scaled = oracle.wide(q) * float(scale)
        terms = oracle.vjp(OP, scaled, k, v, scale=1.0)[1](v)["query"] * oracle.wide(q)
        assert abs(by_scale - terms.sum()) <= 3 * oracle.TOLERANCE[dtype] * np.linalg.norm(terms)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: Draw().paged_attention([40, 9], 2),
        lambda: Draw("bfloat16").paged_attention([40, 9], 2, stored="int8"),
        lambda: Draw().morpho_attention(20, 32, 2, 8),
    ],
    ids=["pages", "int8 pages", "morpho"],
)
def test_a_traced_scale_in_the_other_attentions(everywhere, draw):
    sample = draw()
    sample.options["scale"] = np.float32(0.3)
    actual = everywhere.jit(sample.call(everywhere.name), sample.arrays)
    assert_close(actual, sample.expected()[0])
