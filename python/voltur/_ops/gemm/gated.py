"""The gated dual projection."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from voltur import _plan
from voltur._ops.common import checks, padding, scaling
from voltur._ops.gemm.composite import Composite, Layers
from voltur._ops.gemm.contraction import contract
from voltur._runtime import call, precisions
from voltur._runtime.batching import Arrays, Maybe, present
from voltur._runtime.ffi import Spec, call_handler
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, OpAxes, Residuals, Wanted
from voltur._runtime.sharding import row_axes

# In the order of Activation in ffi/cuda/gemm/gemm.h.
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "swish": jax.nn.swish,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
}


class GatedOperands(NamedTuple):
    x: jax.Array
    wp: jax.Array
    bp: Maybe
    wg: jax.Array
    bg: Maybe
    mask: Maybe


@dataclass(frozen=True)
class GatedProjection(Composite[GatedOperands, tuple[jax.Array, ...]]):
    """The result is a tuple of `parts` arrays."""

    name: ClassVar[str] = "gated_dual_proj"
    activation: str
    parts: int
    channel_major: bool

    def composed(self, layers: Layers, operands: GatedOperands) -> tuple[jax.Array, ...]:
        x, wp, bp, wg, bg, mask = operands
        y = layers.linear(x, wp, bp) * ACTIVATIONS[self.activation](layers.linear(x, wg, bg))
        if mask is not None:
            y *= mask[..., None].astype(y.dtype)
        parts = jnp.split(y.astype(x.dtype), self.parts, axis=-1)
        return tuple(jnp.moveaxis(part, -1, 0) if self.channel_major else part for part in parts)

    def axes(self, operands: GatedOperands) -> OpAxes:
        rows, channels = row_axes(operands.x.ndim - 1), "channels" if self.parts == 1 else None
        result = (channels, *rows) if self.channel_major else (*rows, channels)
        weights, bias = (None, channels), (channels,)
        layers = {"wp": weights, "bp": bias, "wg": weights, "bg": bias}
        return {"x": (*rows, None), **layers, "mask": rows}, [result] * self.parts

    def launch(self, operands: GatedOperands, sm: int, backward: bool = False) -> _plan.Launch:
        depth, channels = operands.wp.shape
        return _plan.gated(sm, operands.x.size // depth, depth, channels, backward)

    def plan(self, operands: GatedOperands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        x, _, bp, _, bg, mask = operands
        checks.require_tensor_dtype("x", x, backward)
        for name, operand in {"bp": bp, "bg": bg, "mask": mask}.items():
            checks.require_dtype(name, operand, ("bool", *checks.KERNEL_FLOATS))
        return [self.launch(operands, sm, backward)]

    def _call(
        self, library: Library, handler: str, operands: Arrays, results: Sequence[Spec | None]
    ) -> Arrays:
        return call_handler(
            library,
            handler,
            operands,
            results,
            activation=list(ACTIVATIONS).index(self.activation),
            channel_major=self.channel_major,
        )

    def fused(self, library: Library, operands: GatedOperands) -> tuple[jax.Array, ...]:
        given, width = operands.x, operands.wp.shape[1] // self.parts
        stored = _stored(operands)

        def shape(*rows: int) -> tuple[int, ...]:
            return (width, *rows) if self.channel_major else (*rows, width)

        parts = self._call(
            library,
            "gated_dual_proj",
            _with_scales(library, stored),
            ((shape(len(stored.x)), given.dtype),) * self.parts,
        )
        return tuple(present(part).reshape(shape(*given.shape[:-1])) for part in parts)

    def backward(
        self,
        library: Library,
        operands: GatedOperands,
        residuals: Residuals,
        cotangents: tuple[jax.Array, ...],
        wanted: Wanted,
    ) -> Gradients:
        if operands.x.dtype == jnp.float32:
            return super().backward(library, operands, residuals, cotangents, wanted)
        cotangent = jnp.concatenate(
            [jnp.moveaxis(y, 0, -1) if self.channel_major else y for y in cotangents], -1
        )
        gradients = self._through_matmuls(library, operands, cotangent, wanted)
        if "mask" in wanted:
            plain = dataclasses.replace(self, parts=1, channel_major=False)
            (unmasked,) = plain.forward(library, operands._replace(mask=None))
            gradients["mask"] = (unmasked.astype(jnp.float32) * cotangent).sum(-1)
        return {
            name: gradients[name].astype(x.dtype).reshape(x.shape)
            for name, x in operands._asdict().items()
            if name in wanted
        }

    def _through_matmuls(
        self, library: Library, operands: GatedOperands, cotangent: jax.Array, wanted: Wanted
    ) -> dict[str, jax.Array]:
        """All gradients but the mask's. XLA drops the matmuls that go unused."""
        x, wp, bp, wg, bg, mask = _stored(operands)
        (rows, depth), channels, width = x.shape, cotangent.shape[-1], wp.shape[1]
        cotangent = padding.pad_last_axis(cotangent.reshape(rows, channels), width)
        bp, bg = jax.tree.map(lambda b: padding.pad_last_axis(b, width), (bp, bg))
        partial_sums = _plan.gated_partial_sums(library.sm, rows, depth, width)
        both, sums = self._call(
            library,
            "gated_dual_proj_backward",
            (*_with_scales(library, GatedOperands(x, wp, bp, wg, bg, mask)), cotangent),
            (
                ((rows, 2 * width), x.dtype),
                ((partial_sums, 2 * width), "float32")
                if "bp" in wanted or "bg" in wanted
                else None,
            ),
        )
        products, weights = present(both), jnp.concatenate([wp, wg], 1)
        dx = contract(library, "rc,dc->rd", products, weights, x.dtype)
        dw = contract(library, "rd,rc->dc", x, products, jnp.float32)
        dwp, dwg = (y[:, :channels] for y in jnp.split(dw, 2, 1))
        gradients = {"x": dx, "wp": dwp, "wg": dwg}
        if sums is not None:
            gradients["bp"], gradients["bg"] = sums.sum(0).reshape(2, width)[:, :channels]
        return gradients


