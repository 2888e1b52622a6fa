"""Layer norm and RMS norm over the last axis."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from voltur import _call, _plan
from voltur._call import Operands
from voltur._loader import Library
from voltur._ops import checks


@dataclass(frozen=True)
class Norm:
    """Operands: x, scale and offset."""

    eps: float
    center: bool

    @property
    def name(self) -> str:
        return "layer_norm" if self.center else "rms_norm"

    def reference(self, operands: Operands) -> jax.Array:
        x, scale, offset = operands
        y: jax.Array = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.center:
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.eps)
        if scale is not None:
            y *= scale
        if offset is not None:
            y += offset
        return y.astype(x.dtype)

    def plan(self, operands: Operands, sm: int) -> _plan.Launch:
        for name, operand in zip(("x", "scale", "offset"), operands, strict=True):
            checks.require_dtype(name, operand, checks.KERNEL_FLOATS)
        x = operands[0]
        return _plan.norm(x.size // x.shape[-1], x.shape[-1], x.dtype.itemsize)

    def kernel(self, operands: Operands, library: Library) -> jax.Array:
        x = operands[0]
        rows = x.reshape(-1, x.shape[-1])
        (output,) = _call.call_handler(
            library,
            "norm",
            (rows, *jax.tree.map(lambda p: p.astype(jnp.float32), operands[1:])),
            [jax.ShapeDtypeStruct(rows.shape, x.dtype)],
            eps=np.float32(self.eps),
            center=self.center,
        )
        return output.reshape(x.shape)


def _norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    offset: ArrayLike | None,
    eps: float,
    center: bool,
    implementation: str | None,
) -> jax.Array:
    x = checks.with_last_axis("x", x)
    scale = checks.optional_vector("scale", scale, x.shape[-1])
    offset = checks.optional_vector("offset", offset, x.shape[-1])
    eps = checks.number("eps", eps)
    if eps < 0:
        raise ValueError(f"eps is {eps}; expected a number that is not negative")
    output: jax.Array = _call.run(Norm(eps, center), implementation, (x, scale, offset))
    return output


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    implementation: str | None = None,
) -> jax.Array:
    """(x - mean) / sqrt(variance + eps) * scale + offset over the last axis, in x's dtype."""
    return _norm(x, scale, offset, eps, True, implementation)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    implementation: str | None = None,
) -> jax.Array:
    """x / sqrt(mean(x^2) + eps) * scale over the last axis, in x's dtype."""
    return _norm(x, scale, None, eps, False, implementation)
