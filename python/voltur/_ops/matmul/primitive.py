"""A twin of JAX's `dot_general` primitive that differs only in its lowering.

Its rules trace JAX's own, and put the twin in place of the matmuls that they make. So dtypes,
shardings and derivatives are exactly those of `lax.dot_general`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from voltur._ops.matmul import lowering
from voltur._ops.matmul.lowering import Choice

STOCK = jax.lax.dot_general_p
dot_general_p = Primitive("voltur_dot_general")


def as_ours(equation: Any, choose: Callable[[], Choice | None]) -> Any:
    """Any other equation stays as it is. `choose` runs only for a matmul that suits us."""
    if equation.primitive is not STOCK:
        return equation
    lhs, rhs, result = (x.aval for x in (*equation.invars, *equation.outvars))
    suits = lowering.suits(lhs, rhs, result, equation.params["precision"])
    choice = choose() if suits else None
    if choice is None:
        return equation
    return equation.replace(primitive=dot_general_p, params=dict(equation.params, choice=choice))


def with_our_matmuls(
    function: Callable[..., jax.Array], choose: Callable[[], Choice | None], *args: Any
) -> jax.Array:
    """Calls a function that has no jit or loop in it."""
    traced = jax.make_jaxpr(function)(*args)
    jaxpr = traced.jaxpr.replace(eqns=[as_ours(x, choose) for x in traced.jaxpr.eqns])
    result: jax.Array = jax.core.eval_jaxpr(jaxpr, traced.consts, *args)[0]
    return result


@functools.partial(jax.jit, static_argnums=2)
def _eagerly(lhs: jax.Array, rhs: jax.Array, params: Sequence[tuple[str, Any]]) -> Any:
    return dot_general_p.bind(lhs, rhs, **dict(params))


# The jit only keeps the trace, for the next layer of the same shape.
@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5), inline=True)
def _gradient(
    cotangent: jax.Array,
    known: jax.Array,
    unknown: Any,
    is_left: bool,
    choice: Choice,
    params: Sequence[tuple[str, Any]],
) -> jax.Array:
    """`unknown` is the type of the operand whose gradient this is."""

    def pull_back(cotangent: jax.Array, known: jax.Array) -> Any:
        def linear(x: jax.Array) -> Any:
            return STOCK.bind(*((x, known) if is_left else (known, x)), **dict(params))

        return jax.linear_transpose(linear, unknown)(cotangent)[0]

    return with_our_matmuls(pull_back, lambda: choice, cotangent, known)


def _transpose(cotangent: Any, lhs: Any, rhs: Any, *, choice: Choice, **params: Any) -> list[Any]:
    is_left = ad.is_undefined_primal(lhs)
    unknown, known = (lhs, rhs) if is_left else (rhs, lhs)
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    gradient = _gradient(cotangent, known, unknown.aval, is_left, choice, tuple(params.items()))
    return [gradient, None] if is_left else [None, gradient]


def _batch(
    args: Sequence[jax.Array], axes: Sequence[int | None], *, choice: Choice, **params: Any
) -> tuple[jax.Array, int]:
    mapped = jax.vmap(functools.partial(STOCK.bind, **params), tuple(axes))
    return with_our_matmuls(mapped, lambda: choice, *args), 0


def _lower(platform: str | None, context: Any, *args: Any, choice: Choice, **params: Any) -> Any:
    # A process with a GPU may still place a computation on the CPU.
    function = (
        functools.partial(lowering.routed, choice, context.avals_out[0], **params)
        if choice.is_named or platform == choice.library.platform
        else functools.partial(STOCK.bind, **params)
    )
    return mlir.lower_fun(function, multiple_results=False)(context, *args)


dot_general_p.def_impl(lambda lhs, rhs, **params: _eagerly(lhs, rhs, tuple(params.items())))
dot_general_p.def_effectful_abstract_eval(
    lambda *avals, choice, **params: STOCK.abstract_eval(*avals, **params)
)
ad.defjvp(
    dot_general_p,
    lambda tangent, lhs, rhs, **params: dot_general_p.bind(tangent, rhs, **params),
    lambda tangent, lhs, rhs, **params: dot_general_p.bind(lhs, tangent, **params),
)
ad.primitive_transposes[dot_general_p] = _transpose
batching.primitive_batchers[dot_general_p] = _batch
# As custom_partitioning does, which the lowering uses. JAX has no public way to say so.
prim_requires_devices_during_lowering.add(dot_general_p)
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(dot_general_p, functools.partial(_lower, _platform), platform=_platform)
