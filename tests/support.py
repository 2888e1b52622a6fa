import dataclasses
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from voltur._runtime import dispatch
from voltur._testing import oracle
from voltur._testing.comparison import Sample, function_of, shares_of_tolerance

ROOT = Path(__file__).parent.parent
TOLERANCE = {"float16": 1e-3, "bfloat16": 6e-3, "float32": 1e-5}


def normal(rng, *shape, dtype="float16", times=1.0):
    return (times * rng.standard_normal(shape)).astype(jnp.dtype(dtype))


def times(x, factors):
    return (oracle.wide(x) * factors).astype(x.dtype)


def sizes(count, decades):
    """From 10^-decades to 10^decades, with the large beside the small."""
    return np.random.default_rng(2).permutation(np.logspace(-decades, decades, count))


def assert_close(actual, expected, times=1):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert oracle.error(got, want) <= times * TOLERANCE[got.dtype.name]


def assert_rows_close(actual, expected, times=1):
    """Judges each row by its own size alone, however large the others are."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert oracle.row_error(got, want, floor=0) <= times * TOLERANCE[got.dtype.name]
        assert not np.asarray(got)[~np.asarray(want).any(-1)].any()


def assert_entries_close(actual, expected, squares, factors, sum_dtype):
    """For a matmul. `squares` sums the squares of each entry's terms.

    TF32 rounds both factors of a term to 11 bits, and bfloat16 rounds only the sum.
    """
    least_error = 2.0**-25 if actual.dtype == "float16" else 0  # half of its least step
    actual, finite = oracle.wide(actual), np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    of_terms = 3 * 2.0**-10 if "float32" in factors else 2.0**-14
    of_sum = 2.0**-7 if sum_dtype == "bfloat16" else 2.0**-10
    allowed = of_terms * np.sqrt(squares[finite]) + of_sum * np.abs(expected[finite])
    assert (np.abs(actual[finite] - expected[finite]) <= allowed + least_error).all()


def assert_gradients_close(actual, expected):
    """For the gradients of float16 ops, whatever their own dtypes."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert oracle.error(got, want) <= 3 * TOLERANCE["float16"]


def squares(function):
    """The loss whose cotangent is the function's result."""
    return lambda *args: jnp.square(function(*args).astype("float32")).sum() / 2


def squares_gradients(op, *args):
    """That loss's gradients in float64, for the floating-point operands in order."""
    result, pull_back = oracle.vjp(op, *args)
    return [pull_back(result)[name] for name in Sample(op, args).differentiable]


def changed(sample, **arrays):
    names = list(sample._arguments)
    args = [arrays.pop(name, x) for name, x in zip(names, sample.args, strict=False)]
    return dataclasses.replace(sample, args=tuple(args), options=sample.options | arrays)


def forward(kernels, sample, **proof):
    return kernels.jit(sample.call(kernels.name), sample.arrays, **proof)


def blocks(page, kind):
    """The code blocks of a page of the manual."""
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.M | re.S)


def skip_unless_memory(gigabytes):
    if jax.devices()[0].memory_stats()["bytes_limit"] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of GPU memory")


def python(code, *, executable=sys.executable, **environment):
    """Runs code in a fresh process and gives its output."""
    done = subprocess.run(
        [executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Kernels:
    """Runs ops on one implementation, and proves from the program that its kernels are called."""

    def __init__(self, name):
        self.name = name

    def op(self, op, **options):
        return functools.partial(function_of(op), implementation=self.name, **options)

    def compile(self, function, *args, calls=None, kernels_only=False):
        lowered = jax.jit(function).lower(*args)
        text, compiled = lowered.as_text(), lowered.compile()
        if "CustomSPMDPartitioning" in text:  # which hides its body until it is compiled
            text = compiled.as_text().replace('custom_call_target="', "custom_call @")
        found = text.count(f"custom_call @voltur_{self.name.replace('-', '_')}_")
        assert found == text.count("custom_call @voltur_")
        if self.name != "xla":
            assert found > 0 if calls is None else found == calls
            # The references of attention and the norms, and their gradients, would show here.
            assert not (
                kernels_only
                and re.search(r"stablehlo\.(rsqrt|tanh|logistic)|batching_dims = \[0, 1", text)
            )
        return compiled

    def jit(self, function, *args, **proof):
        return jax.tree.map(np.asarray, self.compile(function, *args, **proof)(*args))

    def run(self, op, *args, **options):
        return self.jit(self.op(op, **options), *args)

    def check(self, op, *args, **options):
        """Compares with float64, and gives the result."""
        actual = self.run(op, *args, **options)
        assert {x.dtype for x in jax.tree.leaves(actual)} == {args[0].dtype}
        assert_close(actual, getattr(oracle, op)(*args, **options))
        return actual

    def check_gradients(self, op, *args, wanted=None, cotangent_size=1, **options):
        """Compares the result and the gradients with float64, and gives the gradients by name."""
        return self.check_sample(Sample(op, args, options), wanted, cotangent_size, True)

    def check_sample(self, sample, wanted=None, cotangent_size=1, kernels_only=False):
        result, cotangent, gradients = sample.expected(cotangent_size)
        program = sample.program(self.name, wanted or sample.differentiable)
        actual = self.jit(program, sample.arrays, cotangent, kernels_only=kernels_only)
        for name, gradient in actual[1].items():
            assert gradient.dtype == sample.arrays[name].dtype
        shares = shares_of_tolerance(actual, result, gradients, sample.tolerances)
        assert all(share <= 1 for share in shares.values()), shares
        return actual[1]


class Unnamed(Kernels):
    """Calls that name no implementation, with a host build standing in for the GPU's library."""

    def __init__(self, monkeypatch):
        super().__init__("sm75-host")
        prepare, choose = dispatch.prepare, jax.lax.platform_dependent
        monkeypatch.setattr(
            dispatch, "prepare", lambda name, *rest: prepare(name or self.name, *rest)
        )
        monkeypatch.setattr(
            jax.lax,
            "platform_dependent",
            lambda *args, cuda, default: choose(*args, cpu=cuda, default=default),
        )

    def op(self, op, **options):
        return functools.partial(function_of(op), **options)