def _stored(operands: GatedOperands) -> GatedOperands:
    """As the handlers take them."""
    x, wp, bp, wg, bg, mask = operands
    wp, wg = (padding.pad_last_axis(w, _plan.stored_channels(w.shape[1])) for w in (wp, wg))
    return GatedOperands(
        x.reshape(-1, x.shape[-1]), wp, bp, wg, bg, None if mask is None else mask.reshape(-1)
    )


def _with_scales(library: Library, stored: GatedOperands) -> Arrays:
    """The same, then the scales of x's rows and of the weights' channels if they are rescaled."""
    x, wp, bp, wg, bg, mask = stored
    row_scales = weight_scales = None
    if scaling.is_needed(x.dtype, library):
        if not _plan.rescales_rows(x.shape[1]):
            x, row_scales = scaling.to_fp16(x, axis=1)
        (wp, wg), weight_scales = scaling.to_fp16(jnp.stack([wp, wg]), axis=1)
    return x, wp, bp, wg, bg, mask, row_scales, weight_scales


@precisions.from_keyword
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
    precision: jax.lax.PrecisionLike = None,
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
        precision: "tensorfloat32" lets float32 use the tensor cores.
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
    mask = checks.row_mask("mask", mask, x.shape[:-1])
    if split and channels % 2:
        raise ValueError(f"wp has {channels} channels; expected an even number with split=True")
    op = GatedProjection(
        checks.one_of("activation", activation, tuple(ACTIVATIONS)),
        2 if split else 1,
        bool(channel_major),
    )
    parts = call.run(op, implementation, GatedOperands(x, wp, bp, wg, bg, mask))
    return parts if split else parts[0]
