"""The gated dual projection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from voltur import _call, _plan
from voltur._call import Operands
from voltur._loader import Library
from voltur._ops import checks

# In the order of Activation in ffi/cuda/projection/projection.h.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "swish": jax.nn.swish,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
}


@dataclass(frozen=True)
class GatedProjection:
    """Operands: x, wp, bp, wg, bg and mask. The result is a tuple of `parts` arrays."""

    name: ClassVar[str] = "gated_dual_proj"
    activation: str
    parts: int
    channel_major: bool

    def reference(self, operands: Operands) -> tuple[jax.Array, ...]:
        x, wp, bp, wg, bg, mask = operands
        wide = jnp.promote_types(x.dtype, jnp.float32)

        def project(weights: jax.Array, bias: jax.Array | None) -> jax.Array:
            y = jnp.matmul(x, weights, preferred_element_type=wide)
            return y if bias is None else y + bias

        y = project(wp, bp) * ACTIVATIONS[self.activation](project(wg, bg))
        if mask is not None:
            y *= mask[..., None]
        parts = jnp.split(y.astype(x.dtype), self.parts, axis=-1)
        return tuple(jnp.moveaxis(part, -1, 0) if self.channel_major else part for part in parts)

    def plan(self, operands: Operands, sm: int) -> _plan.Launch:
        x, wp, bp, _, bg, mask = operands
        checks.require_dtype("x", x, ["float16"])
        for name, operand in {"bp": bp, "bg": bg, "mask": mask}.items():
            checks.require_dtype(name, operand, ("bool", *checks.KERNEL_FLOATS))
        return _plan.gated(sm, x.size // x.shape[-1], *wp.shape)

    def kernel(self, operands: Operands, library: Library) -> tuple[jax.Array, ...]:
        x, wp, bp, wg, bg, mask = operands
        rows, width = x.reshape(-1, x.shape[-1]), wp.shape[1] // self.parts
        wp, wg = (checks.pad_last_axis(w, _plan.stored_channels(w.shape[1])) for w in (wp, wg))

        def shape(*row_axes: int) -> tuple[int, ...]:
            return (width, *row_axes) if self.channel_major else (*row_axes, width)

        parts = _call.call_handler(
            library,
            "gated_dual_proj",
            (rows, wp, bp, wg, bg, None if mask is None else mask.reshape(-1)),
            [jax.ShapeDtypeStruct(shape(len(rows)), x.dtype)] * self.parts,
            activation=np.int32(list(ACTIVATIONS).index(self.activation)),
            channel_major=self.channel_major,
        )
        return tuple(part.reshape(shape(*x.shape[:-1])) for part in parts)


def gated_dual_proj(
    x: ArrayLike,
    wp: ArrayLike,
    bp: ArrayLike | None,
    wg: ArrayLike,
    bg: ArrayLike | None,
    mask: ArrayLike | None = None,
    *,
    activation: str = "sigmoid",
    split: bool = False,
    channel_major: bool = False,
    implementation: str | None = None,
) -> Any:
    """mask * (x wp + bp) * activation(x wg + bg).

    Args:
        x: [..., depth].
        wp, wg: [depth, channels], in x's dtype.
        bp, bg: [channels], or None.
        mask: [...], a boolean or a number for each row of x, or None.
        activation: "sigmoid", "swish", "gelu" (the tanh form, as jax.nn.gelu) or "relu".
        split: Give the two halves of the channels as two arrays.
        channel_major: Put the channel axis first.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".

    Returns:
        [..., channels] or [channels, ...] in x's dtype; with `split`, a pair of half as many.
    """
    x = checks.with_last_axis("x", x)
    wp = checks.like("wp", wp, "x", x)
    if wp.ndim != 2 or wp.shape[0] != x.shape[-1]:
        raise ValueError(f"wp has shape {wp.shape}; expected ({x.shape[-1]}, channels) to match x")
    wg = checks.shaped("wg", checks.like("wg", wg, "x", x), wp.shape)
    channels = wp.shape[1]
    bp = checks.optional_vector("bp", bp, channels)
    bg = checks.optional_vector("bg", bg, channels)
    if mask is not None:
        mask = checks.shaped("mask", checks.array("mask", mask), x.shape[:-1])
        if jnp.issubdtype(mask.dtype, jnp.integer):
            mask = mask.astype(jnp.float32)
        elif mask.dtype != jnp.bool_:
            mask = checks.floating("mask", mask)
    if split and channels % 2:
        raise ValueError(f"wp has {channels} channels; expected an even number with split=True")
    op = GatedProjection(
        checks.one_of("activation", activation, tuple(ACTIVATIONS)),
        2 if split else 1,
        bool(channel_major),
    )
    parts = _call.run(op, implementation, (x, wp, bp, wg, bg, mask))
    return parts if split else parts[0]
