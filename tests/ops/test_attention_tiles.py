"""The tiles that masks, segments and biases let attention skip, and what must not change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from inputs import qkv
from support import assert_close, normal, squares
from voltur._ops.attention import ranges, unfused
from voltur._ops.attention.op import Attention
from voltur._ops.attention.operands import Operands
from voltur._testing import oracle
from voltur._testing.comparison import Sample

OP = "dot_product_attention"
LENGTH = 256
CAUSAL = np.tri(LENGTH, dtype=bool)[None, None]
STARTS = np.arange(0, LENGTH, 32)


def additive(mask, fill, dtype="float16"):
    return np.where(mask, 0, fill).astype(jnp.dtype(dtype))


def column_ranges(rng, transposed=False, **operands):
    """Each is [begin, end, plain_begin, plain_end]."""
    op = Attention(32**-0.5, "seq", 0, 2**29 - 1, 2**29 - 1, False)
    x = Operands(*map(jnp.asarray, qkv(rng, 1, 2, LENGTH, LENGTH)), **operands)
    tiles = ranges.tiles(op, x, None if x.mask is None else ranges.packed(x.mask))
    return np.asarray(ranges.column_ranges(tiles, LENGTH, LENGTH, transposed))[0, 0].T


@pytest.mark.parametrize("fill", [None, -np.inf, -65504, -1e4])
def test_a_causal_mask_leaves_only_the_diagonal_to_the_slow_step(rng, fill):
    operands = {"mask": CAUSAL} if fill is None else {"bias": additive(CAUSAL, fill)}
    zeros, ends = 0 * STARTS, np.full_like(STARTS, LENGTH)
    found = column_ranges(rng, **operands)
    np.testing.assert_array_equal(found, [zeros, STARTS + 32, zeros, STARTS])
    found = column_ranges(rng, True, **operands)[:, :-1]
    np.testing.assert_array_equal(found, np.array([STARTS, ends, STARTS + 32, ends])[:, :-1])


def test_segments_reach_only_their_own_tiles(rng):
    ids = np.arange(LENGTH, dtype="int32") // 64
    found = column_ranges(
        rng, query_segments=ids[None, None, :, None], key_segments=ids[None, None, None]
    )
    first = STARTS // 64 * 64
    np.testing.assert_array_equal(found, [first, first + 64, first, first + 64])


@pytest.mark.parametrize("form", ["mask", "bias", "segment_ids"])
def test_the_kernels_skip_them(kernels, rng, form):
    """A NaN in the other segment's values would reach any query whose tile read it."""
    ids = np.arange(LENGTH) // 128
    same = (ids[:, None] == ids)[None, None]
    options = {form: {"mask": same, "bias": additive(same, -1e4), "segment_ids": ids}[form]}
    q, k, v = qkv(rng, 1, 2, LENGTH, LENGTH)
    expected = oracle.dot_product_attention(q, k, v, **options)
    v[:, 128:] = np.nan
    assert_close(kernels.run(OP, q, k, v, **options)[:, :128], expected[:, :128])


def test_a_large_product_outweighs_an_additive_mask(kernels, rng):
    q, k, v = qkv(rng, 1, 2, 64, LENGTH)
    q[:, 5], k[:, 200] = 60, 60
    bias = additive(CAUSAL[..., :64, :], -1e4)
    output = kernels.check(OP, q, k, v, bias)
    np.testing.assert_array_equal(output[:, 5], v[:, 200])


def test_a_row_that_an_additive_mask_hides_whole_sees_every_key(kernels, rng):
    mask = CAUSAL[..., :64, :].copy()
    mask[..., 40, :] = False
    kernels.check_gradients(OP, *qkv(rng, 1, 2, 64, LENGTH), additive(mask, -500), wanted=["value"])


