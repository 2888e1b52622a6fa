"""Causal masks, windows, lengths, sinks, the soft cap and the residual, forward and backward."""

import jax
import numpy as np
import pytest
from inputs import qkv, ramp
from support import assert_close, normal
from voltur._testing import oracle

OP = "dot_product_attention"


@pytest.mark.parametrize(
    ("queries", "keys", "expected"), [(5, 3, [1, 1.5, 2, 2, 2]), (2, 5, [1, 1.5])]
)
def test_causal_aligns_top_left(everywhere, queries, keys, expected):
    q, k, v = ramp(1, queries, keys)
    output = everywhere.run(OP, q, k, v + np.float16(1), is_causal=True)
    np.testing.assert_array_equal(output[0, :, 0, 0], expected)


@pytest.mark.parametrize(
    ("queries", "keys", "dim"), [(290, 290, 16), (70, 200, 64), (150, 70, 128), (9, 11, 8)]
)
@pytest.mark.parametrize(
    "band",
    [
        {"is_causal": True},
        {"local_window_size": (100, 37)},
        {"local_window_size": 3},
        {"local_window_size": (70, 70), "is_causal": True},
        {"local_window_size": (-2, 40)},
    ],
    ids=str,
)
def test_bands(kernels, rng, queries, keys, dim, band):
    bias = normal(rng, queries, keys) if dim == 64 else None
    kernels.check_gradients(OP, *qkv(rng, 1, 1, queries, keys, dim), bias, **band)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("length", "dim"), [(10, 16), (136, 32), (72, 64)])
def test_lengths(everywhere, rng, dtype, length, dim):
    operands = (
        *qkv(rng, 5, 1, length, length, dim, dtype=dtype),
        normal(rng, length, length, dtype=dtype),
    )
    everywhere.check_gradients(
        OP,
        *operands,
        query_seq_lengths=np.array([7, length, 0, length - 1, 10**6], "int32"),
        key_value_seq_lengths=np.array([length - 3, 5, 9, -4, 10**6], "int32"),
        return_residual=True,
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("length", [10, 72])
def test_what_lies_past_the_lengths_is_never_used(everywhere, rng, dtype, length):
    operands = (
        *qkv(rng, 2, 1, length, length, dtype=dtype),
        normal(rng, length, length, dtype=dtype),
    )
    lengths = np.array([length - 3, 5], "int32")
    attend = everywhere.op(OP, query_seq_lengths=lengths, key_value_seq_lengths=lengths)

    def both(*args):
        output, pull_back = jax.vjp(attend, *args)
        return output, pull_back(args[0])

    clean = everywhere.jit(both, *operands)
    for x in operands[:3]:
        x[0, -3:], x[1, 5:] = np.nan, 6e4
    jax.tree.map(np.testing.assert_array_equal, everywhere.jit(both, *operands), clean)


@pytest.mark.parametrize("hidden_by", ["window", "key mask", "mask per query"])
def test_hidden_tiles_are_skipped(kernels, rng, hidden_by):
    """A NaN value spoils any tile that is multiplied, even with weights of zero."""
    q, k, v = qkv(rng, 1, 1, 64, 256)
    visible = np.arange(256) < 96
    options = {
        "window": {"local_window_size": (64, 32)},
        "key mask": {"mask": visible},
        "mask per query": {"mask": visible & (rng.random((64, 256)) < 0.9)},
    }[hidden_by]
    expected, pull_back = oracle.vjp(OP, q, k, v, **options)
    gradients = pull_back(q)
    v[:, 96:] = np.nan

    def both(q, k, v):
        output, pull_back = jax.vjp(kernels.op(OP, **options), q, k, v)
        return output, pull_back(q)

    output, actual = kernels.jit(both, q, k, v)
    assert_close(output, expected)
    assert_close(actual, [gradients[name] for name in ("query", "key", "value")], times=3)


@pytest.mark.parametrize(("length", "dim"), [(8, 32), (70, 32), (40, 256)])
@pytest.mark.parametrize("biased", [False, True])
def test_sinks_and_a_soft_cap(everywhere, rng, length, dim, biased):
    q, k, v = qkv(rng, 2, 2, length, length, dim)
    bias = normal(rng, length, length) if biased else None
    sinks = np.array([-1, 3], "float32")
    options = {"logits_soft_cap": 1.5, "is_causal": True, "return_residual": True}
    everywhere.check_gradients(OP, 2 * q, k, v, bias, sinks=sinks, **options)


@pytest.mark.parametrize("sink", [-np.inf, -1e4, 1e4])
def test_extreme_sinks(everywhere, rng, sink):
    mask = np.arange(40)[:, None] > 3
    everywhere.check_gradients(OP, *qkv(rng), None, mask, sinks=np.array([sink], "float32"))


@pytest.mark.parametrize("bias_shape", [(2, 20, 20), (2, 1, 2, 20, 20), (2, 3, 1, 20, 20)])
def test_extra_leading_axes(kernels, rng, bias_shape):
    operands = [x.reshape(2, 3, 20, 2, 32) for x in qkv(rng, 6, 2, 20, 20)]
    lengths = rng.integers(5, 20, (2, 3)).astype("uint8")
    options = {"key_value_seq_lengths": lengths, "sinks": normal(rng, 2), "return_residual": True}
    kernels.check_gradients(OP, *operands, normal(rng, *bias_shape), **options)


@pytest.mark.parametrize(("queries", "keys"), [(5, 12), (40, 96)])
def test_chunks_of_keys_merge_by_their_residuals(everywhere, rng, queries, keys):
    """Query 0 sees no key, and query 1 none in the first chunk."""
    q, k, v = qkv(rng, 1, 1, queries, keys)
    mask = np.ones((queries, keys), bool)
    mask[0], mask[1, : keys // 2] = False, False
    chunks = [
        everywhere.run(OP, q, k[:, half], v[:, half], None, mask[:, half], return_residual=True)
        for half in np.split(np.arange(keys), 2)
    ]
    outputs, residuals = (np.stack(x).astype(float) for x in zip(*chunks, strict=True))
    np.testing.assert_array_equal(residuals[0, 0, :2], -np.inf)
    total = np.logaddexp.reduce(residuals)
    weights = np.exp(residuals - np.where(total == -np.inf, 0, total))
    merged = (weights[..., None] * outputs).sum(0).astype(q.dtype)
    assert_close(merged, oracle.dot_product_attention(q, k, v, None, mask), 2)


REGULAR = {
    "a float32 bias": lambda rng: {"bias": normal(rng, 2, 70, 202, dtype="float32")},
    "a soft cap": lambda rng: {"logits_soft_cap": 40},
    "dropout": lambda rng: {"dropout_rate": 0.3, "dropout_key": jax.random.key(0)},
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("form", REGULAR)
def test_a_run_of_regular_tiles_ends_where_it_must(kernels, rng, form, dtype):
    """At a key that outgrows the softmax, a hidden key, the window's edge and the last key."""
    q, k, v = qkv(rng, 2, 2, 70, 202, 32, dtype=dtype)
    k[0, 100] *= 8
    mask = np.arange(202) != np.array([-1, 70])[:, None, None, None]
    options = REGULAR[form](rng) | {"mask": mask, "local_window_size": (70, 170)}
    assert_close(
        kernels.run(OP, q, k, v, **options), oracle.dot_product_attention(q, k, v, **options)
    )
