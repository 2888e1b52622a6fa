"""The outer product mean's update, for few MSA rows."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from voltur import _plan
from voltur._ops.common import checks, padding, scaling
from voltur._ops.gemm.composite import Composite, Layers, finished
from voltur._runtime.batching import Maybe
from voltur._runtime.ffi import call_handler
from voltur._runtime.loader import Library
from voltur._runtime.op import OpAxes


class UpdateOperands(NamedTuple):
    x: jax.Array  # [B, K]
    w: jax.Array  # [K, D, F]
    bias: Maybe  # [F]
    factors: jax.Array  # float32 [B, D]
    residual: Maybe  # [B, D, F]


@dataclass(frozen=True)
class OuterUpdate(Composite[UpdateOperands, tuple[jax.Array]]):
    """factors * (x w + bias) + residual."""

    name: ClassVar[str] = "opm_update"

    def composed(self, layers: Layers, operands: UpdateOperands) -> tuple[jax.Array]:
        x, w, bias, factors, residual = operands
        y = layers.linear(x, jax.lax.collapse(w, 1), None).reshape(len(x), *w.shape[1:])
        y = y if bias is None else y + checks.wide(bias)
        return (finished(y, x.dtype, factors, residual),)

    def axes(self, operands: UpdateOperands) -> OpAxes:
        result = ("rows", "spans", None)
        product = {"x": ("rows", None), "w": (None, "spans", None)}
        return {**product, "factors": result[:2], "residual": result}, [result]

    def launch(self, operands: UpdateOperands, sm: int) -> _plan.Launch:
        x, w = operands.x, operands.w
        span = _plan.single_span(sm)
        return _plan.single(sm, len(x), len(w), w.shape[1] * -(-w.shape[2] // span) * span)

    def fused(self, library: Library, operands: UpdateOperands) -> tuple[jax.Array]:
        x, w, bias, factors, residual = operands
        dtype, width = x.dtype, w.shape[2]
        w, bias, residual = jax.tree.map(
            lambda y: padding.pad_to_multiple(y, -1, _plan.single_span(library.sm)),
            (w, bias, residual),
        )
        if bias is not None:
            bias = jnp.tile(bias.astype(jnp.float32), (w.shape[1], 1))
        (output,) = call_handler(
            library,
            "outer_update",
            (*scaling.in_spans(library, x, w), bias, factors.T, residual),
            (((len(x), *w.shape[1:]), dtype),),
        )
        return (output[..., :width],)
