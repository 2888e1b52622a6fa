import itertools

import jax
import numpy as np
import pytest
from inputs import qkv, ramp
from support import assert_close, normal, skip_unless_memory
from voltur._testing import oracle

OP = "dot_product_attention"


@pytest.mark.parametrize("layout", ["seq", "heads"])
@pytest.mark.parametrize("dim", [1, 7, 24, 40, 48, 100])
def test_head_dims_between_tiles(kernels, rng, layout, dim):
    kernels.check(OP, *qkv(rng, 2, 3, 20, 45, dim, layout), normal(rng, 3, 20, 45), layout=layout)


@pytest.mark.parametrize(("dim", "value_dim"), [(32, 8), (16, 72)])
@pytest.mark.parametrize("length", [4, 50])
def test_grouped_heads_and_a_value_dim_of_its_own(everywhere, rng, dim, value_dim, length):
    everywhere.check(OP, *qkv(rng, 2, 6, length, length, dim, key_heads=2, value_dim=value_dim))


@pytest.mark.parametrize("batch", [1, 5])
def test_unaligned_bias_rows(kernels, rng, batch):
    # The larger batch makes the bias small enough to be padded.
    kernels.check(OP, *qkv(rng, batch, 3, 37, 37), normal(rng, 3, 37, 37))


@pytest.mark.parametrize("dim", [32, 64])
def test_hidden_tiles_anywhere(kernels, rng, dim):
    mask = (rng.random((6, 1, 1, 7)) < 0.5).repeat(32, axis=-1)
    for bias in (None, normal(rng, 70, 224)):
        kernels.check(OP, *qkv(rng, 6, 1, 70, 224, dim), bias, mask)


def test_partial_tiles(kernels, rng):
    for queries, keys in itertools.product([1, 7, 17, 63, 65, 129], repeat=2):
        kernels.check(OP, *qkv(rng, 1, 1, queries, keys), normal(rng, queries, keys))


@pytest.mark.parametrize(("length", "dim"), [(9, 32), (40, 32), (40, 64)])
def test_bias_and_mask_broadcast_over_any_axis(kernels, rng, length, dim):
    full = (3, 2, length, length)
    shapes = list(itertools.product(*((1, n) for n in full)))
    operands = qkv(rng, 3, 2, length, length, dim)
    for bias, mask in zip(shapes, shapes[5:] + shapes[:5], strict=True):
        kernels.check(OP, *operands, normal(rng, *bias), rng.random(mask) < 0.7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", [9, 37])
def test_bias_dtypes(kernels, rng, dtype, length):
    for shape in [(1, 2, length, length), (3, 2, length, length), (3, 1, 1, length)]:
        kernels.check(OP, *qkv(rng, 3, 2, length, length), normal(rng, *shape, dtype=dtype))


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-3, 3.0])
def test_scales(everywhere, rng, scale):
    everywhere.check(OP, *qkv(rng), None, rng.random(40) < 0.7, scale=scale)


def test_a_bias_too_large_for_l2_changes_only_the_order(kernels, rng):
    kernels.check(OP, *qkv(rng, 3, 3, 96, 5504, 8), normal(rng, 3, 96, 5504))


def test_one_query_on_four_keys(kernels, rng):
    mask = np.array([True, True, False, True]).reshape(1, 1, 1, 4)
    kernels.check(OP, *qkv(rng, 128, 4, 1, 4, 16, "heads"), None, mask, layout="heads")


def test_batch_axes(everywhere, rng):
    q, k, v = qkv(rng, 6, 2, 20, 20)
    everywhere.check(OP, q[0], k[0], v[0], normal(rng, 20, 20))
    stacked = [x.reshape(2, 3, 20, 2, 32) for x in (q, k, v)]
    everywhere.check(OP, *stacked, normal(rng, 2, 1, 2, 20, 20), rng.random((3, 1, 1, 20)) < 0.7)


def test_agrees_with_jax(host, rng):
    args = (*qkv(rng, 2, 4, 20, 30, key_heads=2), normal(rng, 4, 20, 30), rng.random(30) < 0.7)
    expected = jax.nn.dot_product_attention(*(x.astype("float32") for x in args[:4]), args[4])
    assert_close(host.run(OP, *args), expected)


@pytest.mark.parametrize("length", [8, 72])
def test_no_visible_key_gives_zeros(everywhere, length):
    mask = np.array([True, False]).reshape(2, 1, 1, 1).repeat(length, 3)
    for terms in [(None, mask), (np.where(mask, 0, -np.inf).astype("float16").repeat(length, 2),)]:
        output = everywhere.run(OP, *ramp(2, length, length), *terms)
        np.testing.assert_array_equal(output[0], (length - 1) / 2)
        np.testing.assert_array_equal(output[1], 0)


@pytest.mark.parametrize(
    "low", [np.float16(-np.inf), np.float16(-65504), np.float32(-1e9), np.finfo("float32").min]
)
def test_leading_tiles_all_masked(everywhere, low):
    bias = np.where(np.arange(200) < 192, low, low.dtype.type(0))
    np.testing.assert_array_equal(everywhere.run(OP, *ramp(1, 1, 200), bias), 195.5)


@pytest.mark.parametrize("low", [np.float16(-65504), np.float32(-1e9), np.finfo("float32").min])
def test_a_finite_bias_on_every_key_hides_none(everywhere, low):
    output = everywhere.run(OP, *ramp(1, 40, 72), np.full((40, 72), low))
    assert_close(output, np.full(output.shape, 35.5))


