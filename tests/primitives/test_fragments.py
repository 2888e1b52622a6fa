"""Fragments of 16 x 16. Two blocks run, because the emulator gives wmma another layout in each."""

import numpy as np
import ptx
import pytest
from numpy.testing import assert_array_equal
from probes import DTYPES, assemble, integers, on, on_tensor_types
from voltur import _plan


def in_tile(matrix, rng):
    tile = integers(rng, 32, 64)
    tile[16:, 48:] = matrix
    return tile


def packed(weights, sm, channel_major):
    """From [depth, channel]."""
    return weights.reshape(2, 4, 2, 2, 8).transpose(_plan.fragment_order(sm, channel_major))


def stated_positions(probe):
    """[block, row or column, lane, slot]"""
    tile, c = np.zeros((32, 64), "float16"), np.zeros((16, 16), "float32")
    name = "fragment_mma<Half, false, false>"
    entries = probe(name, (2, 32, 8, 3), "float32", a=tile, b=tile, c=c, blocks=2)
    return np.moveaxis(entries[..., :2], -1, 1)


@on_tensor_types
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["shared", "packed"])
def test_mma_fragments(probe, element, transposed, is_packed, rng):
    a, b, c = integers(rng, 3, 16, 16)
    left, right = (in_tile(x.T if transposed else x, rng) for x in (a, b))
    if is_packed and transposed:
        left = packed(a.T, probe.sm, channel_major=True)
    elif is_packed:
        right = packed(b, probe.sm, channel_major=False)
    name = f"fragment_mma<{element}, {str(transposed).lower()}, {str(is_packed).lower()}>"
    left, right = left.astype(DTYPES[element]), right.astype(DTYPES[element])
    for entries in probe(name, (2, 256, 3), "float32", a=left, b=right, c=c, blocks=2):
        assert_array_equal(assemble(entries, c.shape), c + a @ b)


@on()
@pytest.mark.parametrize("element", DTYPES)
def test_store_rounds_a_fragment_and_touches_nothing_else(probe, element, rng):
    dtype = DTYPES[element]
    tile, c = integers(rng, 16, 64, dtype=dtype), rng.standard_normal((16, 16), "float32")
    expected = np.hstack([tile[:, :48], c.astype(dtype)])
    for actual in probe(f"fragment_store<{element}>", (2, 16, 64), "uint16", a=tile, c=c, blocks=2):
        assert_array_equal(actual, expected.view("uint16"))


@on()
def test_a_transposed_right_operand_and_the_order_of_mma(probe, rng):
    a, b, c = integers(rng, 3, 16, 16)
    left, right = (in_tile(x, rng).astype("float16") for x in (a, b))
    rows, columns = ptx.m16n8k16().c
    expected = (c + a @ b.T)[np.hstack([rows, rows]), np.hstack([columns, columns + 8])]
    name = "fragment_abt_in_mma_order"
    for actual in probe(name, (2, 32, 8), "float32", a=left, b=right, c=c, blocks=2):
        assert_array_equal(actual, expected)


@on(75, 80)
def test_a_fragment_is_two_m16n8_accumulators(probe):
    rows, columns = ptx.m16n8k16().c
    expected = [np.hstack([rows, rows]), np.hstack([columns, columns + 8])]
    assert_array_equal(stated_positions(probe)[0], expected)


@on(70, gpu=False)
def test_the_emulator_gives_wmma_paired_and_unpaired_slots(probe):
    """FragmentLayout stores each kind in its own way, and the tests above must reach both."""
    index = np.einsum("bpls,p->bls", stated_positions(probe), [16, 1])
    paired = index[..., 1::2] == index[..., ::2] + 1
    assert paired[0].all()
    assert not paired[1].any()
