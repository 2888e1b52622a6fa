"""The ops' own matmuls, on the tensor cores in both passes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.matmul import calls
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, OpAxes, Residuals, Wanted


def for_cublas(*operands: jax.Array) -> tuple[jax.Array, ...]:
    """Or XLA would hand cuBLAS a slice where it lies, even at an address that cuBLAS refuses."""
    whole: tuple[jax.Array, ...] = jax.lax.optimization_barrier(operands)
    return whole


def _by_xla(equation: str, a: jax.Array, b: jax.Array, dtype: DTypeLike) -> jax.Array:
    """cuBLAS writes only float32 or the operands' dtype, and XLA may have no other way."""
    written = a.dtype if a.dtype == dtype else jnp.float32
    y = jnp.einsum(equation, *for_cublas(a, b), precision="default", preferred_element_type=written)
    return y.astype(dtype)


def contract(
    library: Library, equation: str, a: jax.Array, b: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """An einsum in which each letter stands in at least two of the three terms."""
    if a.dtype == b.dtype == jnp.float16:
        return _by_xla(equation, a, b, dtype)
    if _plan.has_bfloat16(library.sm):
        common = jnp.bfloat16 if jnp.bfloat16 in (a.dtype, b.dtype) else jnp.float32
        return _by_xla(equation, a.astype(common), b.astype(common), dtype)

    first, second, result = re.split(",|->", equation)
    if next((letter for letter in result if (letter in first) != (letter in second)), "") in second:
        first, second, a, b = second, first, b, a  # which may save a transpose
    both = [letter for letter in first if letter in second]
    batch = [letter for letter in result if letter in both]

    def axes(letters: Sequence[str]) -> tuple[list[int], list[int]]:
        return list(map(first.index, letters)), list(map(second.index, letters))

    numbers = axes([letter for letter in both if letter not in result]), axes(batch)
    order = [*batch, *(letter for letter in first + second if letter not in both)]
    return calls.matmul(library, a, b, numbers, dtype).transpose(list(map(order.index, result)))


class Factors(NamedTuple):
    """Of one dtype."""

    a: jax.Array
    b: jax.Array


@dataclass(frozen=True)
class Contraction:
    """Each letter stands in at least two of the three terms."""

    name: ClassVar[str] = "contraction"
    with_residuals: ClassVar[None] = None
    first: str
    second: str
    result: str
    widens: bool = False  # a long sum of float16 gives float32

    def _dtype(self, x: jax.Array) -> DTypeLike:
        return jnp.float32 if self.widens and x.dtype == jnp.float16 else x.dtype

    @property
    def equation(self) -> str:
        return f"{self.first},{self.second}->{self.result}"

    def reference(self, operands: Factors) -> tuple[jax.Array]:
        a, b = operands
        return (jnp.einsum(self.equation, a, b, preferred_element_type=self._dtype(a)),)

    def axes(self, operands: Factors) -> OpAxes:
        return {"a": tuple(self.first), "b": tuple(self.second)}, [tuple(self.result)]

    def plan(self, operands: Factors, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        checks.require_tensor_dtype("x", operands.a, backward)
        return []

    def forward(self, library: Library, operands: Factors) -> tuple[jax.Array]:
        a, b = operands
        return (contract(library, self.equation, a, b, self._dtype(a)),)

    def backward(
        self,
        library: Library,
        operands: Factors,
        residuals: Residuals,
        cotangents: tuple[jax.Array],
        wanted: Wanted,
    ) -> Gradients:
        (a, b), (cotangent,) = operands, cotangents
        return {
            "a": contract(
                library, f"{self.result},{self.second}->{self.first}", cotangent, b, a.dtype
            ),
            "b": contract(
                library, f"{self.first},{self.result}->{self.second}", a, cotangent, b.dtype
            ),
        }
