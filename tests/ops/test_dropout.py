"""Attention's dropout: its statistics, and the same bits wherever it runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from inputs import qkv
from support import assert_close, squares
from voltur._testing import oracle

KEY = jax.random.key(7)


def drawn(op, key=KEY, batch=2, heads=3, queries=256, keys=128, rate=0.3, **options):
    """[batch, heads, queries, keys] of the weights that are kept. The values are the identity."""
    q, k = (
        jnp.zeros((batch, heads, queries, 8), "float16"),
        jnp.zeros((batch, heads, keys, 8), "f2"),
    )
    v = jnp.broadcast_to(jnp.eye(keys, dtype="float16"), (batch, heads, keys, keys))
    return op(q, k, v, layout="heads", dropout_rate=rate, dropout_key=key, **options) != 0


def deviations(x, mean=0.0):
    """Of the mean of independent numbers of unit variance."""
    return abs(np.mean(x) - mean) * np.sqrt(np.size(x))


def standardised(kept, rate=0.3):
    return (np.asarray(kept) - (1 - rate)) / np.sqrt(rate * (1 - rate))


def test_every_library_draws_the_bits_of_the_reference(kernels):
    ours = kernels.jit(lambda: drawn(kernels.op("dot_product_attention")))
    expected = drawn(functools.partial(voltur.dot_product_attention, implementation="xla"))
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate(host, rate):
    kept = host.jit(lambda: drawn(host.op("dot_product_attention"), rate=rate))
    x = standardised(kept, rate)
    assert deviations(x) < 4
    # Each query and each key has that rate too, and the spread of a binomial.
    for axis in (2, 3):
        assert np.var(x.sum(axis)) / x.shape[axis] == pytest.approx(1, abs=0.2)


def test_draws_are_independent(host):
    op = host.op("dot_product_attention")
    x = standardised(host.jit(jax.vmap(lambda key: drawn(op, key)), jax.random.split(KEY, 2)))
    for axis in range(x.ndim):  # vmap, batch, heads, queries, keys
        for lag in [1] if axis < 3 else [1, 2, 8, 16, 32]:
            size = x.shape[axis]
            pairs = x.take(range(size - lag), axis) * x.take(range(lag, size), axis)
            assert deviations(pairs) < 4, (axis, lag)
    # A generator of a row's word and a column's could fail at the corners of rectangles.
    assert (
        deviations(x[..., ::2, ::2] * x[..., 1::2, ::2] * x[..., ::2, 1::2] * x[..., 1::2, 1::2])
        < 4
    )
    square = x[..., :128, :]
    assert deviations((square * square.swapaxes(-1, -2))[..., np.tri(128, k=-1, dtype=bool)]) < 4


def test_a_broadcast_draw_serves_all_rows_and_heads(host):
    kept = host.jit(lambda: drawn(host.op("dot_product_attention"), broadcast_dropout=True))
    assert (kept == kept[0, 0]).all()
    assert deviations(standardised(kept[0, 0])) < 4


def test_remat_draws_the_same_bits(host, rng):
    args, options = qkv(rng, 2, 2, 70, 70), {"dropout_rate": 0.2, "dropout_key": KEY}
    loss = squares(jax.checkpoint(host.op("dot_product_attention", **options)))
    result, pull_back = oracle.vjp("dot_product_attention", *args, **options)
    expected = [pull_back(result)[name] for name in ("query", "key", "value")]
    assert_close(host.jit(jax.grad(loss, (0, 1, 2)), *args), expected, 3)


def test_a_query_that_sees_one_key_has_no_gradient(kernels, rng):
    options = {"is_causal": True, "dropout_rate": 0.2, "dropout_key": KEY}
    gradients = kernels.check_gradients("dot_product_attention", *qkv(rng, 2, 4), **options)
    assert np.abs(gradients["query"][:, 0]).max() < 1e-4


def test_a_rate_of_one_gives_zeros(everywhere, rng):
    output = everywhere.run("dot_product_attention", *qkv(rng), dropout_rate=1, dropout_key=KEY)
    assert not output.any()


def test_a_raw_key_draws_as_a_typed_one(host):
    op = host.op("dot_product_attention")
    np.testing.assert_array_equal(
        drawn(op, jax.random.PRNGKey(7), queries=32), drawn(op, queries=32)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_rate": 0.1}, "dropout_key must be"),
        ({"dropout_rate": 1.5, "dropout_key": KEY}, "from 0 to 1"),
        ({"dropout_rate": -0.1, "dropout_key": KEY}, "from 0 to 1"),
    ],
)
def test_bad_arguments(rng, options, message):
    with pytest.raises(ValueError, match=message):
        voltur.dot_product_attention(*qkv(rng), **options)
