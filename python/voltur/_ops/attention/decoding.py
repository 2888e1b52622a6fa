"""A few queries on a dense cache, on the paged kernel: each sequence is one page.

There the query heads of a group share one read of their keys, and the keys are split among blocks.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from voltur import _plan
from voltur._ops.attention import reference
from voltur._ops.attention.operands import Operands, Settings
from voltur._ops.paged.attention import PagedAttention, PagedOperands
from voltur._ops.paged.visibility import Visibility
from voltur._runtime.batching import Maybe, present
from voltur._runtime.loader import Library

# Past these, the dense kernel's tiles are full enough, or its one block for each head is short.
MOST_QUERIES, MOST_ROWS, LEAST_KEYS = 16, 128, 256


def suits(op: Settings, x: Operands, sm: int) -> bool:
    (heads, queries, key_dim), (key_heads, keys, value_dim) = op.sizes(x.query), op.sizes(x.value)
    if queries > MOST_QUERIES or queries * heads > MOST_ROWS * key_heads or keys < LEAST_KEYS:
        return False
    if op.dropout_rate or (op.layout == "heads" and x.sinks is not None):
        return False
    sizes = 1, len(x.query), queries, heads, key_heads, key_dim, value_dim, keys, 1
    try:
        _plan.Paged(*sizes, True).attention(sm)
    except ValueError:
        return False
    return True


def _terms(op: Settings, x: Operands) -> tuple[Maybe, Maybe]:
    """The keys that some row of each key head sees, and a bias that hides the rest."""
    key_heads, keys, _ = op.sizes(x.key)
    shown = reference.visible(op, x)
    bias = None if x.bias is None else x.bias.astype(jnp.float32)
    flags = None
    if shown is not None:
        shown = jnp.broadcast_to(shown, (*shown.shape[:3], keys))
        flags = shown.reshape(len(shown), min(shown.shape[1], key_heads), -1, keys)
        if flags.shape[2] > 1:
            bias = jnp.where(shown, np.float32(0) if bias is None else bias, -jnp.inf)
        flags = flags.any(2, keepdims=True)
    return flags, None if bias is None else jnp.broadcast_to(bias, (*bias.shape[:3], keys))


def forward(op: Settings, library: Library, x: Operands) -> tuple[jax.Array, ...]:
    """As Attention's. The statistics serve only for the log of the softmax's denominator."""
    (heads, queries, _), (key_heads, keys, _) = op.sizes(x.query), op.sizes(x.key)
    batch, flags, bias = len(x.query), *_terms(op, x)
    query, key, value = x.query, x.key, x.value
    if op.layout == "heads":  # each key head becomes a sequence

        def by_key_head(y: jax.Array, count: int) -> jax.Array:
            y = jnp.broadcast_to(y, (batch, max(y.shape[1], count), *y.shape[2:]))
            return y.reshape(batch * key_heads, -1, *y.shape[2:])

        query, key, value = (by_key_head(y, key_heads).swapaxes(1, 2) for y in (query, key, value))
        flags, bias = jax.tree.map(lambda y: by_key_head(y, key_heads), (flags, bias))

    # The kernel is causal. With this length, the first query sees up to the last key that counts.
    ends: jax.Array | int = keys
    if flags is not None:
        each = jnp.broadcast_to(flags, (len(query), *flags.shape[1:]))  # which saves a kernel
        ends = jnp.where(each, jnp.arange(1, keys + 1, dtype=jnp.int32), 1).max((1, 2, 3))
    lengths = jnp.broadcast_to(jnp.asarray(ends + queries - 1, jnp.int32), len(query))
    operands = PagedOperands(
        *(key, value, jnp.asarray(np.arange(len(query), dtype=np.int32)[:, None]), lengths, None),
        None if x.scale is None else jnp.full(key.shape[2], x.scale.reshape(())),
        None,
        query,
        None if x.sinks is None else x.sinks.reshape(heads).astype(jnp.float32),
    )
    paged = PagedAttention(op.scale, op.soft_cap, Visibility(), op.statistics, query.dtype)
    output, lse = paged.launch(library, operands, dense=(flags, bias))

    def by_head(y: jax.Array) -> jax.Array:
        return y.swapaxes(1, 2).reshape(batch, heads, queries, math.prod(y.shape[3:]))

    output = by_head(output) if op.layout == "heads" else output
    if not op.statistics:
        return (output,)
    lse = by_head(present(lse))
    if x.query_lengths is not None:  # padding has no sink
        lse = jnp.where(jnp.arange(queries)[:, None] < x.query_lengths, lse, -jnp.inf)
    return output, jnp.concatenate([lse, (lse != -jnp.inf).astype(lse.dtype)], -1)
