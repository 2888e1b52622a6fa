"""What a `dot_general` becomes in the compiled program: ours on each device's shard, or XLA's."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp

from voltur._ops.matmul import calls, routes
from voltur._ops.matmul.problem import DimensionNumbers, Problem, free_axes
from voltur._runtime import call, precisions, sharding
from voltur._runtime.batching import Arrays, present
from voltur._runtime.loader import Library
from voltur._runtime.sharding import Axes, Split

_FLOATS = {jnp.dtype(name) for name in ("float16", "bfloat16", "float32")}


@dataclass(frozen=True)
class Choice:
    library: Library
    is_named: bool
    route: routes.Route | None = None  # whatever the shape, for checks of the kernels

    def __repr__(self) -> str:
        return self.library.name


def suits(lhs: Any, rhs: Any, result: Any, precision: Any) -> bool:
    """Whether a matmul of these types is one that XLA would keep off an old card's tensor cores,
    and that an A100 would run on its own."""
    return (
        {lhs.dtype, rhs.dtype, result.dtype} <= _FLOATS
        and not lhs.dtype == rhs.dtype == jnp.float16
        and precisions.allows_tf32(precision)
    )


def gains(choice: Choice, lhs: Any, rhs: Any, result: Any, numbers: DimensionNumbers) -> bool:
    if not all(isinstance(size, int) and size for size in (*lhs.shape, *rhs.shape)):
        return False
    problem = Problem.of(lhs, rhs, numbers, result.dtype)
    return choice.route is not None or routes.gains(problem, choice.library.sm)


def _axes(ranks: tuple[int, int], numbers: DimensionNumbers) -> tuple[list[Axes], list[Axes]]:
    """Of the operands, and of the result."""
    operands, result = [], [f"batch{i}" for i in range(len(numbers[1][0]))]
    for side, rank, contracting, batch in zip(("row", "column"), ranks, *numbers, strict=True):
        free = {axis: f"{side}{axis}" for axis in free_axes(rank, contracting, batch)}
        names = {axis: f"depth{i}" for i, axis in enumerate(contracting)}
        names |= dict(zip(batch, result, strict=False)) | free
        operands.append(tuple(names[axis] for axis in range(rank)))
        result += free.values()
    return list(operands), [tuple(result)]


def _ranked(
    sizes: Sequence[int], result_size: int, splits: Sequence[Sequence[Split]]
) -> Iterable[Split]:
    """As XLA chooses: what the operands agree on, then the result, then the larger operand."""
    left, right, *results = splits

    def is_cheap(split: Split) -> bool:
        """Where the result lacks a split, either it or the operands are gathered."""
        gathered = sum(size for size, x in zip(sizes, (left, right), strict=True) if split in x)
        lacks = any((split[0], ()) in result for result in results)
        return not lacks or result_size <= gathered

    agreed = (split for split in left if split in right)
    operands = (left, right) if sizes[0] >= sizes[1] else (right, left)
    return filter(is_cheap, chain(agreed, *results, *operands))


def routed(choice: Choice, result: Any, lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """`params` are those of JAX's primitive, and `result` is the type of its result."""
    library, numbers = choice.library, params["dimension_numbers"]
    if params["precision"] == jax.lax.DotAlgorithmPreset.BF16_BF16_F32:
        lhs, rhs = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16)
    if not isinstance(params["precision"], tuple):  # XLA refuses these algorithms on old cards
        params |= {"precision": None, "preferred_element_type": result.dtype}

    @call.usual_promotion()
    def on_one_device(operands: Arrays) -> Arrays:
        lhs, rhs = map(present, operands)
        if gains(choice, lhs, rhs, result, numbers):
            return (calls.matmul(library, lhs, rhs, numbers, result.dtype, choice.route),)
        return (jax.lax.dot_general_p.bind(lhs, rhs, **params | {"out_sharding": None}),)

    if not gains(choice, lhs, rhs, result, numbers):
        plain: jax.Array = jax.lax.dot_general_p.bind(lhs, rhs, **params)
        return plain

    axes = _axes((lhs.ndim, rhs.ndim), numbers)
    ranking = functools.partial(_ranked, (lhs.size, rhs.size), result.size)
    (y,) = sharding.partitioned(on_one_device, *axes, library, ranking, [result])((lhs, rhs))
    return present(sharding.sharded_as(y, result))
