"""bfloat16 and float32 as float16 times a power of two, for tensor cores that lack them."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._runtime.batching import Arrays
from voltur._runtime.loader import Library


def is_needed(dtype: DTypeLike, library: Library) -> bool:
    """Whether it goes to the tensor cores as float16 times a power of two."""
    lacking = (jnp.float32,) if _plan.has_bfloat16(library.sm) else (jnp.float32, jnp.bfloat16)
    return dtype in lacking


def amax(x: jax.Array, axis: int | tuple[int, ...] | None = None) -> jax.Array:
    """The largest finite magnitude."""
    size = jnp.abs(x.astype(jnp.float32))
    return jnp.where(size < jnp.inf, size, 0).max(axis)


def scale(bound: jax.Array) -> jax.Array:
    """The power of two that brings a bound to between 2^14 and 2^15."""
    bound = jnp.clip(bound, _plan.MIN_AMAX / 2, _plan.MAX_AMAX / 2)
    bits = jax.lax.bitcast_convert_type(bound, jnp.int32)
    return jax.lax.bitcast_convert_type((bits & 0x7F800000) - (14 << 23), jnp.float32)


def to_fp16(x: jax.Array, axis: int | tuple[int, ...] | None = None) -> tuple[jax.Array, jax.Array]:
    """The float16 and its scale, which the numbers along `axis` share; by default all do."""
    scales = scale(amax(x, axis))
    factors = 1 / (scales if axis is None else jnp.expand_dims(scales, axis))
    return (x * factors).astype(jnp.float16), scales


def restored(product: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """Times two scales. The smaller goes first, so nothing overflows unless the result does."""
    return product * jnp.minimum(first, second) * jnp.maximum(first, second)


def in_spans(library: Library, x: jax.Array, weights: jax.Array) -> Arrays:
    """The first operands of a product with one matrix; see ffi/single_gemm.cc."""
    if not is_needed(x.dtype, library):
        return x, weights, None, None
    (x, row_scales), (weights, scales) = to_fp16(x, 1), to_fp16(weights, 0)
    return x, weights, row_scales, scales
