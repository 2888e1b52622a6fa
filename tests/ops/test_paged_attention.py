import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from support import assert_close, skip_unless_memory
from voltur import _plan
from voltur._ops.paged.cache import BYTE_DTYPES
from voltur._testing import oracle
from voltur._testing.draw import Draw
from voltur._testing.oracle_paged import as_stored

OP = "paged_attention"
PER_HEAD = np.array([0.5, 2, -1, 0.01], "float32")
# Few rows and many, each with its keys whole and in splits.
REGIMES = {
    "decoding": ([70, 1, 33], 1),
    "speculating, split": ([530, 2, 140], 3),
    "prefill": ([75, 9], 70),
    "chunked prefill, split": ([700, 25], 19),
}
regimes = pytest.mark.parametrize("regime", REGIMES)


def with_poisoned_slots(sample):
    """Fills every slot past a length with NaN."""
    _, *pools, table, lengths = sample.args
    used = np.zeros(pools[0].shape[:2], bool)
    for pages, length in zip(table, lengths, strict=True):
        used[pages] |= np.arange(len(pages) * used.shape[1]).reshape(len(pages), -1) < length
    for pool in pools:
        pool[~used] = 127 if pool.dtype == "int8" else np.nan
    return sample


def test_the_regimes_take_all_the_ways():
    plans = [
        _plan.Paged(
            1, len(lengths), tokens, 4, 2, 64, 64, 16, max(lengths) // 16 + 2, False
        ).attention(75)
        for lengths, tokens in REGIMES.values()
    ]
    assert len({(launch.threads, splits > 1) for launch, splits in plans}) == 4


@regimes
@pytest.mark.parametrize("stored", [None, *BYTE_DTYPES])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtypes(everywhere, regime, dtype, stored):
    sample = Draw(dtype).paged_attention(*REGIMES[regime], stored=stored, return_residual=True)
    everywhere.check_sample(with_poisoned_slots(sample))


@regimes
@pytest.mark.parametrize(
    "options",
    [
        {"window": 20, "sink_tokens": 4},
        {"window": 45, "sink_tokens": 37, "chunk_size": 100, "scale": -0.2},
        {"chunk_size": 24, "sinks": PER_HEAD},
        {"alibi_slopes": PER_HEAD / 50, "logits_soft_cap": 1.5, "sinks": PER_HEAD},
    ],
    ids="+".join,
)
def test_options(everywhere, regime, options):
    lengths, tokens = REGIMES[regime]
    counts = np.array([tokens, 1, 0][: len(lengths)])
    sample = Draw().paged_attention(
        lengths, tokens, query_lengths=counts, return_residual=True, **options
    )
    everywhere.check_sample(sample)


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize(
    ("heads", "dims", "page_size", "dtype", "stored"),
    [
        ((9, 3), (8, 40), 48, "float16", None),
        ((2, 1), (128, 128), 256, "bfloat16", None),
        ((2, 2), (96, 72), 32, "float16", "int8"),
        ((3, 1), (192, 128), 64, "bfloat16", None),
        ((2, 1), (256, 256), 16, "float16", None),
    ],
)
def test_heads_dims_and_page_sizes(kernels, tokens, heads, dims, page_size, dtype, stored):
    sample = Draw(dtype).paged_attention([21, 83], tokens, heads, dims, page_size, stored)
    kernels.check_sample(with_poisoned_slots(sample))


