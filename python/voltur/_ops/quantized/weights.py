"""The stored form of quantised weights, version 1. docs/serving.md states it."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from voltur._ops.common import checks
from voltur._runtime import call

BITS, GROUP_SIZES = (4, 8), (None, 32, 64, 128)


def _checked_format(bits: object, group_size: object) -> tuple[int, int | None]:
    size = None if group_size is None else checks.count("group_size", group_size)
    if (width := checks.count("bits", bits)) not in BITS:
        raise ValueError(f"bits is {bits}; expected 4 or 8")
    if size not in GROUP_SIZES:
        raise ValueError(f"group_size is {group_size}; expected None, 32, 64 or 128")
    return width, size


def in_groups(x: jax.Array, size: int | None) -> jax.Array:
    """[..., rows, columns] as [..., groups, size, columns], padded with zeros."""
    *leading, rows, columns = x.shape
    size = size or rows
    x = jnp.pad(x, [(0, 0)] * len(leading) + [(0, -rows % size), (0, 0)])
    return x.reshape(*leading, -(-rows // size), size, columns)


def _in_rows(x: jax.Array, rows: int) -> jax.Array:
    """The opposite."""
    return jax.lax.collapse(x, x.ndim - 3, x.ndim - 1)[..., :rows, :]


def _matrices(name: str, x: jax.Array) -> jax.Array:
    if x.ndim < 2 or x.shape[-2] == 0:
        raise ValueError(f"{name} has shape {x.shape}; expected [..., rows, columns], with rows")
    return x


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizedWeights:
    """A matrix [rows, columns] whose weights are (integer - zero point) * scale.

    It is a pytree of its three arrays. They may have the same further axes in front, for `scan`
    or `vmap` to take off.

    Attributes:
        packed: int32 [ceil(rows * bits / 32), columns]. A word holds the unsigned integers of
            32 / bits consecutive rows, the first in its lowest bits.
        scales: float32 [groups, columns].
        zero_points: uint8 [groups, columns].
        rows: The depth of the matmul.
        bits: 4 or 8.
        group_size: The rows in a group: 32, 64, 128, or None for all. The last may be short.
    """

    packed: jax.Array
    scales: jax.Array
    zero_points: jax.Array
    rows: int = field(metadata={"static": True})
    bits: int = field(metadata={"static": True})
    group_size: int | None = field(metadata={"static": True})

    @classmethod
    def from_integers(
        cls,
        integers: ArrayLike,
        scales: ArrayLike,
        zero_points: ArrayLike,
        *,
        bits: int,
        group_size: int | None = None,
    ) -> "QuantizedWeights":
        """From the unpacked parts of a GPTQ or AWQ checkpoint.

        Args:
            integers: [..., rows, columns], from 0 to 2^bits - 1.
            scales: [..., groups, columns].
            zero_points: Integers of that shape, from 0 to 255.

        Values out of range raise ValueError. Under `jit` they are clipped.
        """
        bits, group_size = _checked_format(bits, group_size)

        def within(name: str, value: object, most: int) -> jax.Array:
            x = checks.indices(name, value, -1, most + 1)
            if not isinstance(x, jax.core.Tracer) and ((x < 0) | (x > most)).any():
                raise ValueError(f"{name} has a value outside 0 to {most}")
            return jnp.clip(x, 0, most)

        values = _matrices("integers", within("integers", integers, 2**bits - 1))
        with call.usual_promotion():
            words = (in_groups(values, 32 // bits) << _shifts(bits)).sum(-2, jnp.int32)
        scales = checks.floating("scales", scales).astype(jnp.float32)
        zero_points = within("zero_points", zero_points, 255).astype(jnp.uint8)
        return checked(cls(words, scales, zero_points, values.shape[-2], bits, group_size))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-2], self.rows, self.packed.shape[-1])

    @call.usual_promotion()
    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The weights, [..., rows, columns]."""
        w = checked(self)
        integers = _in_rows(w.packed[..., None, :] >> _shifts(w.bits) & (2**w.bits - 1), w.rows)
        steps = in_groups(integers, w.group_size) - w.zero_points[..., None, :]
        weights = steps.astype(checks.widened(dtype)) * w.scales[..., None, :]
        return _in_rows(weights, w.rows).astype(dtype)


def _shifts(bits: int) -> jax.Array:
    return jnp.asarray(np.arange(0, 32, bits, dtype=np.int32)[:, None])


def checked(w: object) -> QuantizedWeights:
    """With JAX arrays that agree with its format."""
    if not isinstance(w, QuantizedWeights):
        raise TypeError(f"w is a {type(w).__name__}; expected what voltur.quantize gives")
    (bits, group_size), rows = _checked_format(w.bits, w.group_size), checks.count("rows", w.rows)
    *leading, _, columns = _matrices("packed", checks.array("packed", w.packed)).shape

    def part(name: str, dtype: str, count: int) -> jax.Array:
        x = checks.array(name, getattr(w, name))
        if x.dtype != dtype:
            raise TypeError(f"{name} has dtype {x.dtype}; expected {dtype}")
        return checks.shaped(name, x, (*leading, count, columns))

    groups = -(-rows // (group_size or rows))
    return QuantizedWeights(
        part("packed", "int32", -(-rows * bits // 32)),
        part("scales", "float32", groups),
        part("zero_points", "uint8", groups),
        *(rows, bits, group_size),
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _nearest(weights: jax.Array, bits: int, group_size: int | None) -> QuantizedWeights:
    x, most = in_groups(weights.astype(jnp.float32), group_size), 2**bits - 1
    low, high = (jnp.asarray(end(x, -2, keepdims=True, initial=0)) for end in (jnp.min, jnp.max))
    scales = jnp.where(jnp.isfinite(x).all(-2, keepdims=True), high / most - low / most, jnp.nan)
    divisor = jnp.where(scales > 0, scales, 1)
    zero_points = jnp.round(-low / divisor)
    integers = _in_rows(jnp.round(x / divisor) + zero_points, weights.shape[-2])
    return QuantizedWeights.from_integers(
        integers.astype(jnp.int32),
        scales[..., 0, :],
        zero_points[..., 0, :].astype(jnp.int32),
        bits=bits,
        group_size=group_size,
    )


def quantize(weights: ArrayLike, bits: int = 8, group_size: int | None = None) -> QuantizedWeights:
    """Rounds each weight to the nearest of 2^bits even steps, which span its group and zero.

    A group with an inf or a NaN gets a scale of NaN.

    Args:
        weights: [..., rows, columns], as in `x @ weights`.
        bits: 8 or 4.
        group_size: The rows that share a scale and a zero point: 32, 64, 128, or None for all.
    """
    x = _matrices("weights", checks.floating("weights", weights))
    quantized: QuantizedWeights = _nearest(x, *_checked_format(bits, group_size))
    return quantized
