"""The two matmuls of the outer product mean, for many MSA rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from voltur import _plan
from voltur._ops.common import scaling
from voltur._ops.gemm.contraction import Contraction, Factors, contract
from voltur._runtime.batching import present
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, OpAxes, Residuals, Wanted

# a is the MSA row, b and d are residues, c and e their channels, and f is the result's channel.
OUTER = Contraction("abc", "aed", "bced")
PROJECTION = Contraction("bced", "bcef", "bdf")


def _per_residue(weights: jax.Array, outer: jax.Array) -> jax.Array:
    """As a batch of matmuls, the projection reads the outer products where they lie."""
    return jnp.broadcast_to(weights, (len(outer), *weights.shape))


def _in_fp16(
    x: jax.Array, residue_axis: int, largest: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """float16 up to `largest`, and what it is multiplied by: for each residue, and each channel."""
    channel_axis = 3 - residue_axis
    channels = scaling.scale(scaling.amax(x, (0, residue_axis))) * (_plan.FP16_AMAX / 2)
    x = x / jnp.expand_dims(channels, (0, residue_axis))
    residues = scaling.scale(scaling.amax(x, (0, channel_axis))) * (_plan.FP16_AMAX / largest)
    x = x / jnp.expand_dims(residues, (0, channel_axis))
    return x.astype(jnp.float16), residues, channels


class OuterOperands(NamedTuple):
    left: jax.Array  # [a, b, c]
    right: jax.Array  # [a, e, d]
    weights: jax.Array  # [c, e, f], all of one dtype


@dataclass(frozen=True)
class OuterSums:
    name: ClassVar[str] = "outer_product_mean"
    with_residuals: ClassVar[None] = None

    def reference(self, operands: OuterOperands) -> tuple[jax.Array]:
        (outer,) = OUTER.reference(Factors(operands.left, operands.right))
        return PROJECTION.reference(Factors(outer, _per_residue(operands.weights, outer)))

    def axes(self, operands: OuterOperands) -> OpAxes:
        return {"left": tuple("abc"), "right": tuple("aed"), "weights": tuple("cef")}, [
            tuple("bdf")
        ]

    def plan(self, operands: OuterOperands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        return OUTER.plan(Factors(operands.left, operands.right), sm, backward)

    def forward(self, library: Library, operands: OuterOperands) -> tuple[jax.Array]:
        left, right, weights = operands
        if left.dtype == jnp.float32:
            (outer,) = OUTER.forward(library, Factors(left, right))
            return (contract(library, "bced,cef->bdf", outer, weights, left.dtype),)
        if not scaling.is_needed(left.dtype, library):
            return self.reference(operands)
        # The outer products are the largest array by far. Sides this small keep them within
        # float16, so that they need no pass of their own.
        largest = 2.0 ** math.floor(math.log2(_plan.FP16_AMAX / len(left)) / 2)
        left, rows, left_channels = _in_fp16(left, 1, largest)
        right, columns, right_channels = _in_fp16(right, 2, largest)
        fp16, scales = scaling.to_fp16(
            scaling.restored(weights, left_channels[:, None, None], right_channels[:, None]), (0, 1)
        )
        (outer,) = OUTER.reference(Factors(left, right))
        sums = jnp.einsum(
            "bced,bcef->bdf", outer, _per_residue(fp16, outer), preferred_element_type="float32"
        )
        pairs = (rows[:, None] * columns)[..., None]
        return (scaling.restored(sums, pairs, scales).astype(weights.dtype),)

    def backward(
        self,
        library: Library,
        operands: OuterOperands,
        residuals: Residuals,
        cotangents: tuple[jax.Array],
        wanted: Wanted,
    ) -> Gradients:
        sides = Factors(operands.left, operands.right)
        (outer,) = OUTER.forward(library, sides)
        second = PROJECTION.backward(
            library,
            Factors(outer, _per_residue(operands.weights, outer)),
            (),
            cotangents,
            Factors._fields,
        )
        first = OUTER.backward(library, sides, (), (present(second["a"]),), Factors._fields)
        return {"left": first["a"], "right": first["b"], "weights": present(second["b"]).sum(0)}
