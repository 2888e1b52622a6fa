"""What the general path knows of its tiles of 32 x 32 scores before it starts.

XLA computes all this. It fuses the packing with whatever makes the mask, and shares the results
among the passes and the layers that have the same mask.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from voltur import _plan
from voltur._ops.attention import reference
from voltur._ops.attention.operands import Operands, Settings
from voltur._runtime.batching import Maybe

TILE = 32
# A logit this far below its row's largest has a weight of exactly zero in float32.
NEGLIGIBLE = 200


class Tiles(NamedTuple):
    """Booleans that broadcast to [batch, heads, tiles of queries, tiles of keys]."""

    live: jax.Array  # some score may count
    plain: jax.Array  # none is hidden, and the bias is zero


def _tiled(x: jax.Array, axis: int) -> jax.Array:
    """Splits an axis into tiles. Repeating the last entry changes no maximum or conjunction."""
    if x.shape[axis] == 1:
        return jnp.expand_dims(x, axis + 1)
    padding = [(0, -size % TILE if i == axis else 0) for i, size in enumerate(x.shape)]
    return jnp.pad(x, padding, "edge").reshape(*x.shape[:axis], -1, TILE, *x.shape[axis + 1 :])


def packed(mask: jax.Array) -> jax.Array:
    """An int32 for each key and each 32 queries, with a bit for each query."""
    if mask.shape[2] == 1:
        return -mask.astype(jnp.int32)
    bits = np.left_shift(np.int32(1), np.arange(TILE, dtype=np.int32))[:, None]
    return jnp.where(_tiled(mask, 2), bits, 0).sum(3, dtype=jnp.int32)


def _of_mask(words: jax.Array) -> Tiles:
    tiles = _tiled(words, 3)
    return Tiles((tiles != 0).any(4), (tiles == -1).all(4))


def _of_segments(queries: jax.Array, keys: jax.Array) -> Tiles:
    queries, keys = _tiled(queries, 2), _tiled(keys, 3)
    live = (queries.min(3) <= keys.max(4)) & (keys.min(4) <= queries.max(3))
    return Tiles(live, (queries.max(3) == keys.min(4)) & (queries.min(3) == keys.max(4)))


def _largest_product(op: Settings, x: Operands) -> jax.Array | float:
    """A bound on the logits before the bias."""
    if op.soft_cap:
        return op.soft_cap
    query, key = (
        jnp.sqrt(jnp.square(y.astype(jnp.float32)).sum(-1).max() + 1e-30) for y in (x.query, x.key)
    )
    return query * key * abs(op.scale) * (1 if x.scale is None else x.scale)


def _of_bias(op: Settings, x: Operands, bias: jax.Array) -> Tiles:
    """A tile is not live if no product could lift one of its logits near its row's largest."""
    plain = _tiled(_tiled(bias == 0, 3).all(4), 2).all(3)
    shown = reference.visible(op, x)
    given = max(bias.size, 0 if x.mask is None else x.mask.size)
    if shown is not None and math.prod(jnp.broadcast_shapes(shown.shape, bias.shape)) > given:
        return Tiles(jnp.ones_like(plain), plain)  # the rest could take quadratic memory
    seen = bias if shown is None else jnp.where(shown, bias, -jnp.inf)
    highest = _tiled(seen, 3).max(4).astype(jnp.float32)
    row_max = highest.max(3, keepdims=True)
    below = highest - (row_max - 2.0**-20 * jnp.abs(row_max))  # float32 rounds the logits
    below = _tiled(jnp.where(highest == -jnp.inf, -jnp.inf, below), 2).max(3)
    hidden = (below == -jnp.inf) | (below < -2.02 * _largest_product(op, x) - NEGLIGIBLE)
    return Tiles(~hidden, plain)


def tiles(op: Settings, x: Operands, words: Maybe) -> Tiles | None:
    """`words` are those of the mask. Gives None if nothing is known."""
    found = [] if words is None else [_of_mask(words)]
    if x.query_segments is not None and x.key_segments is not None:
        found.append(_of_segments(x.query_segments, x.key_segments))
    if x.bias is not None and op.bias_may_mask(x):
        found.append(_of_bias(op, x, x.bias))
    elif x.bias is not None and found:
        found.append(Tiles(jnp.array(True), jnp.array(False)))
    if not found:
        return None
    return Tiles._make(functools.reduce(jnp.logical_and, each) for each in zip(*found, strict=True))


def column_ranges(known: Tiles, queries: int, keys: int, transposed: bool) -> jax.Array:
    """A ColumnRange (ffi/cuda/attention/attention.h) for each tile of rows."""
    live, plain = (x.swapaxes(2, 3) if transposed else x for x in jnp.broadcast_arrays(*known))
    rows, columns = (-(-n // TILE) for n in ((keys, queries) if transposed else (queries, keys)))
    width = TILE * columns // live.shape[3]  # a broadcast axis is one wide tile
    starts = width * jnp.arange(live.shape[3], dtype=jnp.int32)

    def end_of(chosen: jax.Array) -> jax.Array:
        return jnp.where(chosen, starts + width, 0).max(3, keepdims=True)

    begin = jnp.where(live, starts, _plan.MAX_AXIS + 1).min(3, keepdims=True)
    plain_end = end_of(plain)  # of the last run
    parts = [begin, end_of(live), end_of(~plain & (starts < plain_end)), plain_end]
    return jnp.broadcast_to(jnp.concatenate(parts, 3), (*live.shape[:2], rows, len(parts)))