def ramp_cache():
    """19 tokens on pages 4 and 1 of a pool of NaN. The keys are zeros, and value j is j."""
    pools = np.full((2, 6, 16, 1, 32), np.nan, "float16")
    for j in range(19):
        pools[:, [4, 1][j // 16], j % 16] = np.array([0, j])[:, None, None]
    return np.zeros((1, 1, 1, 32), "float16"), *pools


@pytest.mark.parametrize(
    ("table", "length", "mean"),
    [
        ([4, 1], 19, 9),
        ([4, -1], 19, 7.5),
        ([6, 1], 19, 17),
        ([-(2**31), 2**31 - 1], 19, 0),
        ([4], 19, 7.5),
        ([4], 2**31 - 1, 7.5),
        ([4, 1], 0, 0),
        ([4, 1], -(2**31), 0),
    ],
)
def test_unused_slots_bad_entries_and_bad_lengths(everywhere, table, length, mean):
    indices = np.array([table], "int32"), np.array([length], "int32")
    np.testing.assert_array_equal(everywhere.run(OP, *ramp_cache(), *indices), mean)


@pytest.mark.parametrize(
    ("table", "length", "mean"),
    [
        (np.array([4, 2**32 + 1]), np.array(19), 7.5),
        (np.array([4, 1]), np.array(19 - 2**32), 0),
        (np.array([4], "uint64"), np.array(2**32 + 1, "uint64"), 7.5),
        (np.array([4, 255], "uint8"), np.array(19, "int8"), 7.5),
    ],
)
def test_indices_of_other_dtypes_do_not_wrap_round(host, table, length, mean):
    attend = host.op(OP, page_table=table[None], lengths=length[None])
    np.testing.assert_array_equal(host.jit(attend, *ramp_cache()), mean)


def test_traced_unsigned_lengths_do_not_wrap_round(host):
    indices = np.array([[4]], "uint32"), np.array([2**31 + 1], "uint32")
    np.testing.assert_array_equal(host.run(OP, *ramp_cache(), *indices), 7.5)


@regimes
def test_holes_in_the_table(kernels, regime):
    sample = Draw().paged_attention(*REGIMES[regime])
    sample.args[3][:, 1::3], sample.args[3][:, 2::6] = -1, 10**6
    kernels.check_sample(sample)


def test_beams_share_pages(kernels):
    sample = Draw().paged_attention([50, 50, 61], 1)
    sample.args[3][1:, :3] = sample.args[3][0, :3]
    kernels.check_sample(sample)


@regimes
def test_bfloat16s_range_from_page_to_page(kernels, regime):
    query, keys, values, *rest = Draw("bfloat16").paged_attention(*REGIMES[regime]).args
    growth = np.geomspace(1e5, 1e9, len(values))[:, None, None, None]
    arrays = (x.astype(jnp.bfloat16) for x in (query * 1e6, keys * 1e-6, values * growth))
    kernels.check(OP, *arrays, *rest)


@regimes
def test_a_sharp_softmax(kernels, regime):
    query, *rest = Draw().paged_attention(*REGIMES[regime]).args
    kernels.check(OP, 40 * query, *rest)


def test_steps_of_a_growing_sequence_compile_once_and_repeat_their_bits(kernels):
    *arrays, lengths = Draw().paged_attention([300, 300], 1).args
    step = kernels.compile(kernels.op(OP), *arrays, lengths)
    for lengths in np.array([[1, 300], [129, 17], [256, 257]], "int32"):
        actual = step(*arrays, lengths)
        assert_close(actual, oracle.paged_attention(*arrays, lengths))
        np.testing.assert_array_equal(actual, step(*arrays, lengths))


@pytest.mark.parametrize("mapped", [0, 1, 4])
def test_vmap(kernels, mapped):
    first, second = (Draw(seed=seed).paged_attention([300 - seed, 9], 2).args for seed in (0, 7))
    second = [y if i == mapped else x for i, (x, y) in enumerate(zip(first, second, strict=True))]
    axes = [0 if i == mapped else None for i in range(5)]
    args = [np.stack([x, second[i]]) if i == mapped else x for i, x in enumerate(first)]
    actual = kernels.jit(jax.vmap(kernels.op(OP), axes), *args, calls=2)
    assert_close(actual, np.stack([oracle.paged_attention(*each) for each in (first, second)]))


@pytest.mark.parametrize("name", ["xla", "sm75-host"])
def test_differentiating_says_what_to_use(name):
    for sample in (Draw().paged_attention([9], 1), Draw().append_kv([9], 1)):

        def loss(x, sample=sample):
            op = getattr(voltur, sample.op)
            return op(x, *sample.args[1:], implementation=name)[0].sum()

        for derivative in (jax.grad(loss), jax.jacfwd(loss), jax.grad(jax.jit(loss))):
            with pytest.raises(voltur.Unsupported, match="To train, use dot_product_attention"):
                derivative(sample.args[0])


@pytest.mark.parametrize("change", [{"dims": (12, 12)}, {"page_size": 8}])
def test_what_the_kernels_lack_takes_the_reference(host, change):
    sample = Draw().paged_attention([20], 2, **change)
    with pytest.raises(voltur.Unsupported, match="multiples of 8, in pages of a multiple of 16"):
        sample.call(host.name)(sample.arrays)
    assert_close(sample.call("xla")(sample.arrays), sample.expected()[0])


def test_no_tokens_and_no_table(host):
    query, *pools, table, lengths = Draw().paged_attention([9], 2).args
    assert host.op(OP)(query[:, :0], *pools, table, lengths).shape == (1, 0, 4, 64)
    np.testing.assert_array_equal(host.op(OP)(query, *pools, table[:, :0], lengths), 0)


def test_more_sequences_than_a_grids_y_axis_holds(gpu):
    pool = np.broadcast_to(np.arange(251, dtype="float16")[:, None, None, None], (251, 16, 1, 8))
    table = np.arange(65537, dtype="int32")[:, None] % 251
    actual = gpu.run(
        OP, np.zeros((65537, 1, 1, 8), "float16"), pool, pool, table, np.full(65537, 5)
    )
    np.testing.assert_array_equal(actual[:, 0, 0, :1], table)


@pytest.mark.xdist_group("large")
def test_a_pool_past_32_bits(gpu):
    skip_unless_memory(20)
    sample = Draw().append_kv([40], 40, dims=(128, 128))
    qkv, *pools, table, lengths = sample.args
    spare = 2**31 // pools[0][0].size

    def at_the_end(qkv, *pools):
        pools = [jnp.pad(pool, [(spare, 0), (0, 0), (0, 0), (0, 0)]) for pool in pools]
        written = gpu.op("append_kv")(qkv, *pools, table + spare, lengths)
        return gpu.op(OP)(*written, table + spare, lengths)

    expected = oracle.paged_attention(*oracle.append_kv(*sample.args), table, lengths)
    assert_close(gpu.jit(at_the_end, qkv, *pools), expected)


@pytest.mark.parametrize(("lengths", "tokens"), [([70, 0, 300], 2), ([5, 700], 37)])
def test_without_causality_even_more_queries_than_keys_see_them_all(everywhere, lengths, tokens):
    counts = np.array([tokens, tokens - 1, 1][: len(lengths)])
    sample = Draw().paged_attention(
        lengths, tokens, is_causal=False, query_lengths=counts, sinks=PER_HEAD, return_residual=True
    )
    everywhere.check_sample(with_poisoned_slots(sample))


def test_without_causality_each_query_is_the_mean_of_all_values(everywhere):
    query, *pools = ramp_cache()
    args = query.repeat(25, 1), *pools, np.array([[4, 1]]), np.array([19])
    np.testing.assert_array_equal(everywhere.run(OP, *args, is_causal=False), 9)


@pytest.mark.parametrize("regime", ["decoding", "chunked prefill, split"])
@pytest.mark.parametrize("dtype", BYTE_DTYPES)
def test_a_quantised_result_is_a_rounding_of_the_scaled_one(everywhere, regime, dtype):
    gain = {"int8": 500.0, "float8_e4m3fn": 2e3, "float8_e5m2": 3e5}[dtype]
    args = Draw().paged_attention(*REGIMES[regime]).args
    attend = everywhere.op(OP, out_dtype=dtype)
    actual = everywhere.jit(lambda gain, *args: attend(*args, out_scale=gain), gain, *args)
    exact = oracle.paged_attention(*args, out_scale=gain)
    slack = 3e-3 * np.sqrt(np.mean(exact**2, -1, keepdims=True))
    low, high = (as_stored(exact + side * slack, actual.dtype) for side in (-1, 1))
    assert actual.dtype == dtype
    assert ((low <= oracle.wide(actual)) & (oracle.wide(actual) <= high)).all()
    assert (abs(exact) > 1.1 * high.max()).any()  # so some saturate


def test_out_scale_alone_keeps_the_dtype(everywhere):
    everywhere.check_sample(Draw().paged_attention([40], 2, stored="int8", out_scale=-3.0))


@pytest.mark.parametrize("stored", BYTE_DTYPES[1:])
def test_a_nan_in_an_fp8_page_shows(everywhere, stored):
    sample = Draw().paged_attention([20, 20], 1, stored=stored)
    sample.args[2][sample.args[3][0, 0], 3, 1, 5] = np.nan
    actual = everywhere.run(OP, *sample.args, **sample.options)
    assert np.argwhere(np.isnan(actual)).tolist() == [[0, 0, 2, 5], [0, 0, 3, 5]]