@pytest.mark.parametrize("size", [40, 3000, 60000])
@pytest.mark.parametrize("queries", [2, 16])
def test_products_past_float16(everywhere, size, queries):
    q, k, v = ramp(1, queries, 16, 64)
    output = everywhere.run(OP, q + np.float16(size), k + np.float16(size), v)
    assert_close(output, np.full(output.shape, 7.5))


def test_sharp_softmax(everywhere, rng):
    q, k, v = qkv(rng, 1, 1, 3, 1451, 128)
    everywhere.check(OP, 8 * q, 8 * k, v)


@pytest.mark.parametrize("slope", [-0.5, 0.05, 0.17, 0.5])
def test_a_maximum_that_keeps_moving(kernels, rng, slope):
    bias = (slope * np.arange(320) * rng.random((40, 1))).astype("float16")
    kernels.check(OP, *qkv(rng, keys=320), bias)


def test_small_weights_beside_a_dominant_key_still_count(kernels, rng):
    q, k, v = qkv(rng, keys=1024)
    v[:, 0] = 0
    kernels.check(OP, q, k, 100 * v, np.float16(9) * (np.arange(1024) == 0))


def test_unaligned_slices_inside_jit(kernels, rng):
    args = (*qkv(rng, 2, 3, 38, 38, 33), normal(rng, 4, 38, 38))

    def sliced(attend):
        return lambda q, k, v, b: attend(*(x[1:, 1:, :, 1:] for x in (q, k, v)), b[1:, 1:, 1:])

    actual = kernels.jit(sliced(kernels.op(OP)), *args)
    assert_close(actual, sliced(oracle.dot_product_attention)(*args))


@pytest.mark.parametrize(("keys", "dim"), [(5, 32), (37, 32), (40, 24), (37, 64)])
def test_nan_does_not_reach_other_heads_or_rows(kernels, rng, keys, dim):
    q, k, v = qkv(rng, 3, 3, 21, keys, dim)
    bias = normal(rng, 3, 21, keys)
    expected = oracle.dot_product_attention(q, k, v, bias)[1, ::2, 1]
    for x in (q, k, v):
        x[::2] = x[:, :, ::2] = np.nan
    bias[::2] = bias[:, 1::2] = np.nan
    output = kernels.run(OP, q, k, v, bias)
    assert_close(output[1, ::2, 1], expected)
    assert np.isnan(output[1, 1::2, 1]).all()


def test_padding_does_not_leak_through_stacked_blocks(kernels, rng):
    attend = kernels.op(OP)

    def stack(pair, mask):
        for _ in range(4):
            bias = pair[..., 0].transpose(2, 0, 1)
            pair = attend(pair, pair, pair, bias, mask[:, None, None]).swapaxes(0, 1)
        return pair

    pair = normal(rng, 48, 48, 1, 8)
    live = np.arange(48) < 37
    padded = kernels.jit(stack, pair, np.outer(live, live))
    assert_close(padded[:37, :37], kernels.jit(stack, pair[:37, :37], np.ones((37, 37), bool)))


def test_the_same_bits_on_every_run(kernels, rng):
    length, runs = (70, 3) if kernels.name.endswith("-host") else (513, 30)
    args = (*qkv(rng, 4, 4, length, length, key_heads=1), normal(rng, 4, length, length))
    compiled = kernels.compile(kernels.op(OP), *args)
    assert len({np.asarray(compiled(*args)).tobytes() for _ in range(runs)}) == 1


@pytest.mark.parametrize(
    ("batch", "heads", "mapped"), [(65537, 1, False), (8193, 8, False), (65537, 1, True)]
)
def test_batches_past_the_grid_limit(kernels, batch, heads, mapped):
    # The host builds are too slow for the tiled kernel at this size.
    lengths, dim = ([8], 8) if kernels.name.endswith("-host") else ([8, 16], 32)
    for length in lengths:
        v = np.arange(batch)[:, None, None, None] % 251 + np.zeros((length, heads, dim))
        v, attend = v.astype("float16"), kernels.op(OP)
        output = kernels.jit(jax.vmap(attend) if mapped else attend, 0 * v, 0 * v, v)
        np.testing.assert_array_equal(output, v)


@pytest.mark.xdist_group("large")  # a worker keeps the GPU memory that it once took
def test_offsets_past_32_bits(gpu, rng):
    q, k, v = qkv(rng, 1, 4, 64, 64)
    bias = normal(rng, 4, 64, 64)
    batch = 2**31 // q.size + 1

    def last_of_many(q, k, v, bias):
        many = [jax.numpy.pad(x, [(batch - 1, 0), (0, 0), (0, 0), (0, 0)]) for x in (q, k, v)]
        return gpu.op(OP)(*many, bias)[-1:]

    skip_unless_memory(18)
    assert_close(gpu.jit(last_of_many, q, k, v, bias), oracle.dot_product_attention(q, k, v, bias))


def test_extra_memory_does_not_grow_with_the_scores(kernels):
    def temporary(length):
        x = jax.ShapeDtypeStruct((2, length, 4, 32), "float16")
        bias = jax.ShapeDtypeStruct((4, length, length), "float16")
        mask = jax.ShapeDtypeStruct((2, 1, 1, length), "bool")
        compiled = kernels.compile(kernels.op(OP), x, x, x, bias, mask)
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(4001) == temporary(101) < 4096


@pytest.mark.parametrize("axis", ["batch", "heads", "queries", "keys"])
def test_empty(everywhere, rng, axis):
    q, k, v = qkv(rng, **{axis: 0})
    output = everywhere.op(OP)(q, k, v)
    assert (output.shape, output.dtype) == (q.shape, q.dtype)
    assert not output.any()
