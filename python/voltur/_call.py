"""The way from an op to its handler, and the JAX transforms that every op gets on it."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from voltur import _dispatch, _plan
from voltur._loader import Library

Operands = tuple[Any, ...]  # arrays, and None for those that are absent


class Op(Protocol):
    """An op's static arguments, hashable, and its two ways of running on validated operands."""

    @property
    def name(self) -> str: ...

    def reference(self, operands: Operands) -> Any: ...

    def plan(self, operands: Operands, sm: int) -> _plan.Launch:
        """Raises Unsupported or ValueError if the kernels cannot take these operands."""

    def kernel(self, operands: Operands, library: Library) -> Any: ...


def run(op: Op, implementation: str | None, operands: Operands) -> Any:
    name = _dispatch.requested(implementation)
    if any(x is not None and x.size == 0 for x in operands):
        _dispatch.choose(op.name, name)
        return _reference(op, operands)  # which has nothing to compute
    library = _dispatch.choose(op.name, name, functools.partial(op.plan, operands))
    if library is None:
        return _reference(op, operands)
    return _kernel(op, library, name, operands)


@functools.partial(jax.jit, static_argnums=0)
def _reference(op: Op, operands: Operands) -> Any:
    return op.reference(operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _kernel(op: Op, library: Library, name: str | None, operands: Operands) -> Any:
    @jax.custom_jvp
    def call(operands: Operands) -> Any:
        kernel = functools.partial(op.kernel, library=library)
        if name is not None:
            return kernel(operands)
        # A process with a GPU may still place a computation on the CPU.
        return jax.lax.platform_dependent(operands, cuda=kernel, default=op.reference)

    @call.defjvp
    def differentiate(primals: tuple[Operands], tangents: tuple[Operands]) -> Any:
        reason = 'the kernels have no derivative; implementation="xla" has'
        _dispatch.fall_back(op.name, name, reason)
        return jax.jvp(op.reference, primals, tangents)

    return call(operands)


def call_handler(
    library: Library,
    handler: str,
    operands: Operands,
    results: Sequence[jax.ShapeDtypeStruct],
    **attributes: Any,
) -> list[jax.Array]:
    """Calls a handler. Its arrays have a leading group axis, which is added here to carry vmap."""

    @jax.custom_batching.custom_vmap
    def call(*grouped: Any) -> list[jax.Array]:
        groups = max(x.shape[0] for x in grouped if x is not None)
        types = [jax.ShapeDtypeStruct((groups, *r.shape), r.dtype) for r in results]
        arrays = [jnp.zeros((0,), jnp.float32) if x is None else x for x in grouped]
        return list(jax.ffi.ffi_call(library.target(handler), types)(*arrays, **attributes))

    @call.def_vmap
    def fold(size: int, mapped: Sequence[Any], *grouped: Any) -> tuple[list[jax.Array], list[bool]]:
        stacked = jax.tree.map(lambda x, has: x if has else x[None], grouped, tuple(mapped))
        groups = max(x.shape[1] for x in stacked if x is not None)

        def merge(x: jax.Array) -> jax.Array:
            if x.shape[:2] == (1, 1):
                return x[0]  # shared by all, and read with a stride of zero
            rest = x.shape[2:]
            return jnp.broadcast_to(x, (size, groups, *rest)).reshape(size * groups, *rest)

        if size == 0:
            outputs = [jnp.zeros((0, *r.shape), r.dtype) for r in results]
        else:
            outputs = call(*jax.tree.map(merge, stacked))
        return [y.reshape(size, groups, *y.shape[1:]) for y in outputs], [True] * len(outputs)

    return [y[0] for y in call(*jax.tree.map(lambda x: x[None], operands))]
