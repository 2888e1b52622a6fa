"""What the benchmark times."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur._testing import oracle
from voltur._testing.tape import PyTree

Call = tuple[Callable[..., PyTree], tuple[PyTree, ...]]

# The peer that computes as XLA does on a V100 and a T4, and the options that it compiles with.
LEGACY = "legacy XLA"
COMPILER_OPTIONS = {LEGACY: {"xla_gpu_enable_triton_gemm": False}}


@dataclass
class Problem:
    function: Callable[..., PyTree]  # which also takes `implementation`
    args: tuple[PyTree, ...]
    # Each peer's ways of doing the same work. The fastest counts.
    peers: dict[str, list[Call]]
    operations: float
    # The error of a result, on a sample that float64 on the CPU can afford.
    error: Callable[[PyTree], float]
    # Other calls of ours, which each library is held against. They too take `implementation`.
    own_peers: dict[str, Call] = field(default_factory=dict)


def normal(seed: int, *shape: int, dtype: DTypeLike) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def trained(function: Callable[..., PyTree], count: int) -> Callable[..., PyTree]:
    """Gives a sum-of-squares loss, and its gradients for the first `count` arguments."""

    def loss(*args: PyTree, **options: object) -> PyTree:
        results = jax.tree.leaves(function(*args, **options))
        return sum(jnp.square(y.astype(jnp.float32)).sum() for y in results)

    return jax.value_and_grad(loss, range(count))


def with_backward(problem: Problem, count: int, work: float) -> Problem:
    """`work` is the operations of both passes over those of the forward one."""
    problem.function = trained(problem.function, count)
    problem.operations *= work
    for calls in problem.peers.values():
        calls[:] = [(trained(function, count), args) for function, args in calls]
    for name, (function, args) in problem.own_peers.items():
        problem.own_peers[name] = trained(function, min(count, len(args))), args
    return problem


def error_of(
    op: str, pick: Callable[[PyTree], PyTree], backward: bool, *args: PyTree, **options: object
) -> Callable[[PyTree], float]:
    """Of the part of the result that these arguments give, or of the first argument's gradient."""

    @cache
    def expected() -> PyTree:
        result, pull_back = oracle.vjp(op, *args, **options)
        return next(iter(pull_back(2 * result).values())) if backward else result

    return lambda output: oracle.relative_error(
        pick(output[1][0] if backward else output), expected()
    )
