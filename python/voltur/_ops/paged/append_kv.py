"""Writing new tokens to a paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._ops.paged.cache import Cache, cache_axes, checked_cache, checked_pages
from voltur._ops.paged.rotation import Rotation, checked_rotation
from voltur._runtime import call
from voltur._runtime.batching import Arrays, Maybe, present
from voltur._runtime.ffi import call_handler
from voltur._runtime.loader import Library
from voltur._runtime.op import OpAxes


def _split(qkv: jax.Array, k_pages: jax.Array, v_pages: jax.Array) -> tuple[jax.Array, ...]:
    key_heads, dim, value_dim = k_pages.shape[2], k_pages.shape[3], v_pages.shape[3]
    cuts = [qkv.shape[2] - key_heads * width for width in (dim + value_dim, value_dim)]
    parts = zip(jnp.split(qkv, cuts, 2), (dim, dim, value_dim), strict=True)
    return tuple(x.reshape(*x.shape[:2], x.shape[2] // max(size, 1), size) for x, size in parts)


class AppendOperands(NamedTuple):
    k_pages: jax.Array
    v_pages: Maybe
    table: jax.Array
    lengths: jax.Array
    query_lengths: Maybe
    k_scale: Maybe
    v_scale: Maybe
    q: jax.Array  # or q, k and v in one
    k: Maybe
    v: Maybe
    cos: Maybe
    sin: Maybe
    positions: Maybe


@dataclass(frozen=True)
class AppendKv:
    name: ClassVar[str] = "append_kv"
    interleaved: bool

    def _query(self, operands: AppendOperands) -> jax.ShapeDtypeStruct:
        cache, q, k = Cache.of(operands), operands.q, operands.k
        if k is not None:
            return jax.ShapeDtypeStruct(q.shape, q.dtype)
        key_heads, dim = cache.k_pages.shape[2:]
        heads = (q.shape[2] - key_heads * (dim + present(cache.v_pages).shape[3])) // dim
        return jax.ShapeDtypeStruct((*q.shape[:2], heads, dim), q.dtype)

    def reference(self, operands: AppendOperands) -> tuple[jax.Array, jax.Array, jax.Array]:
        cache, rotation = Cache.of(operands), Rotation(*operands[-3:])
        k_pages, v_pages = cache.k_pages, present(cache.v_pages)
        parts: Arrays = (operands.q, operands.k, operands.v)
        if operands.k is None:
            parts = _split(operands.q, k_pages, v_pages)
        q, k, v = (checks.wide(present(x)) for x in parts)
        slots, real = cache.slots(q.shape[1])
        real &= rotation.covers(slots)
        q, k = (rotation.applied(x, slots, self.interleaved) for x in (q, k))
        return (
            jnp.where(real[..., None, None], q, 0).astype(operands.q.dtype),
            cache.written(k_pages, k, cache.k_scale, real),
            cache.written(v_pages, v, cache.v_scale, real),
        )

    def axes(self, operands: AppendOperands) -> OpAxes:
        fused = operands.k is None
        # The shards of query heads on one key head would each write it, and their pools be summed.
        part = (None, None, None if fused or operands.k_pages.shape[2] == 1 else "heads", None)
        parts = {"q": part[:3] if fused else part, "k": part, "v": part}
        return {**cache_axes(None, part[2]), **parts}, [part] * 3

    def plan(self, operands: AppendOperands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        return [Cache.of(operands).problem(self._query(operands)).append()]

    def forward(
        self, library: Library, operands: AppendOperands
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        cache = Cache.of(operands)
        parts = jax.tree.map(lambda x: jax.lax.collapse(x, 2), (operands.q, operands.k, operands.v))
        results = self._query(operands), cache.k_pages, present(cache.v_pages)
        query, k_pages, v_pages = call_handler(
            library,
            "append_kv",
            (*cache, *parts, *operands[-3:]),
            [(x.shape, x.dtype) for x in results],
            {0: 1, 1: 2},
            interleaved=self.interleaved,
        )
        return query, k_pages, v_pages


def append_kv(
    qkv: ArrayLike | tuple[ArrayLike, ArrayLike, ArrayLike],
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    query_lengths: ArrayLike | None = None,
    cos: ArrayLike | None = None,
    sin: ArrayLike | None = None,
    interleaved: bool = False,
    positions: ArrayLike | None = None,
    mrope_sections: Sequence[int] | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Rotates the new tokens' queries and keys, and writes their keys and values to the pages.

    Donate the pages to the enclosing `jit`, and they are updated in place. Token t has the slot
    length - tokens + t. It is not written if its table entry is no page, or if it lies past the
    table. There are no derivatives.

    Args:
        qkv: A tuple of q [batch, tokens, heads, dim], and k and v with the pages' heads and dims.
            Or one array [batch, tokens, width], with their heads end to end in that order.
        k_pages, v_pages, page_table, lengths: As in `paged_attention`: the lengths count the new
            tokens.
        query_lengths: Integers [batch]. Only that many last tokens are real. The rest, like any
            at a position that `cos` lacks, are not written and give queries of zeros.
        cos, sin: [positions, n], to rotate the first 2 n numbers of each head.
        interleaved: Neighbours form the pairs, in place of numbers n apart.
        positions: Integers [batch, tokens]: each token's row of `cos` and `sin`, by default its
            slot. With `mrope_sections`, [3, batch, tokens].
        mrope_sections: Three counts that add up to n, for multimodal RoPE. The first so many
            frequencies take the first position, the next the second, and the last the third.
        k_scale, v_scale: For int8 and FP8 pages, a number or [key_heads]. They store x / scale,
            rounded to nearest even and saturated; int8 within +-127.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".

    Returns:
        The query [batch, tokens, heads, dim], and the two pools.
    """
    s = Shapes()
    pages, sizes = checked_pages(s, k_pages, v_pages), s.sizes
    parts: Arrays
    if isinstance(qkv, tuple | list):
        if len(qkv) != 3:
            raise ValueError(f"qkv has {len(qkv)} parts; expected q, k and v, or one array")
        parts = (
            s.first("q", qkv[0], "batch tokens heads dim"),
            s.weights("k", qkv[1], "batch tokens key_heads dim"),
            s.weights("v", qkv[2], "batch tokens key_heads value_dim"),
        )
    else:
        parts = (s.first("qkv", qkv, "batch tokens width"), None, None)
        others = sizes["key_heads"] * (sizes["dim"] + sizes["value_dim"])
        sizes["heads"], rest = divmod(sizes["width"] - others, sizes["dim"])
        if rest or sizes["heads"] < 1:
            raise ValueError(
                f"qkv has width {sizes['width']}; expected heads of {sizes['dim']}, "
                f"and {others} for k and v"
            )
        if jax.device_count() > 1:  # the pages may be sharded by head, which this axis mixes up
            parts = _split(present(parts[0]), *pages)
    q, k, v = present(parts[0]), parts[1], parts[2]
    cache = checked_cache(s, q.dtype, pages, page_table, lengths, query_lengths, k_scale, v_scale)
    rotation = checked_rotation(s, sizes["dim"], cos, sin, positions, mrope_sections)
    operands = AppendOperands(*cache, q, k, v, *rotation)
    return call.run_without_derivatives(AppendKv(bool(interleaved)), implementation, operands)
