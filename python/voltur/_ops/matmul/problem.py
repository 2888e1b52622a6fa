"""Any `dot_general` as a batch of matmuls whose operands the kernels read in place."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from voltur import _plan

AxisPair = tuple[Sequence[int], Sequence[int]]  # of the left operand, and of the right
DimensionNumbers = tuple[AxisPair, AxisPair]  # the contracting axes, and the batch axes
Shaped = jax.Array | jax.ShapeDtypeStruct


def free_axes(rank: int, contracting: Sequence[int], batch: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in (*contracting, *batch)]


@dataclass(frozen=True)
class Layout:
    """An operand as MatmulOperand in ffi/cuda/matmul/matmul.h takes it."""

    shape: tuple[int, int, int, int]  # [outer batch, rows, inner batch, depth], unless transposed
    transposed: bool
    permutation: tuple[int, ...] | None  # that XLA must apply first
    dtype: np.dtype[np.generic]

    @classmethod
    def of(cls, x: Shaped, contracting: Sequence[int], batch: Sequence[int]) -> "Layout":
        def size(axes: Sequence[int]) -> int:
            return math.prod(x.shape[axis] for axis in axes)

        # float32 holds float16, and the kernels are built for no third dtype.
        dtype = np.dtype(jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32)
        free = free_axes(len(x.shape), contracting, batch)
        for transposed in (False, True):
            lines, along = (contracting, free) if transposed else (free, contracting)
            for split in range(len(batch), -1, -1):
                groups = batch[:split], lines, batch[split:], along
                order = [axis for group in groups for axis in group if x.shape[axis] != 1]
                outer, count, inner, length = map(size, groups)
                if order == sorted(order) and inner * length <= _plan.MAX_AXIS:
                    return cls((outer, count, inner, length), transposed, None, dtype)
        shape = size(batch), size(free), 1, size(contracting)
        return cls(shape, False, (*batch, *free, *contracting), dtype)

    @property
    def rows(self) -> int:
        return self.shape[3 if self.transposed else 1]

    @property
    def depth(self) -> int:
        return self.shape[1 if self.transposed else 3]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def arranged(self, x: jax.Array) -> jax.Array:
        x = x if self.permutation is None else x.transpose(self.permutation)
        return x.astype(self.dtype).reshape(self.shape)


class Problem(NamedTuple):
    """The result is [batch, the left operand's rows, the right one's]."""

    left: Layout
    right: Layout
    dtype: np.dtype[np.generic]  # that the kernels write

    @classmethod
    def of(cls, lhs: Shaped, rhs: Shaped, numbers: DimensionNumbers, dtype: DTypeLike) -> "Problem":
        # The sum may take its axes in any order, so it takes that of the larger operand.
        larger = math.prod(rhs.shape) > math.prod(lhs.shape)
        pairs = sorted(zip(*numbers[0], strict=True), key=lambda pair: pair[larger])
        left, right = (
            Layout.of(x, [pair[side] for pair in pairs], numbers[1][side])
            for side, x in enumerate((lhs, rhs))
        )
        return cls(left, right, np.dtype(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32))

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, rows, depth and columns."""
        outer, _, inner, _ = self.left.shape
        return outer * inner, self.left.rows, self.left.depth, self.right.rows

    @property
    def mirrored(self) -> "Problem":
        """Its result is this one's transpose."""
        return Problem(self.right, self.left, self.dtype)

    @property
    def plan(self) -> _plan.Matmul:
        return _plan.Matmul(*self.sizes)


def result_shape(lhs: Shaped, rhs: Shaped, numbers: DimensionNumbers) -> tuple[int, ...]:
    free = (
        x.shape[axis]
        for x, *axes in zip((lhs, rhs), *numbers, strict=True)
        for axis in free_axes(len(x.shape), *axes)
    )
    return (*(lhs.shape[axis] for axis in numbers[1][0]), *free)
