"""Attention by its definition."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from voltur import _plan
from voltur._ops.attention import dropout
from voltur._ops.attention.operands import Operands, Settings
from voltur._ops.common import checks
from voltur._runtime.batching import Maybe, present


class Matmuls(NamedTuple):
    """Both give the dtype of sums."""

    scores: Callable[[jax.Array, jax.Array], jax.Array]  # of queries and keys
    weighted_sum: Callable[[jax.Array, jax.Array], jax.Array]  # of weights and values


def _scores(query: jax.Array, key: jax.Array) -> jax.Array:
    wide = checks.widened(query.dtype)
    return jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=wide)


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
XLA = Matmuls(_scores, _weighted_sum)


def _positions(op: Settings, x: Operands, first_row: jax.Array | int) -> tuple[jax.Array, ...]:
    queries, keys = (jnp.arange(op.sizes(y)[1], dtype=jnp.int32) for y in (x.query, x.key))
    return first_row + queries[:, None], keys


def _offset(x: Operands) -> jax.Array | int:
    most = _plan.MAX_QUERY_OFFSET
    return 0 if x.query_offset is None else jnp.clip(x.query_offset, -most, most)


def visible(op: Settings, x: Operands, first_row: jax.Array | int = 0) -> Maybe:
    """Whether each score counts, but for the bias, or None if all do. Its rank is 4."""
    rows, columns = _positions(op, x, first_row)
    conditions = [] if x.mask is None else [x.mask]
    if x.query_lengths is not None:
        conditions.append(rows < x.query_lengths)
    if x.key_lengths is not None:
        conditions.append(columns < x.key_lengths)
    if x.query_segments is not None:
        conditions.append(x.query_segments == present(x.key_segments))
    if min(op.before, op.after) < _plan.MAX_AXIS:
        ahead = columns - (rows + _offset(x))
        conditions.append((ahead >= -op.before) & (ahead <= op.after))
    if not conditions:
        return None
    return jnp.array(functools.reduce(operator.and_, conditions), copy=False, ndmin=4)


def _within(x: jax.Array, lengths: jax.Array | int | None) -> jax.Array:
    """Clears the rows past the lengths, which may hold NaN."""
    return x if lengths is None else jnp.where(jnp.arange(x.shape[2])[:, None] < lengths, x, 0)


def _seen(op: Settings, keys: jax.Array, x: Operands, queries: jax.Array | int) -> jax.Array:
    """Clears the keys or values that none of the first `queries` sees, which may hold NaN."""
    keys = _within(keys, x.key_lengths)
    if op.after < (keys.shape[2] if x.query_offset is None else _plan.MAX_AXIS):
        last = queries if x.query_lengths is None else jnp.clip(x.query_lengths, 0, queries)
        keys = _within(keys, last + op.after + _offset(x))
    return keys if x.mask is None else jnp.where(x.mask.any(2)[..., None], keys, 0)


def attend(
    op: Settings, x: Operands, matmuls: Matmuls = XLA, first_row: jax.Array | int = 0
) -> tuple[jax.Array, jax.Array]:
    """The output and the statistics. The operands may hold only the queries from `first_row` on."""
    query, key, value = (op.by_head(y) for y in (x.query, x.key, x.value))
    wide = checks.widened(query.dtype)
    repeats = query.shape[1] // max(key.shape[1], 1)
    if repeats != 1:
        key, value = (jnp.repeat(y, repeats, axis=1) for y in (key, value))
    alive = None if x.query_lengths is None else x.query_lengths - first_row
    key, value = (_seen(op, y, x, first_row + query.shape[2]) for y in (key, value))
    logits = matmuls.scores(_within(query, alive), key)
    logits *= op.scale if x.scale is None else op.scale * x.scale
    if op.soft_cap:
        logits = op.soft_cap * jnp.tanh(logits / op.soft_cap)
    if x.bias is not None:
        logits += x.bias.astype(wide)
    if (shown := visible(op, x, first_row)) is not None:
        logits = jnp.where(shown, logits, -jnp.inf)
    rows, columns = _positions(op, x, first_row)
    sink = jnp.asarray(-jnp.inf if x.sinks is None else x.sinks, wide)
    if x.query_lengths is not None:
        sink = jnp.where(rows < x.query_lengths, sink, -jnp.inf)
    row_max = jnp.max(logits, axis=-1, keepdims=True, initial=np.finfo(wide).min)
    row_max = jax.lax.stop_gradient(jnp.maximum(row_max, sink))
    weights = jnp.exp(logits - row_max)
    row_sum = weights.sum(axis=-1, keepdims=True) + jnp.exp(sink - row_max)
    kept = x.kept if x.seeds is None else dropout.kept(x.seeds, op.dropout_rate, rows, columns)
    if kept is not None:
        weights = jnp.where(kept, weights, 0)
    output = matmuls.weighted_sum(weights, value) / jnp.where(row_sum == 0, 1, row_sum)
    output = op.by_head(_within(output, alive)).astype(query.dtype)
    return output, jnp.concatenate([row_max, row_sum], -1)
