"""`paged_attention` over selected pages or tokens."""

import numpy as np
import pytest
from test_paged_attention import PER_HEAD, ramp_cache, with_poisoned_slots
from voltur import _plan
from voltur._testing.draw import Draw


@pytest.mark.parametrize(("size", "entries"), [(1, 21), (1, 300), (32, 9)])
@pytest.mark.parametrize("shape", [(1, 1), (9, 2), (1, 2)], ids=["shared", "own", "by head"])
def test_pages_and_tokens(everywhere, size, entries, shape):
    draw = Draw()
    selected = draw.selection(2, *shape, entries, blocks=420 // size)
    options = {"selected": selected, "selected_size": size, "return_residual": True}
    sample = draw.paged_attention([400, 19], 9, page_size=32, **options)
    everywhere.check_sample(with_poisoned_slots(sample))


@pytest.mark.parametrize(
    ("dtype", "stored", "dims"),
    [
        ("bfloat16", None, (128, 128)),
        ("bfloat16", None, (192, 72)),
        ("bfloat16", "int8", (40, 256)),
        ("float16", None, (256, 256)),
        ("float16", "float8_e4m3fn", (96, 96)),
        ("float16", "float8_e5m2", (8, 8)),
    ],
)
def test_dtypes_and_dims(kernels, dtype, stored, dims):
    draw = Draw(dtype)
    selected = draw.selection(2, 1, 2, 5, blocks=7)
    sample = draw.paged_attention([99, 40], 2, (38, 2), dims, stored=stored, selected=selected)
    kernels.check_sample(with_poisoned_slots(sample))


@pytest.mark.parametrize(
    "options",
    [
        {"window": 45, "sink_tokens": 17, "chunk_size": 100, "scale": -0.2},
        {"alibi_slopes": PER_HEAD / 50, "logits_soft_cap": 1.5, "sinks": PER_HEAD},
        {"tree_mask": Draw().tree(2, 6), "alibi_slopes": PER_HEAD / 50, "window": 60},
        {"is_causal": False},
    ],
    ids="+".join,
)
@pytest.mark.parametrize("tokens", [1, 6])
def test_with_the_other_options(everywhere, options, tokens):
    draw = Draw()
    selected = draw.selection(2, tokens, 1, 9, blocks=9)
    counts = np.array([6, 4])
    sample = draw.paged_attention([130, 20], 6, selected=selected, query_lengths=counts, **options)
    everywhere.check_sample(with_poisoned_slots(sample))


@pytest.mark.parametrize(
    ("entries", "size", "mean"),
    [
        ([1, -1], 16, 17),
        ([2**28, 0], 16, 7.5),
        ([2**31 - 1, -(2**31), 2], 16, 0),
        ([18, 19, 3, 32], 1, 10.5),
        ([2, 2, 8], 1, 4),
        ([], 1, 0),
    ],
)
def test_bad_and_repeated_entries(everywhere, entries, size, mean):
    args = *ramp_cache(), np.array([[4, 1]]), np.array([19])
    attend = everywhere.op(
        "paged_attention", selected=np.array([[[entries]]], "int32"), selected_size=size
    )
    np.testing.assert_array_equal(everywhere.jit(attend, *args) if entries else attend(*args), mean)


def test_slots_that_are_not_selected_or_lie_before_the_window_may_hold_nan(everywhere):
    query, *pools = ramp_cache()
    for pool in pools:
        pool[4, [2, 12]] = np.nan
    options = {"selected": np.array([[[[2, 11, 13]]]]), "selected_size": 1, "window": 9}
    actual = everywhere.run("paged_attention", query, *pools, [[4, 1]], np.array([19]), **options)
    np.testing.assert_array_equal(actual, 12)


def test_the_grid_follows_the_selection_and_not_the_table():
    def blocks(pages):
        return (
            _plan.Paged(1, 8, 1, 32, 8, 128, 128, 16, pages, False, 0, 2048).attention(75)[0].blocks
        )

    assert blocks(128) == blocks(2**20)
