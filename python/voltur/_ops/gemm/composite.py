"""Ops that one kernel runs, and that are also written out in norms and products.

That one description gives the reference, the gradients, and the way for float32 and for widths
that the kernel lacks. The last two run on our norm kernels and the tensor cores.
"""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.gemm.contraction import contract
from voltur._ops.norm import Norm, NormOperands
from voltur._runtime.batching import Arrays, Maybe, present
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, Residuals, Results, Wanted
from voltur._runtime.sharding import varying_alike


def _like(y: jax.Array, *others: jax.Array) -> jax.Array:
    return present(varying_alike((y, *others))[0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _normalise(library: Library, norm: Norm, x: jax.Array) -> jax.Array:
    return _like(norm.forward(library, NormOperands(x))[0], x)


def _normalise_back(library: Library, norm: Norm, x: jax.Array, cotangent: jax.Array) -> Arrays:
    gradients = norm.backward(library, NormOperands(x), (), (cotangent,), {"x"})
    return (_like(present(gradients["x"]), x),)


_normalise.defvjp(lambda library, norm, x: (_normalise(library, norm, x), x), _normalise_back)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(library: Library, dtype: DTypeLike, x: jax.Array, weights: jax.Array) -> jax.Array:
    if x.dtype == jnp.float16:
        weights = weights.astype(x.dtype)
    y = contract(library, "rd,dc->rc", x.reshape(-1, len(weights)), weights, dtype)
    return _like(y.reshape(*x.shape[:-1], -1), x)


def _matmul_back(
    library: Library, dtype: DTypeLike, operands: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> Arrays:
    x, weights = operands
    cotangent = cotangent.astype(x.dtype)
    x_rows, rows = (y.reshape(-1, y.shape[-1]) for y in (x, cotangent))
    gradient = _like(contract(library, "rd,rc->dc", x_rows, rows, weights.dtype), x)
    return _matmul(library, x.dtype, cotangent, weights.T), gradient


_matmul.defvjp(lambda *args: (_matmul(*args), args[2:]), _matmul_back)


@dataclass(frozen=True)
class Layers:
    library: Library | None  # None for the reference

    def normalise(self, x: jax.Array, eps: float) -> jax.Array:
        norm = Norm(eps, center=True)
        if self.library is None:
            return norm.reference(NormOperands(x))[0]
        return _normalise(self.library, norm, x)

    def linear(self, x: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
        """In float32 or wider."""
        wide = checks.widened(x.dtype)
        if self.library is None:
            y = jnp.matmul(x, weights.astype(x.dtype), preferred_element_type=wide)
        else:
            # A gate or a factor may yet bring a sum back into float16's range.
            y = _matmul(
                self.library, wide if x.dtype == jnp.float16 else x.dtype, x, weights
            ).astype(wide)
        return y if bias is None else y + checks.wide(bias)


def finished(
    y: jax.Array, dtype: DTypeLike, mask: Maybe = None, residual: Maybe = None
) -> jax.Array:
    """mask * y + residual."""
    if mask is not None:
        mask = mask[..., None]
        if mask.dtype == jnp.bool_:
            y = jnp.where(mask, y, 0)
        else:  # a zero hides inf and NaN too, yet keeps its own gradient
            hidden = jax.lax.stop_gradient(jnp.where(jnp.isfinite(y), y, 0))
            y = jnp.where(mask != 0, y, hidden) * checks.wide(mask)
    return (y if residual is None else y + checks.wide(residual)).astype(dtype)


Operands = TypeVar("Operands", bound=NamedTuple)


class Composite(abc.ABC, Generic[Operands, Results]):
    """The first operand is x. An op that normalises it has an `eps`."""

    with_residuals: ClassVar[None] = None

    @abc.abstractmethod
    def composed(self, layers: Layers, operands: Operands) -> Results: ...

    @abc.abstractmethod
    def launch(self, operands: Operands, sm: int) -> _plan.Launch | None:
        """The fused kernel's, or None if it lacks these widths."""

    @abc.abstractmethod
    def fused(self, library: Library, operands: Operands) -> Results: ...

    def norms(self, operands: Operands) -> Sequence[tuple[int, int]]:
        """For each norm in `composed`, the width of its rows and the bytes of an element."""
        x = operands[0]
        return [] if getattr(self, "eps", None) is None else [(x.shape[-1], x.dtype.itemsize)]

    def _fused_launch(self, operands: Operands, sm: int) -> _plan.Launch | None:
        return None if operands[0].dtype == jnp.float32 else self.launch(operands, sm)

    def reference(self, operands: Operands) -> Results:
        return self.composed(Layers(None), operands)

    def plan(self, operands: Operands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        x = operands[0]
        checks.require_tensor_dtype("x", x, backward)
        for operand in operands:
            checks.require_dtype("an operand", operand, ("bool", *checks.KERNEL_FLOATS))
        launch = None if backward else self._fused_launch(operands, sm)
        if launch is not None:
            return [launch]
        rows = x.size // x.shape[-1]
        if rows > _plan.MAX_AXIS:
            raise ValueError(
                f"the number of rows is {rows}; the kernels take 1 to {_plan.MAX_AXIS}"
            )
        return [_plan.norm(rows, *norm, backward) for norm in self.norms(operands)]

    def forward(self, library: Library, operands: Operands) -> Results:
        if self._fused_launch(operands, library.sm) is None:
            return self.composed(Layers(library), operands)
        return self.fused(library, operands)

    def backward(
        self,
        library: Library,
        operands: Operands,
        residuals: Residuals,
        cotangents: Results,
        wanted: Wanted,
    ) -> Gradients:
        def varied(chosen: dict[str, jax.Array]) -> Results:
            return self.composed(Layers(library), operands._replace(**chosen))

        chosen = {name: x for name, x in operands._asdict().items() if name in wanted}
        gradients: Gradients = jax.vjp(varied, chosen)[1](cotangents)[0]
        return gradients
