"""The matmul with quantised weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from voltur import _plan
from voltur._ops.common import checks, scaling
from voltur._ops.gemm.contraction import contract
from voltur._ops.quantized.weights import QuantizedWeights, checked, in_groups
from voltur._runtime import call, sharding
from voltur._runtime.ffi import call_handler
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, OpAxes, Residuals, Wanted

# The kernel converts the weights again for each 8 or 16 rows. By the cards' sustained rates, one
# float16 copy for XLA's matmul costs less from about here on.
MOST_KERNEL_ROWS = 128


class Operands(NamedTuple):
    x: jax.Array
    packed: jax.Array
    scales: jax.Array
    zero_points: jax.Array


@dataclass(frozen=True)
class QuantizedMatmul:
    name: ClassVar[str] = "quantized_matmul"
    with_residuals: ClassVar[None] = None
    bits: int
    group_size: int | None

    def _weights(self, operands: Operands) -> QuantizedWeights:
        return QuantizedWeights(*operands[1:], operands.x.shape[-1], self.bits, self.group_size)

    def _in_fp16(self, operands: Operands) -> tuple[jax.Array, jax.Array]:
        """The weights, and each column's scale."""
        columns = scaling.scale(255 * scaling.amax(operands.scales, 0))
        relative = operands._replace(scales=operands.scales / columns)
        return self._weights(relative).dequantize(jnp.float16), columns

    def reference(self, operands: Operands) -> tuple[jax.Array]:
        x = checks.wide(operands.x)
        y = jnp.matmul(x, self._weights(operands).dequantize(x.dtype), precision="highest")
        return (y.astype(operands.x.dtype),)

    def axes(self, operands: Operands) -> OpAxes:
        rows = sharding.row_axes(operands.x.ndim - 1)
        stored = dict.fromkeys(Operands._fields[1:], (None, "columns"))
        return {"x": (*rows, None), **stored}, [(*rows, "columns")]

    def _launches(self, operands: Operands, sm: int) -> Sequence[_plan.Launch]:
        """None if the weights are to be dequantised."""
        *rows, depth = operands.x.shape
        problem = _plan.Matmul(1, math.prod(rows), depth, operands.packed.shape[1])
        try:
            return [problem.quantized(sm, self.bits)] if math.prod(rows) <= MOST_KERNEL_ROWS else []
        except ValueError:
            return []

    def plan(self, operands: Operands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        checks.require_dtype("x", operands.x, checks.HALF_DTYPES)
        return self._launches(operands, sm)

    def forward(self, library: Library, operands: Operands) -> tuple[jax.Array]:
        x, dtype = operands.x.reshape(-1, operands.x.shape[-1]), operands.x.dtype
        x, rows = (x, None) if dtype == jnp.float16 else scaling.to_fp16(x, 1)
        if self._launches(operands, library.sm):
            (y,) = call_handler(
                *(library, "quantized_matmul", (x, rows, *operands[1:])),
                [((len(x), operands.packed.shape[1]), dtype)],
                bits=self.bits,
                group_size=self.group_size or 0,
            )
        else:
            weights, columns = self._in_fp16(operands)
            y = contract(library, "mk,kn->mn", x, weights, jnp.float32)
            y = y * columns if rows is None else scaling.restored(y, rows[:, None], columns)
        return (y.astype(dtype).reshape(*operands.x.shape[:-1], -1),)

    def backward(
        self,
        library: Library,
        operands: Operands,
        residuals: Residuals,
        cotangents: tuple[jax.Array],
        wanted: Wanted,
    ) -> Gradients:
        x, cotangent = (y.reshape(-1, y.shape[-1]) for y in (operands.x, *cotangents))
        weights, columns = self._in_fp16(operands)
        # Relative to the largest, so that the cotangent stays within float32's range.
        largest = columns.max()
        scaled, rows = scaling.to_fp16(checks.wide(cotangent) * (columns / largest), 1)
        sums = contract(library, "mn,kn->mk", scaled, weights, jnp.float32)
        by_x = scaling.restored(sums, rows[:, None], largest).astype(x.dtype)
        gradients = {"x": by_x.reshape(operands.x.shape)}
        if "scales" in wanted:
            steps = self._weights(operands._replace(scales=jnp.ones_like(operands.scales)))
            terms = contract(library, "mk,mn->kn", x, cotangent, jnp.float32) * steps.dequantize()
            gradients["scales"] = in_groups(terms, self.group_size).sum(1)
        return gradients


def quantized_matmul(
    x: ArrayLike, w: QuantizedWeights, *, implementation: str | None = None
) -> jax.Array:
    """`x @ w.dequantize()` with float32 sums, in x's dtype. It has a gradient by x and the scales.

    Args:
        x: [..., rows of w], in float16 or bfloat16.
        w: One matrix from `quantize` or `QuantizedWeights.from_integers`.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".
    """
    x, w = checks.with_last_axis("x", x), checked(w)
    if len(w.shape) != 2 or x.shape[-1] != w.rows:
        raise ValueError(f"w has shape {w.shape}; expected [{x.shape[-1]}, columns] for this x")
    operands = Operands(x, w.packed, w.scales, w.zero_points)
    return call.run(QuantizedMatmul(w.bits, w.group_size), implementation, operands)[0]
