"""Attention's calls to its handlers; see ffi/attention.cc."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from voltur import _plan
from voltur._ops.attention import ranges
from voltur._ops.attention.operands import LAYOUTS, Operands, Settings, Slot
from voltur._ops.common import padding, scaling
from voltur._runtime.batching import Arrays, Maybe, present
from voltur._runtime.ffi import Spec, call_handler
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, Residuals, Wanted

FORWARD, BWD_DQ, BWD_DKV = range(3)  # as plan::Pass


class Keys(NamedTuple):
    amaxes: jax.Array | None  # if the other two are rescaled
    key: jax.Array
    value: jax.Array


class Queries(NamedTuple):
    terms: jax.Array  # [batch, heads, queries, 4], as QueryTerms in ffi/cuda/attention/attention.h
    query: jax.Array
    cotangent: jax.Array


class Calls:
    """Separate calls make the gradients, so that XLA drops those whose results go unused."""

    def __init__(self, settings: Settings, library: Library, x: Operands) -> None:
        self.settings, self.library = settings, library
        self.given = x
        pitch = settings.stored_bias_keys(x)
        self.stored = x._replace(
            query=_whole_chunks(x.query),
            key=_whole_chunks(x.key),
            value=_whole_chunks(x.value),
            bias=padding.pad_last_axis(present(x.bias), pitch) if pitch else x.bias,
            sinks=None if x.sinks is None else x.sinks.astype(jnp.float32),
        )
        self.problem = settings.problem(x)
        heads, queries, _ = settings.sizes(x.query)
        self.rows, self.keys = (settings.batch(x.query), heads, queries), settings.sizes(x.key)[1]
        self.needs_fp16 = scaling.is_needed(x.query.dtype, library)
        self.converts = self.needs_fp16 and _plan.fills_a_tile(queries, self.keys)

    def _call(
        self, handler: str, operands: Arrays, results: Sequence[Spec | None], **more: float
    ) -> Arrays:
        op = self.settings
        return call_handler(
            self.library,
            handler,
            tuple(x.packed if isinstance(x, Slot) else x for x in operands),
            results,
            scale=op.scale,
            layout=list(LAYOUTS).index(op.layout),
            soft_cap=op.soft_cap,
            dropout_rate=op.dropout_rate,
            before=op.before,
            after=op.after,
            **more,
        )

    def _common(self, query: jax.Array, keys: Keys, which: int | None) -> Arrays:
        """The first operands of the attention kernels, up to the section."""
        op, x = self.settings, self.stored
        words, key_mask, columns = None, x.mask, None
        if op.has_dense_mask(x):
            words = ranges.packed(present(x.mask))
            key_mask = (words != 0).any(2, keepdims=True)
        is_tiled = which is not None and _plan.fills_a_tile(self.rows[2], self.keys)
        if is_tiled and (tiles := ranges.tiles(op, self.given, words)):
            columns = ranges.column_ranges(tiles, self.rows[2], self.keys, which == BWD_DKV)
        return (
            *(query, keys.key, keys.value, x.bias, words, key_mask, x.query_lengths, x.key_lengths),
            *(keys.amaxes, x.scale, x.query_offset, x.query_segments, x.key_segments, x.seeds),
            *(None if x.kept is None else ranges.packed(x.kept), columns),
        )

    def _sections(self, which: int) -> range | None:
        """The first columns of a pass's sections, if its sums are too long for one."""
        size = self.problem.section_columns(self.library.sm)[which]
        columns = self.rows[2] if which == BWD_DKV else self.keys
        reach = min(columns, self.settings.before + self.settings.after + 1)
        if reach <= size or not _plan.fills_a_tile(self.rows[2], self.keys):
            return None
        return range(0, columns, size)

    def takes_gate(self) -> bool:
        return self.problem.takes_gate() and self._sections(FORWARD) is None

    def prepare_keys(self, converts: bool) -> Keys:
        x = self.stored
        if not converts:
            return Keys(None, x.key, x.value)
        padded = -(-self.keys // _plan.AMAX_ROWS) * _plan.AMAX_ROWS
        amaxes = ((self.rows[0], self.settings.sizes(x.key)[0], 1, padded), "int32")
        specs = (amaxes, (x.key.shape, "float16"), (x.value.shape, "float16"))
        results = self._call("attention_prepare_keys", (x.key_lengths, x.key, x.value), specs)
        return Keys(*map(present, results))

    def prepare_queries(
        self, converts: bool, residuals: Residuals, cotangent: jax.Array, upstream: jax.Array | None
    ) -> Queries:
        """`upstream` is the saved output's cotangent, if a gate came between the two."""
        x, (output, statistics) = self.stored, residuals
        cotangent, output, upstream = jax.tree.map(_whole_chunks, (cotangent, output, upstream))
        fp16 = [(y.shape, "float16") if converts else None for y in (x.query, cotangent)]
        terms, *rest = self._call(
            "attention_prepare_queries",
            (x.query_lengths, x.query, cotangent, output, upstream, statistics),
            (((*self.rows, 4), "float32"), *fp16),
        )
        return Queries(present(terms), *(map(present, rest) if converts else (x.query, cotangent)))

    def forward(self, gate: Arrays = (None, None)) -> tuple[jax.Array, ...]:
        """`gate` is one like the output, and its bias [1, heads, 1, dim]."""
        x, sections = self.stored, self._sections(FORWARD)
        common = self._common(x.query, self.prepare_keys(self.converts), FORWARD)
        specs = (
            ((*x.query.shape[:-1], x.value.shape[-1]), x.query.dtype),
            ((*self.rows, 2), "float32") if self.settings.statistics or sections else None,
        )

        def section(first: jax.Array | None, is_first: bool) -> Arrays:
            sinks = x.sinks if is_first else None
            return self._call("attention", (*common, first, sinks, *gate), specs)

        output, statistics = _over_sections(sections, section, self._merge)
        output = present(output)[..., : self.given.value.shape[-1]]
        return (output, present(statistics)) if self.settings.statistics else (output,)

    def _merge(self, first: Arrays, second: Arrays) -> Arrays:
        """The output and the statistics of two sets of keys together."""
        outputs, statistics = (list(map(present, pair)) for pair in zip(first, second, strict=True))
        row_max = jnp.maximum(*(y[..., :1] for y in statistics))
        shares = [y[..., 1:] * jnp.exp(y[..., :1] - row_max) for y in statistics]
        row_sum = shares[0] + shares[1]
        weights = [self.settings.in_layout(y / jnp.where(row_sum == 0, 1, row_sum)) for y in shares]
        output = outputs[0] * weights[0] + outputs[1] * weights[1]
        return output, jnp.concatenate([row_max, row_sum], -1)

    def _backward(
        self, which: int, queries: Queries, keys: Keys, specs: Sequence[Spec | None]
    ) -> Arrays:
        common = self._common(queries.query, keys, which)

        def section(first: jax.Array | None, is_first: bool) -> Arrays:
            operands = (*common, first, queries.cotangent, queries.terms)
            return self._call("attention_backward", operands, specs, bwd_dkv=which == BWD_DKV)

        add = functools.partial(jax.tree.map, jnp.add)
        return _over_sections(self._sections(which), section, add)

    def bwd_dq(
        self, queries: Queries, keys: Keys, row_sums: bool = False
    ) -> tuple[jax.Array, Maybe]:
        """The queries' gradient and, if asked for, the sum of each one's logits' gradients."""
        query = self.stored.query
        specs = ((query.shape, query.dtype), ((*self.rows, 1), "float32") if row_sums else None)
        gradient, sums = self._backward(BWD_DQ, queries, keys, specs)
        return present(gradient)[..., : self.given.query.shape[-1]], sums

    def bwd_dkv(self, queries: Queries, keys: Keys, wanted: Wanted) -> Gradients:
        """The gradients of the keys and the values."""
        stored = {"key": self.stored.key, "value": self.stored.value}
        specs = [(x.shape, x.dtype) if name in wanted else None for name, x in stored.items()]
        gradients = self._backward(BWD_DKV, queries, keys, specs) if any(specs) else (None, None)
        return {
            name: None if y is None else y[..., : getattr(self.given, name).shape[-1]]
            for name, y in zip(stored, gradients, strict=True)
        }

    def _bias_gradient(self, queries: Queries, keys: Keys) -> jax.Array:
        bias = present(self.given.bias)
        splits = self.settings.bias_gradient_splits(self.given, bias, self.library.sm)
        (sums,) = self._call(
            "attention_bias_gradient",
            (*self._common(queries.query, keys, None), None, queries.cotangent, queries.terms),
            (((splits, *bias.shape), bias.dtype if splits == 1 else "float32"),),
        )
        return present(sums).sum(0).astype(bias.dtype)

    def gradients(
        self,
        residuals: Residuals,
        cotangent: jax.Array,
        wanted: Wanted,
        upstream: jax.Array | None = None,
    ) -> Gradients:
        given = self.given

        @functools.cache
        def prepared(converts: bool) -> tuple[Queries, Keys]:
            queries = self.prepare_queries(converts, residuals, cotangent, upstream)
            return queries, self.prepare_keys(converts)

        sides = prepared(self.converts)
        gradients: dict[str, Maybe] = {"scale": None}  # its gradient goes through the query's
        if "query" in wanted:
            gradients["query"] = self.bwd_dq(*sides)[0]
        gradients |= self.bwd_dkv(*sides, wanted)

        # Raising all of a query's logits together only takes weight from its sink.
        row_max, shift, delta, _ = jnp.split(sides[0].terms, 4, -1)
        together = jnp.zeros_like(delta)
        if given.sinks is not None:
            weight = jnp.exp(present(self.stored.sinks) - row_max + shift * jnp.log(2.0))
            together = jnp.where(shift == -jnp.inf, 0, delta * weight)
            gradients["sinks"] = -_sum_like(together, given.sinks)
        if "bias" in wanted and present(given.bias).shape[3] == 1:
            gradients["bias"] = _sum_like(together, present(given.bias))
        elif "bias" in wanted:
            gradients["bias"] = self._bias_gradient(*prepared(self.needs_fp16))
        return gradients


def _over_sections(
    sections: range | None,
    section: Callable[[jax.Array | None, bool], Arrays],
    merge: Callable[[Arrays, Arrays], Arrays],
) -> Arrays:
    """Merges the sections' results in float32, one after the other."""
    if sections is None:
        return section(None, True)

    def wide(results: Arrays) -> Arrays:
        return tuple(jax.tree.map(lambda y: y.astype(jnp.float32), results))

    def add(merged: Arrays, first: jax.Array) -> tuple[Arrays, None]:
        return tuple(merge(merged, wide(section(first, False)))), None

    firsts = sections.step * jnp.arange(len(sections), dtype=jnp.int32).reshape(-1, 1, 1, 1, 1)
    start = section(firsts[0], True)
    merged, _ = jax.lax.scan(add, wide(start), firsts[1:])
    return tuple(jax.tree.map(lambda y, like: y.astype(like.dtype), merged, start))


def _whole_chunks(x: jax.Array) -> jax.Array:
    return padding.pad_last_axis(x, _plan.stored_head_dim(x.shape[-1]))


def _sum_like(x: jax.Array, like: jax.Array) -> jax.Array:
    axes = tuple(axis for axis, size in enumerate(like.shape) if size == 1)
    return x.sum(axes, keepdims=True).astype(like.dtype)
