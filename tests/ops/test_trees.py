"""Speculative decoding: `tree_mask`, and keeping the accepted path."""

import jax
import numpy as np
import pytest
import voltur
from support import assert_close
from test_paged_attention import PER_HEAD, ramp_cache, with_poisoned_slots
from voltur._testing import oracle
from voltur._testing.draw import Draw


@pytest.mark.parametrize(("lengths", "tokens"), [([70, 9, 300], 9), ([530, 45], 45)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 3, "sink_tokens": 2, "stored": "int8"},
        {"chunk_size": 31, "sinks": PER_HEAD, "alibi_slopes": PER_HEAD / 20},
    ],
    ids="+".join,
)
def test_trees(everywhere, lengths, tokens, options):
    draw, counts = Draw(), np.array([tokens, tokens - 2, 1][: len(lengths)])
    tree = draw.tree(len(lengths), tokens)
    sample = draw.paged_attention(lengths, tokens, tree_mask=tree, query_lengths=counts, **options)
    everywhere.check_sample(with_poisoned_slots(sample))


@pytest.mark.parametrize("options", [{}, {"window": 4, "chunk_size": 19}], ids=["plain", "local"])
def test_any_mask_will_do_and_so_will_a_short_length(everywhere, rng, options):
    mask = rng.random((3, 20, 20)) < 0.3
    mask[:, 4] = False
    sample = Draw("bfloat16").paged_attention([50, 20, 7], 20, tree_mask=mask, **options)
    everywhere.check_sample(with_poisoned_slots(sample))


def test_a_window_counts_depths(everywhere):
    """Slots 16 to 18 hold a root and its two children, so both of those are at position 17."""
    query, *pools = ramp_cache()
    tree = np.array([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]], bool)
    args = query.repeat(3, 1), *pools, np.array([[4, 1]]), np.array([19])
    actual = everywhere.run("paged_attention", *args, tree_mask=tree, window=4)
    expected = np.mean([[13, 14, 15, 16], [14, 15, 16, 17], [14, 15, 16, 18]], 1)
    np.testing.assert_array_equal(actual[0, :, 0, 0], expected)


@pytest.mark.parametrize("stored", [None, "float8_e4m3fn"])
def test_a_kept_path_is_as_if_it_had_been_decoded(kernels, stored):
    draw, tokens, old = Draw(), 11, 12
    sample = draw.append_kv([old + tokens], tokens, rotated=32, stored=stored)
    (qkv, *pools, table, lengths), tree = sample.args, draw.tree(1, tokens)
    scales = {name: x for name, x in sample.options.items() if "scale" in name}
    path = np.flatnonzero(tree[0, tree.sum(2).argmax()])
    assert 2 < len(path) <= path[-1]

    def step(qkv, lengths, tree=None, positions=None):
        append = kernels.op("append_kv", positions=positions, **sample.options)
        query, *new = append(qkv, *pools, table, lengths)
        return kernels.op("paged_attention")(
            query, *new, table, lengths, tree_mask=tree, **scales
        ), new

    def speculate(qkv, tree):
        output, new = step(qkv, lengths, tree, old + tree.sum(2) - 1)
        return output, *voltur.keep_accepted(new, table, lengths, tree[:, path[-1]])

    output, kept, length = kernels.jit(speculate, qkv, tree)
    plain, written = kernels.jit(step, qkv[:, path], length)
    assert length == old + len(path)
    assert_close(output[:, path], oracle.wide(plain))
    for actual, expected in zip(kept, written, strict=True):
        slots = (x[table[0]].reshape(-1, 64)[: length[0]].view("uint8") for x in (actual, expected))
        np.testing.assert_array_equal(*slots)


@pytest.mark.parametrize(
    ("table", "length", "count", "expected", "left"),
    [
        ([1, 0], 6, 4, [0, 1, 2, 3, 4, 5, 7, 1], 4),
        ([1, 0], 6, 3, [1, 1, 2, 3, 4, 5, 6, 7], 5),
        ([1, -1], 6, 4, [0, 1, 2, 3, 4, 5, 7, 7], 4),
        ([2, 0], 6, 4, [0, 1, 2, 3, 4, 5, 6, 7], 4),
        ([1, 0], 2, 4, [0, 1, 2, 3, 5, 5, 6, 7], 1),
        ([1, 0], -9, 4, [0, 1, 2, 3, 4, 5, 6, 7], 0),
        ([1, 0], 99, 4, [0, 1, 2, 3, 4, 5, 6, 7], 97),
    ],
)
def test_padding_bad_entries_and_bad_lengths(table, length, count, expected, left):
    accepted, pool = np.array([[0, 1, 0, 1]], bool), np.arange(8).reshape(2, 4)
    keep = jax.jit(voltur.keep_accepted)
    pool, lengths = keep(
        pool, np.array([table]), np.array([length]), accepted, query_lengths=np.array([count])
    )
    assert (pool.ravel().tolist(), lengths.tolist()) == (expected, [left])


def test_a_list_of_indices_is_not_taken_for_a_mask():
    with pytest.raises(TypeError, match="accepted has dtype int32; expected bool"):
        voltur.keep_accepted(np.ones((2, 4)), [[0]], [3], [[0, 2]])
