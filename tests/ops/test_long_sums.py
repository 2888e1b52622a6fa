"""Tensor cores truncate, so a sum of many terms of one sign drifts unless it goes in sections."""

import jax
import numpy as np
import pytest
from inputs import qkv
from support import assert_rows_close, skip_unless_memory, times
from voltur._testing import oracle
from voltur._testing.comparison import Sample

OP = "dot_product_attention"


def flat_attention(rng, queries, keys, dim):
    """Every key counts, and every value lies between 1 and 2."""
    q, k, v = qkv(rng, 1, 1, queries, keys, dim)
    return q / 8, k, (1 + rng.random(v.shape)).astype(v.dtype)


def test_many_keys(kernels, rng):
    sizes = (4, 2**18, 8) if kernels.name.endswith("-host") else (64, 2**20, 32)
    operands = flat_attention(rng, *sizes)
    assert_rows_close(kernels.run(OP, *operands), oracle.dot_product_attention(*operands))


def test_many_keys_in_pages(kernels, rng):
    """So many sequences fill the GPU, and would need no splits for speed."""
    batch, keys = (1, 2**18) if kernels.name.endswith("-host") else (1024, 2**20)
    q, k, v = flat_attention(rng, 1, keys, 8)
    pools = (x.reshape(-1, 256, 1, 8) for x in (k, v))
    table = np.tile(np.arange(keys // 256, dtype="int32"), (batch, 1))
    actual = kernels.run("paged_attention", q.repeat(batch, 0), *pools, table, np.full(batch, keys))
    assert_rows_close(actual, oracle.dot_product_attention(q, k, v).repeat(batch, 0))


def test_many_queries_in_a_values_gradient(gpu, rng):
    skip_unless_memory(2)
    q, k, v = flat_attention(rng, 2**20, 40, 32)
    cotangent = ((1 + rng.random(q.shape)) / 64).astype(q.dtype)
    actual = gpu.jit(
        lambda *args: jax.vjp(gpu.op(OP), *args[:3])[1](args[3])[2], q, k, v, cotangent
    )
    assert_rows_close(actual, oracle.vjp(OP, q, k, v)[1](cotangent)["value"], 3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sections_of_keys_with_every_option(kernels, rng, dtype):
    """The sink counts once, and the second sequence ends in the first section."""
    keys = {"sm70": 50_000, "sm75": 100_000, "sm80": 200_000}[kernels.name[:4]]
    q, k, v = qkv(rng, 2, 1, 17, keys, 8, dtype=dtype)  # fewer queries would be decoding
    options = {"key_value_seq_lengths": np.array([keys - 5, 70]), "return_residual": True}
    options |= {"sinks": np.float32([11]), "mask": np.arange(keys) % 7 > 0}
    sample = Sample(OP, (q, k, times(v, 64)), options)
    assert str(jax.make_jaxpr(sample.call(kernels.name))(sample.arrays)).count("scan[") == 1
    kernels.check_sample(sample, ["query", "sinks"])


def test_sections_of_queries_in_a_window(kernels, rng):
    """The more heads share a key, the fewer queries a section has."""
    heads, queries = 256, {"sm70": 200, "sm75": 400, "sm80": 800}[kernels.name[:4]]
    q, k, v = qkv(rng, 1, heads, queries, 40, 8, key_heads=1)
    sample = Sample(OP, (q, k, v), {"local_window_size": (queries - 5, 3)})
    program = sample.program(kernels.name, ["key", "value"])
    assert str(jax.make_jaxpr(program)(sample.arrays, q)).count("scan[") == 1
    kernels.check_sample(sample, ["key", "value"])
