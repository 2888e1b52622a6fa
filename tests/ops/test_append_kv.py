import jax
import numpy as np
import pytest
from support import assert_close
from voltur._testing import oracle
from voltur._testing.draw import Draw

OP = "append_kv"


def check(kernels, *args, **options):
    """Slots that the oracle leaves must keep their bits, and the others are compared alone."""
    query, *pools = kernels.jit(kernels.op(OP, **options), *args, calls=1)
    expected, *expected_pools = oracle.append_kv(*args, **options)
    assert_close(query, expected)
    for pool, wanted, before in zip(pools, expected_pools, args[1:3], strict=True):
        written = (wanted != before.astype(float)).any((2, 3))
        np.testing.assert_array_equal(pool[~written], before[~written])
        if pool.dtype == "int8":  # a rare tie may round the other way
            assert np.abs(pool - wanted).max() <= 1
            assert np.mean(pool[written] != wanted[written]) < 1e-3
        elif pool.dtype.itemsize == 1:
            np.testing.assert_allclose(oracle.wide(pool), wanted, rtol=0.25)
            assert np.mean(oracle.wide(pool[written]) != wanted[written]) < 1e-3
        else:
            assert_close(pool[written], wanted[written])
    return int(written.sum())


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [("float16", None), ("bfloat16", None), ("bfloat16", "int8"), ("float16", "float8_e4m3fn")],
)
@pytest.mark.parametrize(
    ("rotated", "interleaved"), [(0, False), (48, False), (32, False), (10, False), (20, True)]
)
def test_rotations_and_dtypes(everywhere, dtype, stored, rotated, interleaved):
    sample = Draw(dtype).append_kv(
        [40, 3, 19], 19, (48, 24), rotated, stored, interleaved=interleaved
    )
    assert check(everywhere, *sample.args, **sample.options) == 19 + 3 + 19


def test_separate_parts_padding_and_one_scale(everywhere):
    draw = Draw()
    sample = draw.append_kv([40, 30, 19], 5, rotated=32, stored="int8")
    parts = tuple(draw.normal(3, 5, heads, 32) for heads in (6, 2, 2))
    options = sample.options | {"query_lengths": np.array([9, 1, -1]), "k_scale": 0.03}
    assert check(everywhere, parts, *sample.args[1:], **options) == 6


def test_tokens_without_a_slot_or_an_angle_are_not_written(everywhere):
    sample = Draw().append_kv([20] * 5, 6, rotated=32)
    qkv, *pools, table, _ = sample.args
    table[0, 0], table[1, 1] = -1, len(pools[0])
    lengths = np.array([20, 20, 50, -5, 2**31 - 1], "int32")
    assert check(everywhere, qkv, *pools, table, lengths) == 4 + 2 + 4
    lengths[:2] = 22  # cos has 20 positions
    assert check(everywhere, qkv, *pools, table, lengths, **sample.options) == 4


def test_quantising_nan_gives_zero_and_infinity_the_limit(everywhere):
    qkv, *rest = Draw().append_kv([1], 1, stored="int8").args
    qkv[0, 0, -3:] = np.nan, np.inf, -np.inf
    values = everywhere.run(OP, qkv, *rest, k_scale=1.0, v_scale=1.0)[2]
    np.testing.assert_array_equal(values[rest[2][0, 0], 0, -1, -3:], [0, 127, -127])


def test_donated_pages_are_updated_in_place_and_others_are_left(kernels):
    sample = Draw().append_kv([4000], 1)
    qkv, *pools, table, lengths = jax.device_put(sample.args)

    def step(*pools):
        query, *pools = kernels.op(OP)(qkv, *pools, table, lengths)
        return kernels.op("paged_attention")(query, *pools, table, lengths), *pools

    expected = kernels.jit(step, *pools)
    np.testing.assert_array_equal(pools[0], sample.args[1])
    pools = [pool.copy() for pool in pools]  # NumPy's view of one would bar its donation
    donating = jax.jit(step, donate_argnums=(0, 1)).lower(*pools).compile()
    assert donating.memory_analysis().temp_size_in_bytes < pools[0].nbytes / 4
    places = [pool.unsafe_buffer_pointer() for pool in pools]
    actual = donating(*pools)
    assert [pool.unsafe_buffer_pointer() for pool in actual[1:]] == places
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_vmap_gives_each_instance_its_own_pages(kernels):
    qkv, *rest = Draw().append_kv([20, 7], 3).args
    both = np.stack([qkv, -qkv])
    actual = kernels.jit(
        jax.vmap(kernels.op(OP), (0, None, None, None, None)), both, *rest, calls=1
    )
    for i, own in enumerate(both):
        assert_close([y[i] for y in actual], oracle.append_kv(own, *rest))


def test_a_decoding_loop_under_scan_matches_one_prefill(kernels):
    sample = Draw().append_kv([20], 20, rotated=32)
    qkv, *pools, table, lengths = sample.args

    def attend(pools, tokens):
        qkv, lengths = tokens
        query, *pools = kernels.op(OP, **sample.options)(qkv, *pools, table, lengths)
        return pools, kernels.op("paged_attention")(query, *pools, table, lengths)

    steps = qkv.swapaxes(0, 1)[:, :, None], np.arange(1, 21, dtype="int32")[:, None]
    actual = kernels.jit(lambda pools: jax.lax.scan(attend, pools, steps)[1], pools)
    expected = oracle.paged_attention(
        *oracle.append_kv(*sample.args, **sample.options), table, lengths
    )
    assert_close(actual.reshape(expected.shape), expected)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("float8_e4m3fn", [np.nan, 448, -448, 16, 20, 18, 2**-9, 0]),
        ("float8_e5m2", [np.nan, 57344, -57344, 16, 20, 16, 2**-9, 2**-10]),
    ],
)
def test_fp8_keeps_nan_saturates_and_rounds_ties_to_even(everywhere, stored, expected):
    qkv, *rest = Draw().append_kv([1], 1, stored=stored).args
    qkv[0, 0, -8:] = np.nan, np.inf, -65000, 17, 19, 17.02, 2**-9, 2**-10
    values = everywhere.run(OP, qkv, *rest, k_scale=1.0, v_scale=1.0)[2]
    np.testing.assert_array_equal(oracle.wide(values[rest[2][0, 0], 0, -1, -8:]), expected)


def test_positions_rotate_a_token_apart_from_its_slot(everywhere):
    positions = np.array([[7, 7, 0, 39], [-1, 3, 40, 2**31 - 1]], "int32")
    sample = Draw().append_kv([40, 9], 4, rotated=32, positions=positions)
    assert check(everywhere, *sample.args, **sample.options) == 4 + 1


@pytest.mark.parametrize(("sections", "interleaved"), [((4, 6, 6), False), ((0, 13, 3), True)])
def test_multimodal_rope(everywhere, rng, sections, interleaved):
    positions = rng.integers(0, 40, (3, 2, 5))
    positions[1, 0, 2], positions[2, 1, 4] = 40, -1
    options = {"positions": positions, "mrope_sections": sections, "interleaved": interleaved}
    sample = Draw().append_kv([40, 9], 5, rotated=32, **options)
    assert check(everywhere, *sample.args, **sample.options) == 8
