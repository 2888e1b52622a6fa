"""A matmul on one device, by each route; see ffi/matmul.cc."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._ops.common import scaling
from voltur._ops.matmul import routes
from voltur._ops.matmul.problem import DimensionNumbers, Layout, Problem, result_shape
from voltur._runtime import devices
from voltur._runtime.ffi import call_handler
from voltur._runtime.loader import Library

BY_AMAX, BY_NORM, PACKED = range(3)  # as Scaling in ffi/cuda/matmul/matmul.h


class _Calls:
    """Each route gives [batch, rows, columns], with any padding after the last two."""

    def __init__(self, library: Library, problem: Problem, lhs: jax.Array, rhs: jax.Array) -> None:
        self.library, self.problem = library, problem
        self.left, self.right = problem.left.arranged(lhs), problem.right.arranged(rhs)
        self.batch, self.rows, _, columns = problem.sizes
        self.columns = _plan.stored_channels(columns)

    def _call(
        self, handler: str, more: Sequence[jax.Array], shape: Sequence[int], dtype: DTypeLike
    ) -> jax.Array:
        return call_handler(
            *(self.library, handler, (self.left, self.right, *more), [(shape, dtype)]),
            {4: 0} if handler == "matmul_mend" else None,
            left_transposed=self.problem.left.transposed,
            right_transposed=self.problem.right.transposed,
        )[0]

    def _in_fp16(self, x: jax.Array, layout: Layout, how: int) -> tuple[jax.Array, ...]:
        """[batch, rows, depth], and a RowScale for each row."""
        steps = (_plan.WARP_N, _plan.BLOCK_K) if how == PACKED else (8, 8)
        rows, depth = (
            -(-size // step) * step
            for size, step in zip((layout.rows, layout.depth), steps, strict=True)
        )
        results = [((self.batch, rows, depth), "float16"), ((self.batch, rows), "int32")]
        return call_handler(
            self.library, "matmul_scale", (x,), results, transposed=layout.transposed, scaling=how
        )

    def scaled(self) -> jax.Array:
        is_wide = self.problem.dtype == jnp.float32
        how = BY_AMAX if is_wide else BY_NORM
        left, rows = self._in_fp16(self.left, self.problem.left, how)
        right, columns = self._in_fp16(self.right, self.problem.right, how)
        # Or XLA would merge the matmuls of one operand, and then copy each part of the result.
        left, right = jax.lax.optimization_barrier((left, right))
        product = jax.lax.dot_general(
            *(left, right, (((2,), (2,)), ((0,), (0,))), jax.lax.Precision.DEFAULT),
            preferred_element_type=jnp.float32 if is_wide else jnp.float16,
        )
        if not is_wide:
            shape = self.batch, self.rows, self.columns
            return self._call("matmul_restore", (rows, columns, product), shape, jnp.bfloat16)
        product = self._call("matmul_mend", (rows, columns, product), product.shape, jnp.float32)
        # XLA fuses this into the result's reader. Lossy rows and columns have their true size.
        rows, columns = rows[:, :, None], columns[:, None]
        scales = (jax.lax.bitcast_convert_type(x, jnp.float32) for x in (rows, columns))
        return jnp.where((rows | columns) < 0, product, scaling.restored(product, *scales))

    def shallow(self) -> jax.Array:
        packed = self._in_fp16(self.right, self.problem.right, PACKED)
        shape = self.batch, self.rows, self.columns
        return self._call("matmul_shallow", packed, shape, self.problem.dtype)

    def streaming(self) -> jax.Array:
        sm = self.library.sm
        # A host build takes its card's, so that it runs that card's plan.
        count = None if self.library.host else devices.multiprocessors()
        splits = self.problem.plan.streaming(sm, count or _plan.multiprocessors(sm)).splits
        shape = self.batch, splits, self.rows, self.columns
        dtype = self.problem.dtype if splits == 1 else jnp.float32
        sums = self._call("matmul_streaming", (), shape, dtype)
        return sums[:, 0] if splits == 1 else sums.sum(1)


def matmul(
    library: Library,
    lhs: jax.Array,
    rhs: jax.Array,
    numbers: DimensionNumbers,
    dtype: DTypeLike,
    route: routes.Route | None = None,
) -> jax.Array:
    """`dot_general` on a library without bfloat16, by default by the fastest route."""
    problem = Problem.of(lhs, rhs, numbers, dtype)
    route = route or routes.fastest(problem, library.sm)
    if route == "mirrored":
        result = _Calls(library, problem.mirrored, rhs, lhs).streaming().swapaxes(1, 2)
    else:
        result = getattr(_Calls(library, problem, lhs, rhs), route)()
    _, rows, _, columns = problem.sizes
    return result[:, :rows, :columns].astype(dtype).reshape(result_shape(lhs, rhs, numbers))
