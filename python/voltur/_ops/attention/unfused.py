"""Head dims past the kernels' limit: tensor-core matmuls, and XLA's softmax between them.

At such dims the matmuls outweigh the traffic of the scores. A part of the queries goes at a time,
so memory stays linear in the length.
"""

import functools

import jax
import jax.numpy as jnp

from voltur._ops.attention import reference
from voltur._ops.attention.operands import LAYOUTS, Operands, Settings
from voltur._ops.gemm.contraction import Contraction, Factors, contract
from voltur._runtime.loader import Library

PART_QUERIES = 512


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(library: Library, equation: Contraction, a: jax.Array, b: jax.Array) -> jax.Array:
    return contract(library, equation.equation, a.astype(b.dtype), b, jnp.float32)


def _matmul_back(
    library: Library, equation: Contraction, factors: Factors, cotangent: jax.Array
) -> tuple[jax.Array | None, ...]:
    gradients = equation.backward(library, factors, (), (cotangent,), Factors._fields)
    return tuple(gradients[name] for name in Factors._fields)


_matmul.defvjp(lambda *args: (_matmul(*args), Factors(*args[2:])), _matmul_back)


def attend(op: Settings, library: Library, x: Operands) -> tuple[jax.Array, jax.Array]:
    """As the reference's."""
    matmuls = reference.Matmuls(
        functools.partial(_matmul, library, Contraction("bhqd", "bhkd", "bhqk")),
        functools.partial(_matmul, library, Contraction("bhqk", "bhkd", "bhqd")),
    )
    queries, query_axis = op.sizes(x.query)[1], LAYOUTS[op.layout][2]
    count, rest = divmod(queries, PART_QUERIES)

    @functools.partial(jax.checkpoint, static_argnums=2)
    def part(x: Operands, first: jax.Array | int, size: int) -> tuple[jax.Array, jax.Array]:
        sliced = {
            name: jax.lax.dynamic_slice_in_dim(y, first, size, query_axis if name == "query" else 2)
            for name in ("query", "bias", "mask", "kept", "query_segments")
            if (y := getattr(x, name)) is not None and (name == "query" or y.shape[2] > 1)
        }
        output, statistics = reference.attend(op, x._replace(**sliced), matmuls, first)
        return op.by_head(output), statistics

    parts = []
    if count:
        firsts = PART_QUERIES * jnp.arange(count, dtype=jnp.int32)
        stacked = jax.lax.map(lambda first: part(x, first, PART_QUERIES), firsts)
        parts.append([jax.lax.collapse(jnp.moveaxis(y, 0, 2), 2, 4) for y in stacked])
    if rest:
        parts.append(part(x, queries - rest, rest))
    output, statistics = (jnp.concatenate(each, 2) for each in zip(*parts, strict=True))
    return op.in_layout(output), statistics
