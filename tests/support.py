import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import voltur
from voltur._tools import oracle

ROOT = Path(__file__).parent.parent
TOLERANCE = {"float16": 1e-3, "bfloat16": 6e-3, "float32": 1e-5}


def normal(rng, *shape, dtype="float16", times=1.0):
    return (times * rng.standard_normal(shape)).astype(jnp.dtype(dtype))


def assert_close(actual, expected, times=1):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert oracle.relative_error(got, want) <= times * TOLERANCE[got.dtype.name]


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
        return functools.partial(getattr(voltur, op), implementation=self.name, **options)

    def compile(self, function, *args, calls=None):
        lowered = jax.jit(function).lower(*args)
        text = lowered.as_text()
        found = text.count(f"custom_call @voltur_{self.name.replace('-', '_')}_")
        assert found == text.count("custom_call @voltur_")
        if self.name != "xla":
            assert found > 0 if calls is None else found == calls
        return lowered.compile()

    def jit(self, function, *args, calls=None):
        return jax.tree.map(np.asarray, self.compile(function, *args, calls=calls)(*args))

    def run(self, op, *args, **options):
        return self.jit(self.op(op, **options), *args)

    def check(self, op, *args, **options):
        """Compares with float64, and gives the result."""
        actual = self.run(op, *args, **options)
        assert {x.dtype for x in jax.tree.leaves(actual)} == {args[0].dtype}
        assert_close(actual, getattr(oracle, op)(*args, **options))
        return actual
