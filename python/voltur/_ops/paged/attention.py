"""Attention over a paged KV cache."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._ops.paged.cache import (
    BYTE_DTYPES,
    Cache,
    cache_axes,
    checked_cache,
    checked_pages,
    is_byte,
    rounded,
)
from voltur._ops.paged.visibility import Choices, Visibility, checked_selection, checked_tree
from voltur._runtime import call
from voltur._runtime.batching import Maybe, present
from voltur._runtime.ffi import call_handler
from voltur._runtime.loader import Library
from voltur._runtime.op import OpAxes


class PagedOperands(NamedTuple):
    k_pages: jax.Array
    v_pages: Maybe
    table: jax.Array
    lengths: jax.Array
    query_lengths: Maybe
    k_scale: Maybe
    v_scale: Maybe
    query: jax.Array
    sinks: Maybe = None
    slopes: Maybe = None  # ALiBi's
    rope_query: Maybe = None  # of a latent cache
    tree: Maybe = None  # these three are Choices
    positions: Maybe = None
    selected: Maybe = None


@dataclass(frozen=True)
class PagedAttention:
    """The results are the output and, if `lse`, the log of each softmax's denominator."""

    name: ClassVar[str] = "paged_attention"
    scale: float
    soft_cap: float  # zero for none
    visibility: Visibility
    lse: bool
    dtype: DTypeLike  # of the output

    def reference(self, operands: PagedOperands) -> tuple[jax.Array, Maybe]:
        cache, query = Cache.of(operands), operands.query
        sinks, slopes, wide = operands.sinks, operands.slopes, checks.widened(query.dtype)
        choices = Choices(operands.tree, operands.positions, operands.selected)
        counts, behind = self.visibility.counts(cache, choices, query.shape[1])
        real = cache.slots(query.shape[1], self.visibility.is_causal)[1]

        def gathered(pages: jax.Array) -> jax.Array:
            slots = jax.lax.collapse(pages.at[cache.table].get(mode="clip"), 1, 3)
            is_seen = counts.any(2).swapaxes(1, 2)[..., None]
            return jnp.where(is_seen, slots.astype(query.dtype), 0)

        keys = gathered(cache.k_pages)
        values = keys[..., : query.shape[3]] if cache.v_pages is None else gathered(cache.v_pages)
        if operands.rope_query is not None:
            query = jnp.concatenate([query, operands.rope_query], 3)
        batch, tokens, heads, dim = query.shape
        shape = cache.k_pages.shape[2], heads // cache.k_pages.shape[2]

        def by_head(x: Maybe, missing: float, sharing: int = shape[1]) -> jax.Array | float:
            return missing if x is None else x.reshape(shape[0], sharing, 1, 1)

        grouped = query.reshape(batch, tokens, *shape, dim)
        logits = jnp.einsum("bthgd,bkhd->bhgtk", grouped, keys, preferred_element_type=wide)
        logits *= self.scale * by_head(cache.k_scale, 1, 1)
        if self.soft_cap:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        if slopes is not None:
            logits -= by_head(slopes, 0) * behind[:, None, None]
        logits = jnp.where(counts[:, :, None] > 0, logits, -jnp.inf)
        sink = jnp.where(real[:, None, None, :, None], by_head(sinks, -jnp.inf), -jnp.inf)
        row_max = jnp.maximum(logits.max(-1, keepdims=True, initial=np.finfo(wide).min), sink)
        weights = jnp.exp(logits - row_max) * counts[:, :, None].astype(wide)
        row_sum = weights.sum(-1, keepdims=True) + jnp.exp(sink - row_max)
        output = jnp.einsum(
            "bhgtk,bkhd->bhgtd",
            weights.astype(query.dtype),
            values,
            preferred_element_type=wide,
        )
        output *= by_head(cache.v_scale, 1, 1) / jnp.where(row_sum == 0, 1, row_sum)
        output, lse = (
            jax.lax.collapse(y, 1, 3).swapaxes(1, 2) for y in (output, row_max + jnp.log(row_sum))
        )
        return rounded(output, self.dtype), lse[..., 0] if self.lse else None

    def axes(self, operands: PagedOperands) -> OpAxes:
        query = ("batch", None, "heads", None)
        own = {
            **dict.fromkeys(("query", "rope_query", "selected"), query),
            **dict.fromkeys(("sinks", "slopes"), ("heads",)),
            "tree": ("batch", None, None),
            "positions": ("batch", None),
        }
        return {**cache_axes("batch", "heads"), **own}, [query, query[:3]]

    def _problem(self, operands: PagedOperands, is_dense: bool = False) -> _plan.Paged:
        _, tokens, _, entries = (0,) * 4 if operands.selected is None else operands.selected.shape
        keys = entries * self.visibility.selected_size
        return Cache.of(operands).problem(operands.query, is_dense, keys, tokens > 1)

    def plan(self, operands: PagedOperands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        return [self._problem(operands).attention(sm)[0]]

    def forward(self, library: Library, operands: PagedOperands) -> tuple[jax.Array, Maybe]:
        return self.launch(library, operands)

    def launch(
        self, library: Library, operands: PagedOperands, dense: tuple[Maybe, Maybe] | None = None
    ) -> tuple[jax.Array, Maybe]:
        """A dense cache comes with a mask over its keys and a bias; see ffi/paged.cc."""
        splits = self._problem(operands, dense is not None).attention(library.sm)[1]
        rows = operands.query.shape[:-1]
        dim = (operands.query if operands.v_pages is None else operands.v_pages).shape[-1]
        final = ((*rows, dim), self.dtype), (rows, "float32") if self.lse else None
        partial = tuple(((*rows, splits, last), "float32") for last in (dim, 2))
        combines = splits > 1 or is_byte(self.dtype)  # only that kernel writes bytes
        results = call_handler(
            *(library, "paged_attention", (*operands, *(dense or (None, None)))),
            partial if combines else final,
            is_dense=dense is not None,
            scale=self.scale,
            soft_cap=self.soft_cap,
            **asdict(self.visibility),
        )
        if combines:
            results = call_handler(library, "paged_combine", (*results, operands.sinks), final)
        return present(results[0]), results[1]


def _times(scales: Maybe, factor: float | jax.Array, query: jax.Array, count: int) -> jax.Array:
    """The kernel reads the keys' and the values' scales as it runs, so they carry other factors."""
    factors = jnp.full(count, factor, checks.widened(query.dtype))
    return factors if scales is None else factors * scales.astype(factors.dtype)


def with_scale(cache: Cache, scale: object, query: jax.Array) -> tuple[Cache, float]:
    """A scale that is traced moves into the cache."""
    factor = checks.factor("scale", scale)
    if isinstance(factor, float):
        return cache, factor
    return cache._replace(k_scale=_times(cache.k_scale, factor, query, cache.k_pages.shape[2])), 1.0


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
    is_causal: bool = True,
    tree_mask: ArrayLike | None = None,
    selected: ArrayLike | None = None,
    selected_size: int | None = None,
    out_scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """Attention of each sequence's last tokens over its pages. It has no derivatives.

    Query t is at position p = length - tokens + t, and sees the keys j <= p. One that sees none
    gives zeros. A key is hidden if its table entry is no page, or if it lies past the table.

    Args:
        query: [batch, tokens, heads, dim].
        k_pages: [pages, page_size, key_heads, dim], in query's dtype, int8, float8_e4m3fn or
            float8_e5m2. Slots that no query sees may hold anything.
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
        k_scale, v_scale: A number or [key_heads], which int8 and FP8 pages are multiplied by.
        is_causal: If False, every query sees all `length` keys, and has no position: there is no
            window, chunk, ALiBi or tree.
        tree_mask: Booleans [batch, tokens, tokens]. Query t sees every old key, and new key u
            where tree_mask[t, u]. A new token's position is the number of old keys plus its depth,
            which is its row's count less one. The rows and columns of padding are ignored.
        selected: Integers [batch, tokens or 1, key_heads or 1, entries]. Keeps only the keys j
            whose j // selected_size is an entry. An entry that names no key, such as -1, is
            unused. One that stands twice counts twice.
        selected_size: 1, or the page size, which is the default.
        out_scale: A number that the result is multiplied by.
        out_dtype: int8 or an FP8 dtype, to which the result is rounded as pages are.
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

    cache, factor = with_scale(cache, query.shape[-1] ** -0.5 if scale is None else scale, query)
    if out_scale is not None:
        gain = checks.factor("out_scale", out_scale)
        cache = cache._replace(v_scale=_times(cache.v_scale, gain, query, s.sizes["key_heads"]))
    dtype = query.dtype if out_dtype is None else jnp.dtype(out_dtype)
    if dtype != query.dtype and not is_byte(dtype):
        raise TypeError(f"out_dtype is {dtype}; expected {', '.join(BYTE_DTYPES)} or the query's")
    if not is_causal:
        positional = {"window": window, "chunk_size": chunk_size, "alibi_slopes": alibi_slopes}
        for name, value in (positional | {"tree_mask": tree_mask}).items():
            if value is not None:
                raise ValueError(f"{name} needs the queries' positions, and so is_causal=True")
    entries, size = checked_selection(s, selected, selected_size)
    visibility = Visibility(
        reach("window", window),
        reach("sink_tokens", 0 if sink_tokens is None else sink_tokens, 0),
        reach("chunk_size", chunk_size),
        bool(is_causal),
        size,
    )
    cap = checks.soft_cap(logits_soft_cap)
    op = PagedAttention(factor, cap, visibility, bool(return_residual), dtype)
    sinks = None if sinks is None else s.wide("sinks", sinks, "heads")
    slopes = None if alibi_slopes is None else s.wide("alibi_slopes", alibi_slopes, "heads")
    tree = checked_tree(s, cache, visibility, tree_mask, slopes is not None)
    operands = PagedOperands(*cache, query, sinks, slopes, None, *tree, entries)
    results = call.run_without_derivatives(op, implementation, operands)
    return results if return_residual else results[0]
