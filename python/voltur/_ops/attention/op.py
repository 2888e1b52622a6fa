"""Attention on operands of rank 4, and its reference."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from voltur import _plan
from voltur._ops.attention.calls import Calls
from voltur._ops.attention.operands import Operands, Settings
from voltur._ops.common import checks
from voltur._runtime.loader import Library
from voltur._runtime.op import Gradients, OpAxes, Residuals, Wanted
from voltur._runtime.sharding import Axes


@dataclass(frozen=True)
class Attention(Settings):
    """The results are the output and, with `statistics`, [batch, heads, queries, 2]: a query's
    weights are exp(logit - the first) / the second, which is zero if it sees nothing."""

    name: ClassVar[str] = "dot_product_attention"

    @property
    def with_residuals(self) -> "Attention":
        return dataclasses.replace(self, statistics=True)

    def _seen(self, keys: jax.Array, x: Operands, queries: int) -> jax.Array:
        """Clears the keys or values that no query sees, which may hold NaN."""
        keys = _within(keys, x.key_lengths)
        if self.after < keys.shape[2]:
            last = queries if x.query_lengths is None else jnp.clip(x.query_lengths, 0, queries)
            keys = _within(keys, last + self.after)
        return keys if x.mask is None else jnp.where(x.mask.any(2)[..., None], keys, 0)

    def reference(self, operands: Operands) -> tuple[jax.Array, ...]:
        x = operands
        query, key, value = (self.by_head(y) for y in (x.query, x.key, x.value))
        wide = checks.widened(query.dtype)
        repeats = query.shape[1] // max(key.shape[1], 1)
        if repeats != 1:
            key, value = (jnp.repeat(y, repeats, axis=1) for y in (key, value))
        query = _within(query, x.query_lengths)
        key, value = (self._seen(y, x, query.shape[2]) for y in (key, value))
        logits = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=wide)
        logits *= self.scale if x.scale is None else self.scale * x.scale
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
        row_max = jnp.max(logits, axis=-1, keepdims=True, initial=np.finfo(wide).min)
        row_max = jax.lax.stop_gradient(jnp.maximum(row_max, sink))
        weights = jnp.exp(logits - row_max)
        row_sum = weights.sum(axis=-1, keepdims=True) + jnp.exp(sink - row_max)
        output = _weighted_sum(weights, value) / jnp.where(row_sum == 0, 1, row_sum)
        output = _within(output, x.query_lengths)
        output = self.by_head(output).astype(query.dtype)
        return (output, jnp.concatenate([row_max, row_sum], -1)) if self.statistics else (output,)

    def axes(self, operands: Operands) -> OpAxes:
        table: Axes = ("batch", "heads", None, None)
        vectors = table if self.layout == "heads" else ("batch", None, "heads", None)
        axes = dict.fromkeys(Operands._fields, table) | dict.fromkeys(
            ("query", "key", "value"), vectors
        )
        return axes, [vectors, table][: 1 + self.statistics]

    def plan(self, operands: Operands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        x = operands
        checks.require_tensor_dtype("query", x.query, backward)
        checks.require_dtype("bias", x.bias, checks.KERNEL_FLOATS)
        launches = self.problem(x).launches(sm, backward)
        if backward and x.bias is not None and x.bias.shape[3] > 1:
            self.bias_gradient_splits(x, x.bias, sm)  # which refuses too many blocks
        return launches

    def forward(self, library: Library, operands: Operands) -> tuple[jax.Array, ...]:
        return Calls(self, library, operands).forward()

    def backward(
        self,
        library: Library,
        operands: Operands,
        residuals: Residuals,
        cotangents: tuple[jax.Array, ...],
        wanted: Wanted,
    ) -> Gradients:
        return Calls(self, library, operands).gradients(residuals, cotangents[0], wanted)


def _within(x: jax.Array, lengths: jax.Array | int | None) -> jax.Array:
    """Clears the rows past the lengths, which may hold NaN."""
    return x if lengths is None else jnp.where(jnp.arange(x.shape[2])[:, None] < lengths, x, 0)


@jax.custom_jvp
def _weighted_sum(weights: jax.Array, value: jax.Array) -> jax.Array:
    """Rounds the weights to the values' dtype, but not their gradients, which nearly cancel."""
    return jnp.einsum(
        "bhqk,bhkd->bhqd", weights.astype(value.dtype), value, preferred_element_type=weights.dtype
    )


_weighted_sum.defjvps(
    lambda tangent, _, weights, value: tangent @ value.astype(weights.dtype),
    lambda tangent, _, weights, value: _weighted_sum.fun(weights, tangent),
)
