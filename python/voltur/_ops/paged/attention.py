"""Attention over a paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._ops.paged.cache import Cache, cache_axes, checked_cache, checked_pages
from voltur._runtime import call
from voltur._runtime.batching import Maybe, present
from voltur._runtime.ffi import call_handler
from voltur._runtime.loader import Library
from voltur._runtime.op import OpAxes


class PagedOperands(NamedTuple):
    k_pages: jax.Array
    v_pages: jax.Array
    table: jax.Array
    lengths: jax.Array
    query_lengths: Maybe
    k_scale: Maybe
    v_scale: Maybe
    query: jax.Array
    sinks: Maybe
    slopes: Maybe  # ALiBi's


@dataclass(frozen=True)
class PagedAttention:
    """The results are the output and, if `lse`, the log of each softmax's denominator."""

    name: ClassVar[str] = "paged_attention"
    scale: float
    soft_cap: float  # zero for none
    window: int
    sink_tokens: int
    chunk_size: int
    lse: bool

    def reference(self, operands: PagedOperands) -> tuple[jax.Array, Maybe]:
        cache, query = Cache.of(operands), operands.query
        sinks, slopes = operands.sinks, operands.slopes
        wide, page_size = checks.widened(query.dtype), cache.k_pages.shape[1]
        keys = jnp.arange(cache.table.shape[1] * page_size, dtype=jnp.int32)
        present = jnp.repeat(cache.is_page(cache.table), page_size, 1) & (
            keys < cache.lengths[:, None]
        )

        positions, real = cache.positions(query.shape[1])
        behind = positions[..., None] - keys
        visible = present[:, None] & real[..., None] & (behind >= 0)
        visible &= (behind < self.window) | (keys < self.sink_tokens)
        visible &= positions[..., None] // self.chunk_size == keys // self.chunk_size

        def gathered(pages: jax.Array) -> jax.Array:
            slots = jax.lax.collapse(pages.at[cache.table].get(mode="clip"), 1, 3)
            return jnp.where(visible.any(1)[..., None, None], slots, 0).astype(query.dtype)

        batch, tokens, heads, dim = query.shape
        shape = cache.k_pages.shape[2], heads // cache.k_pages.shape[2]

        def by_head(x: Maybe, missing: float, sharing: int = shape[1]) -> jax.Array | float:
            return missing if x is None else x.reshape(shape[0], sharing, 1, 1)

        grouped = query.reshape(batch, tokens, *shape, dim)
        logits = jnp.einsum(
            "bthgd,bkhd->bhgtk", grouped, gathered(cache.k_pages), preferred_element_type=wide
        )
        logits *= self.scale * by_head(cache.k_scale, 1, 1)
        if self.soft_cap:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        if slopes is not None:
            logits -= by_head(slopes, 0) * behind[:, None, None]
        logits = jnp.where(visible[:, None, None], logits, -jnp.inf)
        sink = jnp.where(real[:, None, None, :, None], by_head(sinks, -jnp.inf), -jnp.inf)
        row_max = jnp.maximum(logits.max(-1, keepdims=True, initial=np.finfo(wide).min), sink)
        weights = jnp.exp(logits - row_max)
        row_sum = weights.sum(-1, keepdims=True) + jnp.exp(sink - row_max)
        output = jnp.einsum(
            "bhgtk,bkhd->bhgtd",
            weights.astype(query.dtype),
            gathered(cache.v_pages),
            preferred_element_type=wide,
        )
        output *= by_head(cache.v_scale, 1, 1) / jnp.where(row_sum == 0, 1, row_sum)
        output, lse = (
            jax.lax.collapse(y, 1, 3).swapaxes(1, 2) for y in (output, row_max + jnp.log(row_sum))
        )
        return output.astype(query.dtype), lse[..., 0] if self.lse else None

    def axes(self, operands: PagedOperands) -> OpAxes:
        query = ("batch", None, "heads", None)
        own = {"query": query, "sinks": ("heads",), "slopes": ("heads",)}
        return {**cache_axes("batch", "heads"), **own}, [query, query[:3]]

    def plan(self, operands: PagedOperands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        return [Cache.of(operands).problem(operands.query).attention(sm)[0]]

    def forward(self, library: Library, operands: PagedOperands) -> tuple[jax.Array, Maybe]:
        return self.launch(library, operands)

    def launch(
        self, library: Library, operands: PagedOperands, dense: tuple[Maybe, Maybe] | None = None
    ) -> tuple[jax.Array, Maybe]:
        """A dense cache comes with a mask over its keys and a bias; see ffi/paged.cc."""
        cache, query = Cache.of(operands), operands.query
        splits = cache.problem(query, dense is not None).attention(library.sm)[1]
        rows, dim = query.shape[:-1], cache.v_pages.shape[-1]
        final = ((*rows, dim), query.dtype), (rows, "float32") if self.lse else None
        partial = tuple(((*rows, splits, last), "float32") for last in (dim, 2))
        names = ("scale", "soft_cap", "window", "sink_tokens", "chunk_size")
        results = call_handler(
            *(library, "paged_attention", (*operands, *(dense or (None, None)))),
            final if splits == 1 else partial,
            is_dense=dense is not None,
            **{name: getattr(self, name) for name in names},
        )
        if splits > 1:
            results = call_handler(library, "paged_combine", (*results, operands.sinks), final)
        return present(results[0]), results[1]


def paged_attention(
    query: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    query_lengths: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    window: int | None = None,
    sink_tokens: int = 0,
    chunk_size: int | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """Causal attention of each sequence's last tokens over its pages. It has no derivatives.

    Query t is at position p = length - tokens + t, and sees the keys j <= p. One that sees none
    gives zeros. A key is hidden if its table entry is no page, or if it lies past the table.

    Args:
        query: [batch, tokens, heads, dim].
        k_pages: [pages, page_size, key_heads, dim], in query's dtype or int8. Slots that no query
            sees may hold anything.
        v_pages: The same, with a dim of its own.
        page_table: Integers [batch, max_pages]. Sequences may share pages.
        lengths: Integers [batch], counting the new tokens.
        query_lengths: Integers [batch]. Only that many last tokens are real; the rest give zeros.
        scale: By default 1 / sqrt(dim).
        window: Keeps the keys with p - j < window.
        sink_tokens: Keeps that many first keys besides.
        chunk_size: Keeps only the keys with j // chunk_size == p // chunk_size.
        sinks: [heads]. The logit of one more key, whose value is zero.
        alibi_slopes: [heads]. Adds slope * (j - p) to the logits.
        logits_soft_cap: Replaces each scaled product x by cap * tanh(x / cap), before ALiBi.
        k_scale, v_scale: A number or [key_heads], which int8 pages are multiplied by.
        return_residual: Also give the float32 log of the softmax's denominator.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".

    Returns:
        [batch, tokens, heads, value dim]. With `return_residual`, also [batch, tokens, heads].
    """
    s = Shapes()
    pages = checked_pages(s, k_pages, v_pages)
    query = s.first("query", query, "batch tokens heads dim")
    cache = checked_cache(
        s, query.dtype, pages, page_table, lengths, query_lengths, k_scale, v_scale
    )

    def reach(name: str, value: object, least: int = 1) -> int:
        return (
            _plan.MAX_AXIS
            if value is None
            else min(checks.count(name, value, least), _plan.MAX_AXIS)
        )

    factor = checks.factor("scale", query.shape[-1] ** -0.5 if scale is None else scale)
    if not isinstance(factor, float):  # the kernel reads the keys' scales as it runs
        scales = jnp.full(s.sizes["key_heads"], factor, checks.widened(query.dtype))
        if cache.k_scale is not None:
            scales *= cache.k_scale.astype(scales.dtype)
        cache, factor = cache._replace(k_scale=scales), 1.0
    op = PagedAttention(
        factor,
        checks.soft_cap(logits_soft_cap),
        reach("window", window),
        reach("sink_tokens", 0 if sink_tokens is None else sink_tokens, 0),
        reach("chunk_size", chunk_size),
        bool(return_residual),
    )
    sinks = None if sinks is None else s.wide("sinks", sinks, "heads")
    slopes = None if alibi_slopes is None else s.wide("alibi_slopes", alibi_slopes, "heads")
    operands = PagedOperands(*cache, query, sinks, slopes)
    results = call.run_without_derivatives(op, implementation, operands)
    return results if return_residual else results[0]
