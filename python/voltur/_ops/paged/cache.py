"""A paged KV cache, as its ops take it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._runtime.batching import Maybe
from voltur._runtime.sharding import Axes

BYTE_DTYPES = ("int8", "float8_e4m3fn", "float8_e5m2")


def is_byte(dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).name in BYTE_DTYPES


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Bytes round to nearest even and saturate. int8 stays within +-127, and takes NaN as zero."""
    if dtype == jnp.int8:
        x = jnp.clip(jnp.nan_to_num(jnp.round(x)), -127, 127)
    elif is_byte(dtype):  # XLA's own conversion may round twice, by way of float16
        limits = jnp.finfo(dtype)  # type: ignore[no-untyped-call]
        x = jnp.clip(x, -float(limits.max), float(limits.max))
        exponent = jnp.maximum(jnp.frexp(x)[1] - 1, limits.minexp) - limits.nmant
        step = jax.lax.bitcast_convert_type((exponent.astype(jnp.int32) + 127) << 23, jnp.float32)
        x = jnp.round(x / step) * step
    return x.astype(dtype)


def new_slots(
    lengths: jax.Array, query_lengths: Maybe, tokens: int, is_causal: bool = True
) -> tuple[jax.Array, jax.Array]:
    back = jnp.arange(-tokens, 0, dtype=jnp.int32)[None]
    slots = jnp.clip(lengths, 0, _plan.MAX_AXIS)[:, None] + back
    real = (slots >= 0) | (not is_causal)
    return slots, real if query_lengths is None else real & (-back <= query_lengths[:, None])


