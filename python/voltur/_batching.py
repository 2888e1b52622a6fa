"""vmap as one launch. A grouped array leads with an axis of instances, size 1 if they share it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from voltur._loader import Library

Arrays = tuple[Any, ...]  # None stands for one that is absent
Function = Callable[[Arrays], Arrays]


def is_floating(x: Any) -> bool:
    return x is not None and bool(jnp.issubdtype(x.dtype, jnp.floating))


def _groups(arrays: Arrays, axis: int = 0) -> int:
    return int(max(x.shape[axis] for x in arrays if x is not None))


def _repeat(x: jax.Array, size: int, axis: int) -> jax.Array:
    """Widens an axis of size 1. broadcast_to would lose an explicit sharding."""
    if x.shape[axis] == size:
        return x
    return jax.vmap(lambda: x.squeeze(axis), out_axes=axis, axis_size=size)()


def grouped(function: Function) -> Function:
    """Makes a function of grouped arrays one of plain arrays, whose vmap adds to the groups."""

    @jax.custom_batching.custom_vmap
    def call(arrays: Arrays) -> Arrays:
        return function(arrays)

    @call.def_vmap
    def fold(size: int, mapped: Sequence[Any], arrays: Arrays) -> tuple[Arrays, Any]:
        stacked = jax.tree.map(lambda x, has: x if has else x[None], arrays, mapped[0])
        groups = _groups(stacked, 1)

        def merge(x: jax.Array) -> jax.Array:
            if x.shape[:2] == (1, 1):
                return x[0]  # shared by all, and read with a stride of zero
            return _repeat(_repeat(x, size, 0), groups, 1).reshape(size * groups, *x.shape[2:])

        if size == 0:
            results = jax.tree.map(
                lambda y: jnp.zeros((0, *y.shape), y.dtype), jax.eval_shape(call, one(stacked))
            )
        else:
            results = jax.tree.map(
                lambda y: y.reshape(size, groups, *y.shape[1:]), call(jax.tree.map(merge, stacked))
            )
        return results, jax.tree.map(lambda _: True, results)

    def one(stacked: Arrays) -> Arrays:
        return tuple(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), stacked))

    def plain(arrays: Arrays) -> Arrays:
        return tuple(jax.tree.map(lambda y: y[0], call(jax.tree.map(lambda x: x[None], arrays))))

    return plain


def per_group(function: Function) -> Function:
    """The opposite: makes a function of plain arrays one of grouped arrays."""

    def mapped(arrays: Arrays) -> Arrays:
        axes = jax.tree.map(lambda x: None if len(x) == 1 else 0, arrays)
        squeezed = jax.tree.map(lambda x: x[0] if len(x) == 1 else x, arrays)
        if _groups(arrays) == 1:
            return tuple(jax.tree.map(lambda y: y[None], function(squeezed)))
        return tuple(jax.vmap(function, (axes,))(squeezed))

    return mapped


def call_handler(
    library: Library,
    handler: str,
    operands: Arrays,
    results: Arrays,
    aliases: Any = None,
    **attributes: float,
) -> Arrays:
    """Calls a handler. `results` holds a (shape, dtype) for each, or None if it is not wanted.

    `aliases` maps the operands that are updated in place to their results.
    """
    numbers = {name: np.float64(value) for name, value in attributes.items()}

    def call(operands: Arrays) -> Arrays:
        absent = jnp.zeros((0,), jnp.float32)
        types = [
            jax.ShapeDtypeStruct((_groups(operands), *r[0]), r[1]) if r else absent for r in results
        ]
        arrays = [absent if x is None else x for x in operands]
        shapes = [kind.shape for kind in types]
        # XLA copies across a reshape, so these merge the groups into their first axis.
        for operand, result in (aliases or {}).items():
            merged = jax.lax.collapse(_repeat(arrays[operand], _groups(operands), 0), 0, 2)
            arrays[operand], types[result] = (
                merged,
                jax.ShapeDtypeStruct(merged.shape, merged.dtype),
            )
        target = jax.ffi.ffi_call(library.target(handler), types, input_output_aliases=aliases)
        outputs = map(jnp.reshape, target(*arrays, **numbers), shapes)
        return tuple(y if r else None for y, r in zip(outputs, results, strict=True))

    return grouped(call)(tuple(operands))
