"""`append_latent` and `latent_attention`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from support import assert_close, changed, times
from voltur._testing import oracle
from voltur._testing.draw import Draw


def poisoned(sample):
    """Fills every slot past a length with NaN."""
    *_, pool, table, lengths = sample.args
    for pages, length in zip(table, lengths, strict=True):
        unused = np.arange(length, len(pages) * pool.shape[1])
        pool[pages[unused // pool.shape[1]], unused % pool.shape[1]] = (
            127 if pool.dtype == "int8" else np.nan
        )
    return sample


@pytest.mark.parametrize(
    ("dtype", "stored", "dims"),
    [
        *(
            (dtype, None, dims)
            for dtype in ("float16", "bfloat16")
            for dims in [(512, 64), (256, 32)]
        ),
        ("float16", "int8", (512, 64)),
        ("bfloat16", "float8_e4m3fn", (512, 32)),
        ("float16", "float8_e5m2", (256, 64)),
        ("bfloat16", None, (264, 8)),
    ],
)
def test_dtypes_and_dims(everywhere, dtype, stored, dims):
    sample = Draw(dtype).latent_attention(
        [270, 19], 1, 16, dims, stored=stored, return_residual=True
    )
    everywhere.check_sample(poisoned(sample))


@pytest.mark.parametrize(
    "options",
    [
        {"query_lengths": np.array([7, 2]), "scale": -0.1},
        {"tree_mask": Draw().tree(2, 7)},
        {"selected": Draw().selection(2, 1, 1, 3, blocks=4)},
        {
            "selected": Draw().selection(2, 7, 1, 40, blocks=99),
            "selected_size": 1,
            "tree_mask": Draw().tree(2, 7),
        },
    ],
    ids="+".join,
)
def test_options(everywhere, options):
    everywhere.check_sample(
        poisoned(Draw().latent_attention([99, 5], 7, 5, (200, 24), 32, **options))
    )


def test_holes_in_the_table_and_lengths_past_it(everywhere):
    sample = Draw().latent_attention([70, 70, 70], 2, dims=(64, 16))
    *_, table, lengths = sample.args
    table[0, 1::3], table[0, 2], lengths[1:] = -1, 10**6, [2**28, -5]
    everywhere.check_sample(sample)


def test_bfloat16s_range_from_page_to_page_and_from_part_to_part(kernels):
    sample = Draw("bfloat16").latent_attention([99], 2)
    latent, rope, pages, *_ = sample.args
    growth = np.geomspace(1e-3, 1, len(pages))[:, None, None] * np.repeat([1e9, 1e-9], [512, 64])
    arrays = {"query_latent": times(latent, 1e-9), "query_rope": times(rope, 1e9)}
    kernels.check_sample(changed(sample, pages=times(pages, growth), **arrays))


@pytest.mark.parametrize("stored", [None, "int8", "float8_e4m3fn"])
def test_appending(everywhere, stored):
    positions = np.array([[3, 3, 0, 39, 40], [1, 2, 3, 4, -1]])
    options = {
        "positions": positions,
        "query_lengths": np.array([5, 3]),
        "interleaved": bool(stored),
    }
    sample = Draw().append_latent([40, 19], 5, stored=stored, **options)
    before, expected = oracle.wide(sample.args[2]), sample.expected()[0]
    actual = oracle.wide(everywhere.jit(sample.call(everywhere.name), sample.arrays, calls=1))
    written = (expected != before).any(2)
    assert written.sum() == 4 + 2
    np.testing.assert_array_equal(actual[~written], before[~written])
    assert oracle.error(actual[written], expected[written]) <= oracle.TOLERANCE["float16"]


def test_donated_pages_are_updated_in_place(kernels):
    *new, pages, table, lengths = jax.device_put(Draw().append_latent([4000], 1).args)
    step = jax.jit(lambda x: kernels.op("append_latent")(*new, x, table, lengths), donate_argnums=0)
    pages = pages.copy()  # NumPy's view of it would bar its donation
    address = pages.unsafe_buffer_pointer()
    assert step.lower(pages).compile().memory_analysis().temp_size_in_bytes < pages.nbytes / 4
    assert step(pages).unsafe_buffer_pointer() == address


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_deepseek_v2_layer_matches_its_expanded_form(kernels, dtype):
    """DeepSeek-V2-Lite's shapes: a prefill, and then a step of decoding."""
    draw, length, heads, rank, plain, rotary = Draw(dtype), 12, 16, 512, 128, 64
    latent, rope_key = draw.normal(1, length, rank), draw.normal(1, length, rotary)
    query, query_rope = (draw.normal(1, length, heads, dim) for dim in (plain, rotary))
    up_keys, up_values = (draw.weights(rank, heads, plain) for _ in range(2))
    cos, sin = voltur.rope_tables(length, rotary)
    scale, table = (plain + rotary) ** -0.5, np.array([[1]])

    def layer(pages):
        absorbed = jnp.einsum("bthd,rhd->bthr", query, up_keys, preferred_element_type="float32")
        outputs = []
        for part in (np.s_[:, :-1], np.s_[:, -1:]):
            cache = table, np.array([length - (part[1].stop is not None)])
            append = kernels.op("append_latent", cos=cos, sin=sin, interleaved=True)
            pages = append(latent[part], rope_key[part], pages, *cache)
            attend = kernels.op("latent_attention", scale=scale)
            outputs.append(attend(absorbed[part].astype(dtype), query_rope[part], pages, *cache))
        return jnp.concatenate(outputs, 1)

    mixed = kernels.jit(layer, np.full((2, 16, rank + rotary), np.nan, draw.dtype), calls=4)
    actual = np.einsum("bthr,rhd->bthd", oracle.wide(mixed), oracle.wide(up_values))

    angles = np.outer(np.arange(length), 1e4 ** -np.linspace(0, 1, rotary // 2, endpoint=False))
    rotated = (oracle.wide(rope_key).view(complex) * np.exp(1j * angles)).view(float)
    keys, values = (
        np.einsum("btr,rhd->bthd", oracle.wide(latent), oracle.wide(w))
        for w in (up_keys, up_values)
    )
    keys = np.concatenate([keys, rotated[:, :, None].repeat(heads, 2)], 3)
    expected = oracle.dot_product_attention(
        np.concatenate([query, query_rope], 3), keys, values, is_causal=True
    )
    assert_close(actual.astype(draw.dtype), expected)


def test_what_the_kernels_lack_is_named(host):
    sample = Draw().latent_attention([9], 1, dims=(520, 8))
    with pytest.raises(voltur.Unsupported, match=r"latent_attention cannot .* latent dim is 520"):
        sample.call(host.name)(sample.arrays)
