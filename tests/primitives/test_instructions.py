"""The instructions that move and convert data."""

import ml_dtypes
import numpy as np
import ptx
import pytest
from numpy.testing import assert_array_equal
from probes import DTYPES, integers, numbered, on

LANES = np.arange(32)


@on(75, 80)
@pytest.mark.parametrize(("count", "transposed"), [(2, False), (4, False), (4, True)])
def test_ldmatrix_follows_the_manual(probe, count, transposed, rng):
    memory, rows = numbered(32, 8), rng.permutation(32).astype("uint32")
    name = f"ldmatrix<{count}, {str(transposed).lower()}>"
    registers = probe(name, (32, count, 2), "uint16", a=memory, b=rows)
    assert_array_equal(registers, ptx.ldmatrix(memory[rows], count, transposed))


@on(80)
def test_cp_async_copies_or_fills_with_zeros(probe, rng):
    old, new = numbered(32, 8), numbered(32, 8, first=1000)
    valid = rng.integers(0, 2, (32, 1), "int32")
    memory = probe("cp_async<Chunk>", new.shape, new.dtype, a=old, b=new, c=valid)
    assert_array_equal(memory, new * valid)


@on()
@pytest.mark.parametrize("mask", [0, 1, 2, 16, 21])
def test_shuffles(probe, mask, rng):
    values = rng.integers(0, 2**32, 32, "uint32")
    other, uniform = probe("shuffles", (32, 2), "uint32", a=values, options=mask).T
    assert_array_equal(other, values[LANES ^ mask])
    assert_array_equal(uniform, values[0])


@on()
@pytest.mark.parametrize("bits", [0, 1, 1 << 31, 0x12345678, 0xFFFFFFFF])
def test_votes(probe, bits):
    ballot, any_lane = probe("votes", (32, 2), "uint32", a=(bits >> LANES & 1).astype("int32")).T
    assert_array_equal(ballot, bits)
    assert_array_equal(any_lane, bits != 0)


@on()
@pytest.mark.parametrize("lanes", [4, 32])
def test_reductions_over_lanes(probe, lanes, rng):
    groups = integers(rng, 32 // lanes, lanes)
    sums, maxima = probe(f"reductions<{lanes}>", (32, 2), "float32", a=groups).T
    assert_array_equal(sums, groups.sum(1).repeat(lanes))
    assert_array_equal(maxima, groups.max(1).repeat(lanes))


@on()
def test_byte_permutations(probe, rng):
    pairs = rng.integers(0, 2**16, (128, 2, 2), "uint16")  # [thread, low or high word, half]
    halves = probe("permutes", (128, 5, 2), "uint16", a=pairs[:, 0], b=pairs[:, 1], blocks=4)
    assert_array_equal(halves[:, 0], pairs[:, :, 1])
    assert_array_equal(halves[:, 1:], 0xFFFF * (pairs.view("int8") < 0).swapaxes(1, 2))


def assert_same_numbers(actual, expected):
    """Bit for bit, but any NaN will do for another."""
    with np.errstate(invalid="ignore"):
        actual, expected = (
            np.where(np.isnan(x), np.nan, x.astype(float)) for x in (actual, expected)
        )
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual), np.signbit(expected))


@on()
@pytest.mark.parametrize("element", DTYPES)
def test_every_number_widens_exactly(probe, element):
    pairs = np.arange(2**16, dtype="uint16").view(DTYPES[element]).reshape(-1, 2)
    wide = probe(f"widen<{element}>", (len(pairs), 2, 2), "float32", a=pairs, blocks=2**10)
    assert_same_numbers(wide[:, 0], pairs)
    assert_same_numbers(wide[:, 1], pairs)


@on()
@pytest.mark.parametrize("element", DTYPES)
def test_narrowing_rounds_to_nearest(probe, element, rng):
    """Ties go to even, except that bfloat16 before sm80 takes them away from zero."""
    dtype = DTYPES[element]
    first, end = (0, 0x7BFF) if element == "Half" else (0x80, 0x7F7F)
    bits = rng.integers(first, end, 509, "uint16")
    below, above = (x.view(dtype).astype("float32") for x in (bits, bits + 1))
    ties = below + (above - below) / 2
    even = np.where(bits % 2 == 0, below, above)
    largest = np.finfo("float32").max
    cases = [
        (below, below),
        (np.nextafter(ties, below), below),
        (ties, above if element == "BFloat" and probe.sm < 80 else even),
        (np.nextafter(ties, above), above),
        (np.resize([0, largest, np.inf, np.nan], 12), np.resize([0, np.inf, np.inf, np.nan], 12)),
    ]
    x, expected = (np.concatenate(side).astype("float32") for side in zip(*cases, strict=True))
    x, expected = (np.stack([side, -side[::-1]], 1) for side in (x, expected))
    narrow = probe(f"narrow<{element}>", (len(x), 2, 2), dtype, a=x, blocks=len(x) // 32)
    assert_same_numbers(narrow[:, 0], expected)
    assert_same_numbers(narrow[:, 1], expected)


BYTES = {"kInt8": np.int8, "kE4M3": ml_dtypes.float8_e4m3fn, "kE5M2": ml_dtypes.float8_e5m2}


@on()
@pytest.mark.parametrize("name", BYTES)
def test_every_byte_becomes_float16_from_every_place(probe, name):
    values = (np.arange(256)[:, None] + 67 * np.arange(4)).astype("uint8").view(BYTES[name])
    wide = probe(f"widen_bytes<Dtype::{name}>", (256, 4), "float16", a=values, blocks=8)
    with np.errstate(invalid="ignore"):
        assert_same_numbers(wide * (256 if name == "kE4M3" else 1), values.astype("float32"))


@on()
@pytest.mark.parametrize("name", BYTES)
def test_bytes_round_to_even_and_saturate(probe, name):
    dtype = BYTES[name]
    exact = np.arange(128, dtype="uint8").view(dtype).astype("float32")
    exact = exact[np.isfinite(exact)]
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = np.float32([1.07, 2, 1e30, np.inf, np.nan]) * exact[-1]
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond])
    x = np.resize(np.concatenate([x, -x]), 1056)
    expected = np.clip(x, -exact[-1], exact[-1])
    expected = (np.nan_to_num(expected.round()) if name == "kInt8" else expected).astype(dtype)
    actual = probe(f"narrow_to_byte<Dtype::{name}>", x.shape, dtype, a=x, blocks=33)
    assert_same_numbers(actual.astype("float32"), expected.astype("float32"))
