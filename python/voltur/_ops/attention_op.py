"""Attention on operands of rank 4: its reference, and its calls to the handlers."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from voltur import _plan
from voltur._batching import Arrays
from voltur._ffi import call_handler
from voltur._loader import Library
from voltur._ops import checks, padding, rescale
from voltur._sharding import Axes

WEIGHT_SHIFT = 14  # the backward pass holds weights times 2^14, so that small ones survive float16


# In the order of kOrders in ffi/attention.cc: where the batch, the heads and the rows lie.
LAYOUTS = {"seq": (0, 2, 1), "heads": (0, 1, 2), "columns": (1, 2, 0)}


@dataclass(frozen=True)
class Slot:
    """Stands for packed[:, :, index], which the handlers read in place."""

    packed: jax.Array
    index: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:2], *self.packed.shape[3:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return self.packed.dtype


def _whole(x: Any) -> Any:
    return x.packed if isinstance(x, Slot) else x


class Operands(NamedTuple):
    query: Any
    key: Any
    value: Any
    bias: Any  # [batch, heads, queries, keys], broadcast over any axis
    mask: Any  # likewise
    query_lengths: Any  # int32 [batch, 1, 1, 1], broadcast over the batch
    key_lengths: Any  # likewise
    sinks: Any  # [1, heads, 1, 1]


@dataclass(frozen=True)
class Attention:
    """The results are the output and, with `statistics`, [batch, heads, queries, 2]: a query's
    weights are exp(logit - the first) / the second, which is zero if it sees nothing."""

    name: ClassVar[str] = "dot_product_attention"
    scale: float
    layout: str
    soft_cap: float  # zero for none
    before: int  # query i sees the keys from i - before to i + after
    after: int
    statistics: bool

    @property
    def recording(self) -> "Attention":
        return dataclasses.replace(self, statistics=True)

    def by_head(self, x: jax.Array) -> jax.Array:
        """As [..., heads, rows, dim]. But for columns, this is its own inverse."""
        if self.layout == "columns":
            x = x.swapaxes(0, 1)
        return x if self.layout == "heads" else x.swapaxes(-2, -3)

    def batch(self, x: jax.Array) -> int:
        return x.shape[LAYOUTS[self.layout][0]]

    def sizes(self, x: jax.Array) -> tuple[int, int, int]:
        """Heads, length and head dim."""
        _, heads, rows = LAYOUTS[self.layout]
        return x.shape[heads - 4], x.shape[rows - 4], x.shape[-1]

    def reference(self, operands: Arrays) -> Arrays:
        x = Operands(*operands)
        query, key, value = (
            _within(self.by_head(y), lengths)
            for y, lengths in zip(
                x[:3], (x.query_lengths, x.key_lengths, x.key_lengths), strict=True
            )
        )
        wide = checks.widened(query.dtype)
        repeats = query.shape[1] // max(key.shape[1], 1)
        if repeats != 1:
            key, value = (jnp.repeat(y, repeats, axis=1) for y in (key, value))
        logits = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=wide) * self.scale
        if self.soft_cap:
            logits = self.soft_cap * jnp.tanh(logits / self.soft_cap)
        if x.bias is not None:
            logits += x.bias.astype(wide)
        rows, columns = jnp.arange(query.shape[2])[:, None], jnp.arange(key.shape[2])
        banded = min(self.before, self.after) < _plan.MAX_AXIS
        alive = None if x.query_lengths is None else rows < x.query_lengths
        for visible in (
            x.mask,
            alive,
            None if x.key_lengths is None else columns < x.key_lengths,
            (columns >= rows - self.before) & (columns <= rows + self.after) if banded else None,
        ):
            if visible is not None:
                logits = jnp.where(visible, logits, -jnp.inf)
        sink = jnp.asarray(-jnp.inf if x.sinks is None else x.sinks, wide)
        if alive is not None:
            sink = jnp.where(alive, sink, -jnp.inf)
        top = jnp.max(logits, axis=-1, keepdims=True, initial=np.finfo(wide).min)
        top = jax.lax.stop_gradient(jnp.maximum(top, sink))
        weights = jnp.exp(logits - top)
        total = weights.sum(axis=-1, keepdims=True) + jnp.exp(sink - top)
        output = jnp.einsum(
            "bhqk,bhkd->bhqd", weights.astype(value.dtype), value, preferred_element_type=wide
        )
        output = _within(output / jnp.where(total == 0, 1, total), x.query_lengths)
        output = self.by_head(output).astype(query.dtype)
        return (output, jnp.concatenate([top, total], -1)) if self.statistics else (output,)

    def axes(self, operands: Arrays) -> tuple[Sequence[Axes], Sequence[Axes]]:
        table = ("batch", "heads", None, None)
        vectors = table if self.layout == "heads" else ("batch", None, "heads", None)
        return [vectors] * 3 + [table] * 5, [vectors, table][: 1 + self.statistics]

    def _stored_bias_keys(self, x: Operands) -> int | None:
        """The bias's row length in the kernel, if it is a matrix of query's dtype."""
        scores = (self.sizes(x.query)[1], self.sizes(x.key)[1])
        if x.bias is None or x.bias.dtype != x.query.dtype or x.bias.shape[2:] != scores:
            return None
        return _plan.stored_bias_keys(scores[1], x.bias.size, x.query.size)

    def _problem(self, x: Operands) -> _plan.Attention:
        heads, queries, key_dim = self.sizes(x.query)
        key_heads, keys, value_dim = self.sizes(x.value)
        pitch = self._stored_bias_keys(x)
        return _plan.Attention(
            *(1, self.batch(x.query), heads, key_heads, queries, keys, key_dim, value_dim),
            scale=self.scale,
            is_capped=bool(self.soft_cap),
            has_bias=x.bias is not None,
            bias_is_aligned=pitch is not None and pitch % 8 == 0,
            bias_varies_by_batch=x.bias is not None and len(x.bias) > 1,
            mask_varies_by_query=x.mask is not None and x.mask.shape[2] > 1,
        )

    def plan(self, operands: Arrays, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        x = Operands(*operands)
        checks.require_dtype("query", x.query, checks.HALVES)
        checks.require_dtype("bias", x.bias, checks.KERNEL_FLOATS)
        checks.require_dtype("sinks", x.sinks, checks.KERNEL_FLOATS)
        return self._problem(x).launches(sm, backward)

    def _stored(self, x: Operands) -> Operands:
        """As the handlers take them."""
        pitch = self._stored_bias_keys(x)
        return x._replace(
            query=_whole_chunks(x.query),
            key=_whole_chunks(x.key),
            value=_whole_chunks(x.value),
            bias=padding.pad_last_axis(x.bias, pitch) if pitch else x.bias,
            sinks=None if x.sinks is None else x.sinks.astype(jnp.float32),
        )

    def _call(
        self, library: Library, handler: str, x: Operands, more: Arrays, results: Arrays
    ) -> Arrays:
        return call_handler(
            library,
            handler,
            tuple(map(_whole, (*x[:7], *more))),
            results,
            scale=self.scale,
            layout=list(LAYOUTS).index(self.layout),
            soft_cap=self.soft_cap,
            before=self.before,
            after=self.after,
        )

    def _rescale(self, library: Library, array: Any, lengths: Any, key_heads: int) -> Arrays:
        """The peak of each key head, and the array as this library's tensor cores take it."""
        convert = rescale.is_needed(array, library)
        peaks, halves = call_handler(
            library,
            "attention_rescale",
            (_whole(array), lengths),
            (
                ((self.batch(array), key_heads, 1, 1), "float32"),
                (array.shape, "float16") if convert else None,
            ),
            layout=list(LAYOUTS).index(self.layout),
            slot=array.index if isinstance(array, Slot) else 0,
        )
        return peaks, halves if convert else array

    def takes_gate(self, operands: Arrays) -> bool:
        return self._problem(Operands(*operands)).takes_gate()

    def forward(self, library: Library, operands: Arrays, gate: Arrays = (None, None)) -> Arrays:
        """`gate` is one like the output, and its bias [1, heads, 1, dim]."""
        x = self._stored(Operands(*operands))
        (heads, queries, _), (key_heads, keys, value_dim) = self.sizes(x.query), self.sizes(x.value)
        key_peaks = value_peaks = None
        if rescale.is_needed(x.key, library) and _plan.fills_a_tile(queries, keys):
            key_peaks, key = self._rescale(library, x.key, x.key_lengths, key_heads)
            value_peaks, value = self._rescale(library, x.value, x.key_lengths, key_heads)
            x = x._replace(key=key, value=value)
        output, statistics = self._call(
            library,
            "attention",
            x,
            (x.sinks, key_peaks, value_peaks, *gate),
            (
                ((*x.query.shape[:-1], value_dim), x.query.dtype),
                ((self.batch(x.query), heads, queries, 2), "float32") if self.statistics else None,
            ),
        )
        return (output[..., : operands[2].shape[-1]], statistics)[: 1 + self.statistics]

    def _in_range(
        self, library: Library, x: Operands, cotangent: Any
    ) -> tuple[Operands, Any, jax.Array, jax.Array]:
        """Prepares the backward kernels' numbers for float16.

        Gives the operands, the cotangent, each key head's bound on cotangent . value, and its
        HeadFactors (see ffi/cuda/attention/attention.h).
        """
        key_heads, _, value_dim = self.sizes(x.value)
        ones = jnp.ones_like(cotangent, "float32", (self.batch(x.query), key_heads, 1, 1))
        rescaled = rescale.is_needed(x.query, library)
        arrays = [x.query, x.key, x.value, cotangent]
        lengths = [x.query_lengths, x.key_lengths, x.key_lengths, x.query_lengths]
        peaks = [ones] * 4
        for i in range(4) if rescaled else (2, 3) if x.query.dtype == jnp.float16 else ():
            peaks[i], arrays[i] = self._rescale(library, arrays[i], lengths[i], key_heads)
        query, key, value, upstream = (p / _plan.HALF_PEAK if rescaled else ones for p in peaks)
        bound = jnp.maximum(peaks[2] * peaks[3] * value_dim, 1e-30)
        logit = self.scale * query * key
        if 1e-30 < self.scale < 1e30:
            logit = jnp.maximum(logit, 1e-30)  # a hidden score is -inf before it is scaled
        unit = bound * 2.0**-WEIGHT_SHIFT
        factors = [logit, value / bound * upstream, unit, self.scale * key * unit]
        factors += [self.scale * query * unit, upstream * 2.0**-WEIGHT_SHIFT]
        x = x._replace(query=arrays[0], key=arrays[1], value=arrays[2])
        return x, arrays[3], bound, jnp.concatenate(factors, -1)

    def backward(
        self,
        library: Library,
        operands: Arrays,
        recorded: Arrays,
        cotangents: Arrays,
        wanted: Sequence[bool],
    ) -> Arrays:
        output, statistics = recorded
        products = output.astype(jnp.float32) * cotangents[0].astype(jnp.float32)
        return self.gradients(library, operands, statistics, cotangents[0], products, wanted)

    def gradients(
        self,
        library: Library,
        operands: Arrays,
        statistics: jax.Array,
        upstream: jax.Array,
        products: jax.Array,
        wanted: Sequence[bool],
    ) -> Arrays:
        """From the output's cotangent, and its float32 products with the output."""
        given, want = Operands(*operands), Operands(*wanted)
        top, total = jnp.split(statistics, 2, -1)
        alive = total != 0
        # Or XLA takes this sum inside the concatenation below, at a fifth of the speed.
        sums = jax.lax.optimization_barrier(products.sum(-1, keepdims=True))
        delta = jnp.where(alive, self.by_head(sums), 0)

        x, cotangent, bound, factors = self._in_range(
            library, self._stored(given), _whole_chunks(upstream)
        )
        shift = jnp.where(alive, WEIGHT_SHIFT - jnp.log2(total), -jnp.inf)
        share = delta / jnp.repeat(bound, delta.shape[1] // bound.shape[1], axis=1)
        more = (cotangent, jnp.concatenate([top, shift, share, 0 * share], -1), factors)

        # Separate calls, so that XLA drops those whose results go unused.
        gradients: list[Any] = [None] * len(given)
        for indices in ([0], [1, 2]):
            if any(want[i] for i in indices):
                kinds = tuple((x[i].shape, upstream.dtype) if want[i] else None for i in indices)
                results = self._call(library, "attention_backward", x, more, kinds)
                for i, y in zip(indices, results, strict=True):
                    gradients[i] = None if y is None else y[..., : given[i].shape[-1]]

        # Raising all of a query's logits together only takes weight from its sink.
        together = jnp.zeros_like(delta)
        if x.sinks is not None:
            together = jnp.where(alive, delta * jnp.exp(x.sinks - top) / total, 0)
            gradients[7] = -_sum_like(together, given.sinks)
        if want.bias and given.bias.shape[3] == 1:
            gradients[3] = _sum_like(together, given.bias)
        elif want.bias:
            splits = self._problem(given).bias_gradient_splits(
                library.sm, *(n > 1 for n in x.bias.shape[:3])
            )
            kind = ((splits, *given.bias.shape), given.bias.dtype if splits == 1 else "float32")
            (sums,) = self._call(library, "attention_bias_gradient", x, more, (kind,))
            gradients[3] = sums.sum(0).astype(given.bias.dtype)
        return tuple(gradients)


def _within(x: jax.Array, lengths: jax.Array | None) -> jax.Array:
    """Clears the rows past the lengths, which may hold NaN."""
    return x if lengths is None else jnp.where(jnp.arange(x.shape[2])[:, None] < lengths, x, 0)


def _whole_chunks(x: jax.Array) -> jax.Array:
    return padding.pad_last_axis(x, _plan.stored_head_dim(x.shape[-1]))


def _sum_like(x: jax.Array, like: jax.Array) -> jax.Array:
    axes = tuple(axis for axis, size in enumerate(like.shape) if size == 1)
    return x.sum(axes, keepdims=True).astype(like.dtype)