def test_keys_that_another_mask_hides_do_not_outweigh_the_rest(kernels, rng):
    """With left padding, a causal query's only keys may all carry the fill."""
    bias = additive(np.arange(LENGTH) >= 100, -500)
    kernels.check(OP, *qkv(rng, 1, 2, LENGTH, LENGTH), bias, is_causal=True)


def test_unsorted_segments(kernels, rng):
    ids = rng.choice([-5, 0, 2**31 - 1], (2, 90))
    bias = normal(rng, 2, 90, 90)
    kernels.check_gradients(OP, *qkv(rng, 2, 2, 90, 90), bias, segment_ids=ids)


@pytest.mark.parametrize("form", ["segments", "dropout", "dim 512"])
def test_memory_is_linear(host, form):
    def temporary(length):
        x = jax.ShapeDtypeStruct((1, length, 1, 512 if form == "dim 512" else 32), "float16")
        options = {
            "segments": {"segment_ids": jnp.arange(length) // 100},
            "dropout": {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)},
        }.get(form, {})
        gradient = jax.jit(jax.grad(squares(host.op(OP, **options)), (0, 1, 2)))
        return gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    usual = 8192 if form == "dim 512" else 2048  # below that, XLA lays its parts out otherwise
    assert temporary(4 * usual) < 4.5 * temporary(usual)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_head_dim_of_512_in_several_parts(legacy, monkeypatch, rng, dtype):
    monkeypatch.setattr(unfused, "PART_QUERIES", 16)
    options = {
        "bias": normal(rng, 2, 41, 50),
        "is_causal": True,
        "query_offset": np.int32(9),
        "query_seq_lengths": np.array([37]),
        "dropout_rate": 0.1,
        "dropout_key": jax.random.key(0),
    }
    legacy.check_sample(Sample(OP, qkv(rng, 1, 2, 41, 50, 512, dtype=dtype, key_heads=1), options))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("form", ["mask", "key_value_seq_lengths", "query_offset"])
def test_decoding_never_reads_the_empty_part_of_a_cache(kernels, rng, form, dtype):
    q, k, v = qkv(rng, 2, 4, 1, 500, 64, dtype=dtype, key_heads=2)
    filled = np.array([301, 7], "int32")
    mask = np.arange(500) < filled[:, None, None, None]
    options = {form: {"mask": mask, "query_offset": filled - 1}.get(form, filled)}
    options |= {"is_causal": form == "query_offset", "precision": "tensorfloat32"}
    expected = oracle.dot_product_attention(q, k, v, mask=mask)
    k[~mask[:, 0, 0]], v[~mask[:, 0, 0]] = np.nan, np.nan
    output = kernels.run(OP, q, k, v, **options)
    assert oracle.error(output, expected) <= oracle.TF32_TOLERANCE[dtype]


def test_a_traced_offset_and_scale_in_a_decoding_loop(host, rng):
    q, k, v = qkv(rng, 1, 2, 260, 260)
    op = host.op(OP, is_causal=True)

    def token(i):
        return op(jnp.asarray(q)[:, i, None], k, v, query_offset=i, scale=0.1 + 0 * i)[:, 0]

    chosen = np.array([0, 17, 259])
    actual = host.jit(lambda: jax.lax.map(token, chosen)).swapaxes(0, 1)
    assert_close(
        actual, oracle.dot_product_attention(q, k, v, is_causal=True, scale=0.1)[:, chosen]
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"segment_ids": np.zeros((1, 39), int)}, ValueError, "segment_ids has shape"),
        ({"segment_ids": np.zeros((1, 40))}, TypeError, "integer dtype"),
        ({"segment_ids": np.full((1, 40), 2**32)}, ValueError, "int32 cannot hold"),
        ({"query_offset": np.zeros(3, int)}, ValueError, "query_offset has shape"),
        ({"query_offset": 0.5}, TypeError, "integer dtype"),
    ],
)
def test_bad_arguments(rng, options, error, message):
    with pytest.raises(error, match=message):
        voltur.dot_product_attention(*qkv(rng), **options)
