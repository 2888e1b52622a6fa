"""The three kernels of a triangle multiplication or an attention module, one after the other.

On a V100 or a T4, a bfloat16 array between two kernels needs a pass that finds its scales and
converts it. But a normalised row bounds what a layer makes of it, so the scales can come from the
weights alone, and go into them. The array is then written as float16, and needs no pass.
Cotangents have no such bound, so derivatives stay in bfloat16.
"""

import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from voltur._ops.attention.packed import PackedAttention, PackedOperands
from voltur._ops.common import scaling
from voltur._ops.gemm import packing
from voltur._ops.gemm.contraction import Contraction, Factors
from voltur._ops.gemm.packing import Layer
from voltur._ops.gemm.resident_a import (
    Linear,
    LinearOperands,
    TriangleInput,
    TriangleInputOperands,
    TriangleOutput,
    TriangleOutputOperands,
)
from voltur._runtime import call, derivatives, dispatch
from voltur._runtime.batching import Maybe, present

LEAST_LOGIT_SCALE = 2.0**-80  # the kernels multiply -inf by it

Operands = TypeVar("Operands", bound=NamedTuple, contravariant=True)


class Pipeline(Protocol[Operands]):
    """The first operand is x, and the layers have their norms folded in."""

    @property
    def implementation(self) -> str | None: ...

    def __call__(self, operands: Operands, in_fp16: bool) -> jax.Array: ...


def gains_from_fp16(op: str, implementation: str | None, dtype: Any) -> bool:
    if dtype != jnp.bfloat16:
        return False
    library = dispatch.choose(op, dispatch.requested(implementation))
    return library is not None and scaling.is_needed(dtype, library)


def run(op: str, pipeline: Pipeline[Operands], operands: Operands) -> jax.Array:
    leaves, structure = jax.tree.flatten(operands)
    is_empty = any(y.size == 0 for y in leaves)
    if is_empty or not gains_from_fp16(op, pipeline.implementation, operands[0].dtype):
        return pipeline(operands, False)
    context = contextvars.copy_context()  # JAX may ask for the derivative after the call

    def in_bfloat16(leaves: Sequence[jax.Array]) -> jax.Array:
        return context.copy().run(pipeline, jax.tree.unflatten(structure, leaves), False)

    @jax.custom_jvp
    def in_fp16(*leaves: jax.Array) -> jax.Array:
        with call.usual_promotion():
            return pipeline(jax.tree.unflatten(structure, leaves), True)

    in_fp16.defjvp(lambda *pair: derivatives.jvp(in_bfloat16, *pair), symbolic_zeros=True)
    return in_fp16(*leaves)


class MultiplicationOperands(NamedTuple):
    x: jax.Array  # [N, N, depth]
    mask: Maybe
    live: Maybe  # the pairs that get an update
    values: Layer
    gates: Layer
    output: Layer
    output_gates: Layer


@dataclass(frozen=True)
class TriangleMultiplication:
    outgoing: bool
    eps: float
    add_input: bool
    implementation: str | None

    def __call__(self, operands: MultiplicationOperands, in_fp16: bool) -> jax.Array:
        x, mask, live, values, gates, output, output_gates = operands
        name, product_scales = self.implementation, None
        if in_fp16:
            bound = packing.bound(values)
            if mask is not None and mask.dtype != jnp.bool_:
                largest = scaling.amax(mask)
                bound *= jnp.where(largest > 0, largest, 1)
            scales = scaling.scale(bound)
            values, product_scales = (
                packing.divided(values, scales),
                jnp.multiply(*jnp.split(scales, 2)),
            )
        first = TriangleInput(self.eps, jnp.float16 if in_fp16 else None)
        sides = call.run(first, name, TriangleInputOperands(x, *values, *gates, mask))
        terms = ("cik", "cjk") if self.outgoing else ("ckj", "cki")
        (product,) = call.run(Contraction(*terms, "cij", widens=True), name, Factors(*sides))
        last = TriangleOutputOperands(x, product, *output, *output_gates, live, product_scales)
        return call.run(TriangleOutput(self.eps, self.add_input), name, last)[0]


class AttentionOperands(NamedTuple):
    x: jax.Array  # [X, Y, depth]
    needed: Maybe  # the rows that are projected
    visible: Maybe  # as keys
    live: Maybe  # those that get an update
    projection: Layer  # to queries, keys, values and optionally gates
    bias_projection: Layer | None
    bias: Maybe  # if x does not give it
    wo: jax.Array  # [heads, dim, width]
    bo: Maybe


@dataclass(frozen=True)
class SelfAttention:
    slots: int  # of the projection
    column: bool
    transposes_bias: bool
    trim: bool
    eps: float
    add_input: bool
    implementation: str | None

    def __call__(self, operands: AttentionOperands, in_fp16: bool) -> jax.Array:
        x, needed, visible, live, projection, bias_projection, bias, wo, bo = operands
        (heads, dim, _), name, logit_scale = wo.shape, self.implementation, None
        wo = jax.lax.collapse(wo, 0, 2)
        if in_fp16:
            scales = scaling.scale(packing.bound(projection))
            queries, keys, values, *gates = jnp.split(scales, self.slots)
            # The channels of a logit must share a scale. A gate may overflow: its sigmoid holds.
            shared = jnp.maximum((queries * keys).max(), LEAST_LOGIT_SCALE)
            scales = jnp.concatenate([shared / keys, keys, values, *map(jnp.ones_like, gates)])
            projection, wo = packing.divided(projection, scales), wo * values[:, None]
            logit_scale = shared.reshape(1, 1, 1, 1)
        side_w, side_b = bias_projection or (None, None)
        first = LinearOperands(x, *projection, side_w, side_b, needed)
        packed, _, own = call.run(
            Linear(self.eps, dtype=jnp.float16 if in_fp16 else None), name, first
        )
        if own is not None:
            bias = own.swapaxes(1, 2) if self.column and self.transposes_bias else own
        packed = present(packed).reshape(*x.shape[:2], self.slots, heads, dim)
        keys_mask = visible.T if self.column and visible is not None else visible
        attention = PackedAttention(max(dim, 1) ** -0.5, self.column, self.trim)
        y = call.run(attention, name, PackedOperands(packed, bias, keys_mask, None, logit_scale))[0]
        residual = x if self.add_input else None
        last = LinearOperands(jax.lax.collapse(y, 2), wo, bo, mask=live, residual=residual)
        return present(call.run(Linear(None, dtype=x.dtype if in_fp16 else None), name, last)[0])
