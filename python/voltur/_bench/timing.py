"""Times a jitted call, and the two ceilings that times are held against."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from voltur._testing.tape import PyTree

BATCHES = 5
BATCH_SECONDS = 0.03
SHORT_SECONDS = 2.5e-4
REPEATS = 4


def seconds_per_call(function: Callable[..., PyTree], *args: PyTree) -> float:
    """The median over batches of queued calls, each batch long enough to hide the final wait."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*args)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    batch(1)  # compiles
    calls = max(1, min(500, round(BATCH_SECONDS / batch(2))))
    return statistics.median(batch(calls) for _ in range(BATCHES))


def device_seconds(
    function: Callable[..., PyTree], compiled: Callable[..., PyTree], *args: PyTree, **options: Any
) -> float:
    """A short function runs several times in a program, or Python would be timed."""
    seconds = seconds_per_call(compiled, *args)
    if seconds > SHORT_SECONDS:
        return seconds
    # Each call has its own copy of the arguments, so that it does not find them in L2.
    repeated = jax.jit(lambda sets: [function(*each) for each in sets], compiler_options=options)
    return (
        seconds_per_call(repeated, [jax.tree.map(jnp.copy, args) for _ in range(REPEATS)]) / REPEATS
    )


def cost(
    function: Callable[..., PyTree], args: Sequence[PyTree], **options: Any
) -> tuple[float, float, PyTree]:
    """Seconds, megabytes of temporary memory, and the function compiled with these options."""
    compiled = jax.jit(function, compiler_options=options).lower(*args).compile()
    memory: Any = compiled.memory_analysis()
    seconds = device_seconds(function, compiled, *args, **options)
    return seconds, memory.temp_size_in_bytes / 1e6, compiled


def copy_bandwidth(size: int) -> float:
    """Bytes read plus bytes written per second, by the fastest way to copy this many bytes."""
    x = jax.random.normal(jax.random.key(0), (size // 4,), jnp.float32)
    return 2 * size / min(seconds_per_call(jax.jit(copy), x) for copy in (jnp.copy, jnp.negative))


def matrix_rate(size: int) -> float:
    """Operations per second of XLA's float16 product of two square matrices."""
    a, b = jax.random.normal(jax.random.key(0), (2, size, size), jnp.float16)
    return 2 * size**3 / seconds_per_call(jax.jit(jnp.matmul), a, b)
