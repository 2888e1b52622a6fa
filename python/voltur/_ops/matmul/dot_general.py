"""`lax.dot_general` on the tensor cores of a V100 and a T4."""

import functools
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.matmul import primitive, routes
from voltur._ops.matmul.lowering import Choice
from voltur._ops.matmul.problem import DimensionNumbers
from voltur._runtime import devices, dispatch


def _choose(name: str | None, route: routes.Route | None = None) -> Choice | None:
    """None leaves the matmul to XLA."""
    if name is None and (devices.compute_capability() or 0) >= 80:
        return None  # which needs no library, and no warning
    library = dispatch.choose("dot_general", name)
    if library is None or _plan.has_bfloat16(library.sm):
        return None
    return Choice(library, name is not None, route)


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.dot_general`, with bfloat16 and float32 on the tensor cores as on an A100.

    bfloat16 is as exact as native bfloat16, and float32 as exact as TF32. XLA keeps a matmul that
    is too small to gain, one at `precision="highest"`, and those of other dtypes.

    Args:
        lhs, rhs, dimension_numbers, precision, preferred_element_type, out_sharding: As in JAX.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".
    """
    stock = functools.partial(
        jax.lax.dot_general,
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    choose = functools.partial(_choose, dispatch.requested(implementation))
    operands = checks.array("lhs", lhs), checks.array("rhs", rhs)
    return primitive.with_our_matmuls(stock, choose, *operands)


def dot_general_by_route(
    lhs: jax.Array,
    rhs: jax.Array,
    dimension_numbers: DimensionNumbers,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    route: routes.Route,
    implementation: str | None = None,
) -> jax.Array:
    """The same by one route, gradients too, so that small problems can check its kernels."""
    stock = functools.partial(
        jax.lax.dot_general,
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=preferred_element_type,
    )
    choose = functools.partial(_choose, dispatch.requested(implementation), route)
    return primitive.with_our_matmuls(stock, choose, lhs, rhs)
