"""Each route of `dot_general` over the whole range of its dtypes, judged entry by entry."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_entries_close, normal, sizes, times
from voltur._testing import oracle

NUMBERS = ((1,), (0,)), ((), ())
# A route, and rows x depth x columns. Of the same shape, each compiles once.
WAYS = {
    "scaled": ("scaled", 45, 200, 43),
    "scaled in rounds": ("scaled", 9, 4200, 11),
    "shallow": ("shallow", 75, 200, 43),
    "thin": ("streaming", 9, 200, 43),
    "square": ("streaming", 75, 200, 43),
    "split": ("streaming", 9, 2000, 11),
}
DTYPES = {
    "bfloat16": ("bfloat16", "bfloat16"),
    "float32": ("float32", "float32"),
    "bfloat16 to float32": ("bfloat16", "float32"),
}


class Matmul:
    """Normal operands, for a test to change."""

    def __init__(self, kernels, rng, way, dtypes):
        route, rows, self.depth, columns = WAYS[way]
        self.dtype, self.result_dtype = map(jnp.dtype, DTYPES[dtypes])
        self.a = normal(rng, rows, self.depth, dtype=self.dtype)
        self.b = normal(rng, self.depth, columns, dtype=self.dtype)
        options = {"dimension_numbers": NUMBERS, "preferred_element_type": self.result_dtype}
        function = kernels.op("dot_general_by_route", route=route, **options)
        self.compiled = compiled_once(kernels, (way, dtypes), function, self.a, self.b)

    def check(self):
        a, b = oracle.wide(self.a), oracle.wide(self.b)
        with np.errstate(invalid="ignore"):
            expected, squares = (np.einsum("rk,kc->rc", a**n, b**n) for n in (1, 2))
        actual = self.compiled(self.a, self.b)
        assert_entries_close(actual, expected, squares, [self.dtype], self.result_dtype)


_compiled = {}


def compiled_once(kernels, key, *program):
    if (kernels.name, key) not in _compiled:
        _compiled[kernels.name, key] = kernels.compile(*program)
    return _compiled[kernels.name, key]


@pytest.fixture(params=[(way, dtypes) for way in WAYS for dtypes in DTYPES], ids=", ".join)
def m(legacy, rng, request):
    return Matmul(legacy, rng, *request.param)


@pytest.mark.parametrize(("row_decades", "column_decades"), [(30, 0), (0, 30), (15, 15)])
def test_rows_and_columns_of_any_size(m, row_decades, column_decades):
    m.a = times(m.a, sizes(len(m.a), row_decades)[:, None])
    m.b = times(m.b, sizes(m.b.shape[1], column_decades))
    m.a[3], m.b[:, 5] = 0, 0
    m.check()


def test_the_largest_numbers_beside_the_least(m):
    largest = float(jnp.finfo(m.dtype).max)
    m.a = times(np.sign(m.a), largest)
    m.b = times(np.sign(m.b), 2.0**-125)
    m.check()
    m.a, m.b = times(np.sign(m.a), 2.0**-125), times(np.sign(m.b), largest)
    m.check()


def test_sums_that_would_overflow_float16(m):
    m.a, m.b = np.full_like(m.a, 255), np.full_like(m.b, 1.99)
    m.check()


@pytest.mark.parametrize("decades", [4, 12])
def test_depths_whose_sizes_cancel(m, decades):
    """Every term counts, though most of a row lies far below its largest number."""
    factors = sizes(m.depth, decades)
    m.a, m.b = times(m.a, factors), times(m.b, 1 / factors[:, None])
    m.check()


@pytest.mark.parametrize("position", [0, -1])
def test_a_large_number_that_meets_zeros(m, position):
    m.a[::2, position], m.b[position] = 1e20, 0
    m.check()


def test_a_selection_keeps_every_number(m, rng):
    m.a = times(m.a, 10 ** rng.uniform(-15, 15, m.a.shape))
    m.b = np.eye(m.depth, dtype=m.dtype)[:, rng.permutation(m.depth)[: m.b.shape[1]]]
    m.check()


def test_sparse_operands(m, rng):
    for x in (m.a, m.b):
        x[...] = times(x, 10 ** rng.uniform(-3, 3, x.shape) * (rng.random(x.shape) < 0.05))
    m.check()


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_inf_and_nan_reach_their_own_entries(m, value):
    m.a[2, 7], m.b[-1, 4] = value, value
    m.b[7, 0] = 0  # inf times zero is NaN
    m.b[7, 1] = 1e-30  # and times any other number it is inf
    m.a[5], m.b[:, 9] = 0, 0
    m.check()
