"""Argument checks that the ops share. Each names the argument, what came and what was expected."""

import math
import operator
from collections.abc import Sequence
from typing import SupportsIndex, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from voltur._runtime import precisions
from voltur._runtime.errors import Unsupported

HALF_DTYPES = ("float16", "bfloat16")
KERNEL_FLOATS = (*HALF_DTYPES, "float32")

Integers = TypeVar("Integers", jax.Array, NDArray[np.int64])


def array(name: str, value: object) -> jax.Array:
    if not isinstance(
        value, jax.Array | np.ndarray | np.generic | bool | int | float | list | tuple
    ):
        raise TypeError(f"{name} is a {type(value).__name__}; expected an array")
    return jnp.asarray(value)


def floating(name: str, value: object) -> jax.Array:
    result = array(name, value)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        raise TypeError(f"{name} has dtype {result.dtype}; expected a floating-point dtype")
    return result


def indices(name: str, value: object, least: int, most: int) -> jax.Array:
    """As int32. Other integer dtypes are clipped first, so that no value wraps round."""

    def clipped(x: Integers) -> Integers:
        limits = jnp.iinfo(x.dtype)  # type: ignore[no-untyped-call]
        return x.clip(max(least, limits.min), min(most, limits.max))

    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        value = clipped(value)  # before JAX narrows it
    result = array(name, value)
    if not jnp.issubdtype(result.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {result.dtype}; expected an integer dtype")
    return result if result.dtype == jnp.int32 else jnp.asarray(clipped(result), jnp.int32)


def like(name: str, value: object, other_name: str, other: jax.Array) -> jax.Array:
    """An array of the other's dtype."""
    result = array(name, value)
    if result.dtype != other.dtype:
        raise TypeError(f"{name} has dtype {result.dtype}; expected {other_name}'s {other.dtype}")
    return result


def shaped(name: str, value: jax.Array, shape: Sequence[int]) -> jax.Array:
    if value.shape != tuple(shape):
        raise ValueError(f"{name} has shape {value.shape}; expected {tuple(shape)}")
    return value


def optional_vector(name: str, value: object, size: int) -> jax.Array | None:
    return None if value is None else shaped(name, floating(name, value), (size,))


def row_mask(name: str, value: object, shape: Sequence[int]) -> jax.Array | None:
    """A boolean or a number for each row."""
    if value is None:
        return None
    mask = shaped(name, array(name, value), shape)
    if jnp.issubdtype(mask.dtype, jnp.integer):
        return mask.astype(jnp.float32)
    return mask if mask.dtype == jnp.bool_ else floating(name, mask)


def count(name: str, value: object, least: int = 1) -> int:
    try:
        result = operator.index(cast(SupportsIndex, value))
    except TypeError:
        raise TypeError(f"{name} is {value!r}; expected an int known at trace time") from None
    if result < least:
        raise ValueError(f"{name} is {result}; expected at least {least}")
    return result


def soft_cap(value: object) -> float:
    """Zero for none."""
    cap = 0.0 if value is None else number("logits_soft_cap", value)
    if value is not None and not 1e-30 < cap < 1e30:
        raise ValueError(f"logits_soft_cap is {cap}; expected None or a number from 1e-30 to 1e30")
    return cap


def widened(dtype: DTypeLike) -> DTypeLike:
    """The dtype of sums. Unlike promote_types, this works where promotion is strict."""
    return np.dtype("float64" if dtype == jnp.float64 else "float32")


def wide(x: jax.Array) -> jax.Array:
    """Ready for a sum. JAX never promotes float8 by itself."""
    return x.astype(widened(x.dtype))


def epsilon(value: object, name: str = "eps") -> float:
    eps = number(name, value)
    if eps < 0:
        raise ValueError(f"{name} is {eps}; expected a number that is not negative")
    return eps


def with_last_axis(name: str, value: object) -> jax.Array:
    result = floating(name, value)
    if result.ndim == 0:
        raise ValueError(f"{name} is a scalar; expected an array with at least one axis")
    return result


def number(name: str, value: object) -> float:
    """A finite number that is known at trace time."""
    try:
        result = float(np.asarray(value).astype(float, casting="same_kind").item())
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} is {value!r}; expected a number known at trace time, so under jit from math "
            "or NumPy"
        ) from None
    if not math.isfinite(result):
        raise ValueError(f"{name} is {result}; expected a finite number")
    return result


def factor(name: str, value: object) -> float | jax.Array:
    """A number that float32 can hold. One that is traced comes back as a scalar array."""
    if not isinstance(value, jax.core.Tracer):
        result = number(name, value)
        if abs(result) > 2.0**127:
            raise ValueError(f"{name} is {result}; expected a magnitude of at most 2^127")
        return result
    traced = array(name, value)
    if traced.size != 1 or jnp.iscomplexobj(traced):
        raise TypeError(f"{name} is {jax.typeof(traced).str_short()}; expected one real number")
    return wide(traced.reshape(()))


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return value


def require_dtype(
    name: str, value: jax.Array | jax.ShapeDtypeStruct | None, dtypes: Sequence[str]
) -> None:
    """For planners: a valid dtype that the kernels lack is never cast down."""
    if value is not None and jnp.dtype(value.dtype).name not in dtypes:
        raise Unsupported(f"{name} is {value.dtype}, and the kernels take {' or '.join(dtypes)}")


def require_tensor_dtype(name: str, value: jax.Array, backward: bool = False) -> None:
    """The same for the tensor cores. The forward pass has settled whether float32 may go there."""
    if value.dtype != jnp.float32:
        require_dtype(name, value, HALF_DTYPES)
    elif not (backward or precisions.takes_float32()):
        raise Unsupported(
            f"{name} is float32, and the kernels take float16 or bfloat16, or float32 at "
            'precision="tensorfloat32"'
        )
