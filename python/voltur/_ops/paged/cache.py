"""A paged KV cache, as both of its ops take it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._runtime.batching import Maybe
from voltur._runtime.sharding import Axes


class Cache(NamedTuple):
    """The fields that both ops' operands start with."""

    k_pages: jax.Array
    v_pages: jax.Array
    table: jax.Array
    lengths: jax.Array
    query_lengths: Maybe
    k_scale: Maybe  # float32 [key heads], for int8 pages
    v_scale: Maybe

    @classmethod
    def of(cls, operands: NamedTuple) -> "Cache":
        return cls._make(getattr(operands, name) for name in cls._fields)

    def positions(self, tokens: int) -> tuple[jax.Array, jax.Array]:
        """[batch, tokens] of the new tokens, and whether each is real and no padding."""
        back = jnp.arange(-tokens, 0, dtype=jnp.int32)
        positions = jnp.clip(self.lengths, 0, _plan.MAX_AXIS)[:, None] + back
        real = positions >= 0
        return positions, real if self.query_lengths is None else real & (
            -back <= self.query_lengths[:, None]
        )

    def is_page(self, entries: jax.Array) -> jax.Array:
        return (entries >= 0) & (entries < len(self.k_pages))

    def problem(
        self, query: jax.Array | jax.ShapeDtypeStruct, is_dense: bool = False
    ) -> _plan.Paged:
        checks.require_dtype(
            "query", query, checks.KERNEL_FLOATS if is_dense else checks.HALF_DTYPES
        )
        pages, page_size, key_heads, value_dim = self.v_pages.shape
        if pages > _plan.MAX_AXIS:
            raise ValueError(f"the pool has more than {_plan.MAX_AXIS} pages")
        batch, tokens, heads, key_dim = query.shape
        return _plan.Paged(
            *(1, batch, tokens, heads, key_heads, key_dim, value_dim),
            *(page_size, self.table.shape[1], is_dense),
        )


def cache_axes(batch: str | None, heads: str | None) -> dict[str, Axes]:
    return {
        **dict.fromkeys(("k_pages", "v_pages"), (None, None, heads, None)),
        "table": (batch, None),
        **dict.fromkeys(("lengths", "query_lengths"), (batch,)),
        **dict.fromkeys(("k_scale", "v_scale"), (heads,)),
    }


def _indices(s: Shapes, name: str, value: object, axes: str) -> jax.Array:
    return s.fitted(name, checks.indices(name, value, -1, _plan.MAX_AXIS), axes)


def checked_pages(s: Shapes, k_pages: object, v_pages: object) -> tuple[jax.Array, jax.Array]:
    keys = s.fitted("k_pages", checks.array("k_pages", k_pages), "pages page_size key_heads dim")
    values = checks.like("v_pages", v_pages, "k_pages", keys)
    if 0 in keys.shape:
        raise ValueError(f"k_pages has shape {keys.shape}; expected no empty axis")
    return keys, s.fitted("v_pages", values, "pages page_size key_heads value_dim")


def checked_cache(
    s: Shapes,
    dtype: DTypeLike,
    pages: tuple[jax.Array, jax.Array],
    table: object,
    lengths: object,
    query_lengths: object,
    k_scale: object,
    v_scale: object,
) -> Cache:
    """`s` knows the pages and the query, which has this dtype."""
    quantised, key_heads = pages[0].dtype == jnp.int8, s.sizes["key_heads"]
    if not quantised and pages[0].dtype != dtype:
        raise TypeError(f"k_pages has dtype {pages[0].dtype}; expected int8 or the query's {dtype}")
    if s.sizes["heads"] % key_heads:
        raise ValueError(
            f"k_pages has {key_heads} heads; expected a divisor of the query's {s.sizes['heads']}"
        )

    def scale(name: str, value: object) -> jax.Array | None:
        if quantised == (value is None):
            raise ValueError(
                f"{name} is {value!r}; expected one for int8 pages, and None for others"
            )
        if value is None:
            return None
        x = checks.array(name, value).astype(jnp.float32)
        return s.fitted(name, x, "key_heads") if x.ndim else jnp.full(key_heads, x)

    return Cache(
        *pages,
        table=_indices(s, "page_table", table, "batch max_pages"),
        lengths=_indices(s, "lengths", lengths, "batch"),
        query_lengths=None
        if query_lengths is None
        else _indices(s, "query_lengths", query_lengths, "batch"),
        k_scale=scale("k_scale", k_scale),
        v_scale=scale("v_scale", v_scale),
    )