def located(
    table: jax.Array, shape: tuple[int, ...], slots: jax.Array, wanted: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Indices into a pool of this shape. They are past its end where there is no such slot."""
    pages, page_size = shape[:2]
    entries = jnp.take_along_axis(table, slots // page_size, 1, mode="fill", fill_value=-1)
    exists = wanted & (entries >= 0) & (entries < pages)
    return jnp.where(exists, entries, pages), slots % page_size


class Cache(NamedTuple):
    """The fields that the ops' operands start with."""

    k_pages: jax.Array
    v_pages: Maybe  # a latent cache has none
    table: jax.Array
    lengths: jax.Array
    query_lengths: Maybe
    k_scale: Maybe  # float32 [key heads], for pages of bytes
    v_scale: Maybe

    @classmethod
    def of(cls, operands: NamedTuple) -> "Cache":
        return cls._make(getattr(operands, name) for name in cls._fields)

    def slots(self, tokens: int, is_causal: bool = True) -> tuple[jax.Array, jax.Array]:
        """[batch, tokens] of the new tokens, and whether each is real and no padding."""
        return new_slots(self.lengths, self.query_lengths, tokens, is_causal)

    def written(self, pool: jax.Array, x: jax.Array, scale: Maybe, real: jax.Array) -> jax.Array:
        """The pool with the real ones of the new tokens x."""
        x = x if scale is None else x / scale[:, None]
        where = located(self.table, pool.shape, self.slots(x.shape[1])[0], real)
        return pool.at[where].set(rounded(x, pool.dtype), mode="drop")

    def is_page(self, entries: jax.Array) -> jax.Array:
        return (entries >= 0) & (entries < len(self.k_pages))

    def problem(
        self,
        query: jax.Array | jax.ShapeDtypeStruct,
        is_dense: bool = False,
        selected_keys: int = 0,
        selects_by_token: bool = False,
    ) -> _plan.Paged:
        checks.require_dtype(
            "query", query, checks.KERNEL_FLOATS if is_dense else checks.HALF_DTYPES
        )
        (pages, page_size), (batch, tokens, heads, dim) = self.k_pages.shape[:2], query.shape
        if self.v_pages is None:
            key_heads, value_dim, rope_dim = 1, dim, self.k_pages.shape[-1] - dim
        else:
            (key_heads, value_dim), rope_dim = self.v_pages.shape[2:], 0
        if pages > _plan.MAX_AXIS:
            raise ValueError(f"the pool has more than {_plan.MAX_AXIS} pages")
        if (rope_dim or selected_keys) and pages * page_size >= 2**31:
            raise ValueError("the pool has 2^31 slots or more")
        return _plan.Paged(
            *(1, batch, tokens, heads, key_heads, dim, value_dim, page_size, self.table.shape[1]),
            *(is_dense, rope_dim, selected_keys, selects_by_token),
        )


def cache_axes(batch: str | None, heads: str | None) -> dict[str, Axes]:
    return {
        **dict.fromkeys(("k_pages", "v_pages"), (None, None, heads, None)),
        "table": (batch, None),
        **dict.fromkeys(("lengths", "query_lengths"), (batch,)),
        **dict.fromkeys(("k_scale", "v_scale"), (heads,)),
    }


def indices(s: Shapes, name: str, value: object, axes: str) -> jax.Array:
    return s.fitted(name, checks.indices(name, value, -1, _plan.MAX_AXIS), axes)


def checked_pages(s: Shapes, k_pages: object, v_pages: object) -> tuple[jax.Array, jax.Array]:
    keys = s.fitted("k_pages", checks.array("k_pages", k_pages), "pages page_size key_heads dim")
    values = checks.like("v_pages", v_pages, "k_pages", keys)
    if 0 in keys.shape:
        raise ValueError(f"k_pages has shape {keys.shape}; expected no empty axis")
    return keys, s.fitted("v_pages", values, "pages page_size key_heads value_dim")


def checked_latent_pages(s: Shapes, pages: object) -> jax.Array:
    """`s` knows the two parts' dims."""
    s.sizes |= {"key_heads": 1, "latent_dim+rope_dim": s.sizes["latent_dim"] + s.sizes["rope_dim"]}
    pool = s.fitted("pages", checks.array("pages", pages), "pages page_size latent_dim+rope_dim")
    if 0 in pool.shape:
        raise ValueError(f"pages has shape {pool.shape}; expected no empty axis")
    return pool


def checked_cache(
    s: Shapes,
    dtype: DTypeLike,
    pages: tuple[jax.Array, Maybe],
    table: object,
    lengths: object,
    query_lengths: object,
    k_scale: object,
    v_scale: object,
) -> Cache:
    """`s` knows the pages and the query, which has this dtype."""
    quantised, key_heads = is_byte(pages[0].dtype), s.sizes["key_heads"]
    is_latent = pages[1] is None
    if not quantised and pages[0].dtype != dtype:
        raise TypeError(
            f"{'pages' if is_latent else 'k_pages'} has dtype {pages[0].dtype}; "
            f"expected int8 or FP8 ({', '.join(BYTE_DTYPES[1:])}), or the query's {dtype}"
        )
    if s.sizes.get("heads", 1) % key_heads:
        raise ValueError(
            f"k_pages has {key_heads} heads; expected a divisor of the query's {s.sizes['heads']}"
        )

    def scale(name: str, value: object) -> jax.Array | None:
        name = "kv_scale" if is_latent else name
        if value is None and (not quantised or pages[0].dtype == dtype):
            return None
        if value is None or not quantised:
            raise ValueError(
                f"{name} is {value!r}; expected one for int8 pages and FP8 ones, else None"
            )
        x = checks.array(name, value).astype(jnp.float32)
        return s.fitted(name, x, "key_heads") if x.ndim else jnp.full(key_heads, x)

    return Cache(
        *pages,
        table=indices(s, "page_table", table, "batch max_pages"),
        lengths=indices(s, "lengths", lengths, "batch"),
        query_lengths=None
        if query_lengths is None
        else indices(s, "query_lengths", query_lengths, "batch"),
        k_scale=scale("k_scale", k_scale),
        v_scale=scale("v_scale", v_scale),
    )
