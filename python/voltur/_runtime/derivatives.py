"""Derivatives of functions whose kernels give only a gradient.

`custom_vjp` would forbid all others. Here a tangent is a linear primitive instead: transposed, as
under `grad`, it runs the backward kernels, and evaluated it runs the reference.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from voltur._runtime.batching import Arrays, Function, is_floating
from voltur._runtime.errors import Unsupported

_Leaves = Sequence[Any]


@dataclass(frozen=True, eq=False)
class Linear:
    """A map from tangents to tangents. Each function first takes the arrays that it depends on."""

    apply: Callable[[_Leaves, _Leaves], _Leaves]
    transpose: Callable[[_Leaves, _Leaves], _Leaves]  # None stands for zeros
    zeros: Callable[[_Leaves, _Leaves], _Leaves]  # like the results, without tracing `apply`

    def __repr__(self) -> str:
        return "linear"

    def __call__(self, fixed: _Leaves, tangents: _Leaves) -> _Leaves:
        types = tuple(jax.make_jaxpr(self.zeros)(fixed, tangents).out_avals)
        return list(_tangent_p.bind(*fixed, *tangents, linear=self, count=len(fixed), types=types))


def _apply(*args: Any, linear: Linear, count: int, types: object) -> _Leaves:
    return list(linear.apply(args[:count], args[count:]))


def _transpose(
    cotangents: _Leaves, *args: Any, linear: Linear, count: int, types: object
) -> _Leaves:
    if all(isinstance(y, ad.Zero) for y in cotangents):
        return [None] * len(args)
    gradients = linear.transpose(args[:count], list(map(ad.instantiate_zeros, cotangents)))
    pairs = zip(args[count:], gradients, strict=True)
    return [None] * count + [y if ad.is_undefined_primal(x) else None for x, y in pairs]


def _batch(
    args: _Leaves, axes: Sequence[int | None], linear: Linear, count: int, types: _Leaves
) -> tuple[_Leaves, Sequence[int]]:
    fixed_axes, tangent_axes = tuple(axes[:count]), tuple(axes[count:])
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)

    def mapped(function: Callable[[_Leaves, _Leaves], _Leaves], second: Any) -> Any:
        each = jax.vmap(function, (fixed_axes, second), axis_size=size)
        return lambda fixed, rest: each(tuple(fixed), tuple(rest))

    def transpose(fixed: _Leaves, cotangents: _Leaves) -> _Leaves:
        pairs = zip(mapped(linear.transpose, 0)(fixed, cotangents), tangent_axes, strict=True)
        return [
            y if y is None else y.sum(0) if axis is None else jax.numpy.moveaxis(y, 0, axis)
            for y, axis in pairs
        ]

    whole = Linear(
        mapped(linear.apply, tangent_axes), transpose, mapped(linear.zeros, tangent_axes)
    )
    return whole(args[:count], args[count:]), [0] * len(types)


def varied(tangents: _Leaves) -> list[int]:
    """The indices of those that are not known to be zero."""
    return [
        i
        for i, x in enumerate(tangents)
        if not isinstance(x, SymbolicZero | ad.Zero) and is_floating(x)
    ]


def partial_jvp(
    function: Callable[[Any], Any], arrays: _Leaves, indices: Sequence[int], tangents: _Leaves
) -> tuple[Any, Any]:
    """Only the arrays at these indices have tangents."""

    def of_varied(*own: jax.Array) -> Any:
        changed = dict(zip(indices, own, strict=True))
        return function(tuple(changed.get(i, x) for i, x in enumerate(arrays)))

    return jax.jvp(of_varied, [arrays[i] for i in indices], list(tangents))


def jvp(function: Callable[[Any], Any], arrays: _Leaves, tangents: _Leaves) -> tuple[Any, Any]:
    """`jax.jvp` for tangents that may be symbolic zeros."""
    indices = varied(tangents)
    return partial_jvp(function, arrays, indices, [tangents[i] for i in indices])


_tangent_p = Primitive("voltur_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_abstract_eval(lambda *_, linear, count, types: types)
_tangent_p.def_impl(_apply)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_apply, multiple_results=True))
batching.primitive_batchers[_tangent_p] = _batch
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = lambda args, tangents, **params: jvp(
    lambda args: _apply(*args, **params), args, tangents
)


def with_tangents_of(reference: Function, kernel: Function, arrays: Arrays) -> Arrays:
    """Runs kernels that only a second derivative differentiates.

    These are primitives because the first derivative of a scan drops the rule of a `custom_jvp`.
    """
    operands, given = jax.tree.flatten(arrays)
    results, found = jax.tree.flatten(kernel(jax.tree.map(_frozen_p.bind, arrays)))

    def source(operands: _Leaves) -> _Leaves:
        return jax.tree.leaves(reference(jax.tree.unflatten(given, operands)))

    joined = _joined_p.bind(*results, *operands, source=source, count=len(results))
    return tuple(jax.tree.unflatten(found, joined))


def _batch_joined(
    args: _Leaves, axes: Sequence[int | None], source: Callable[[_Leaves], _Leaves], count: int
) -> tuple[_Leaves, Sequence[int]]:
    results = jax.vmap(lambda *args: args[:count], tuple(axes))(*args)

    def mapped(operands: _Leaves) -> _Leaves:
        return list(jax.vmap(source, (tuple(axes[count:]),))(tuple(operands)))

    return _joined_p.bind(*results, *args[count:], source=mapped, count=count), [0] * count


def _jvp_joined(
    args: _Leaves, tangents: _Leaves, source: Callable[[_Leaves], _Leaves], count: int
) -> tuple[_Leaves, _Leaves]:
    results = _joined_p.bind(*args, source=source, count=count)
    return results, jvp(source, args[count:], tangents[count:])[1]


# An identity whose tangent is zero.
_frozen_p = Primitive("voltur_frozen")
_frozen_p.def_abstract_eval(lambda x: x)
_frozen_p.def_impl(lambda x: x)
mlir.register_lowering(_frozen_p, lambda context, x: [x])
batching.primitive_batchers[_frozen_p] = lambda args, axes: (_frozen_p.bind(*args), *axes)
ad.primitive_jvps[_frozen_p] = lambda args, _: (
    _frozen_p.bind(*args),
    ad.Zero(jax.typeof(*args).to_tangent_aval()),
)

# Gives its first `count` operands, with the tangents that `source` has on the others.
_joined_p = Primitive("voltur_joined")
_joined_p.multiple_results = True
_joined_p.def_abstract_eval(lambda *args, source, count: args[:count])
_joined_p.def_impl(lambda *args, source, count: args[:count])
mlir.register_lowering(_joined_p, lambda context, *args, source, count: args[:count])
batching.primitive_batchers[_joined_p] = _batch_joined
ad.primitive_jvps[_joined_p] = _jvp_joined


def constant(op: str, arrays: Arrays) -> Arrays:
    def refuse(*_: object) -> NoReturn:
        raise Unsupported(
            f"{op} is for inference, and has no derivatives. To train, use dot_product_attention."
        )

    guard = jax.custom_jvp(lambda arrays: arrays)
    guard.defjvp(refuse)
    return tuple(guard(arrays))
