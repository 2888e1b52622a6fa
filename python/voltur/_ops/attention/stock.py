"""Attention with the results of `jax.nn` and the frameworks.

They give a hidden key the lowest finite logit, so a query that sees no key weighs all keys alike.
"""

from typing import Any

import jax
import jax.numpy as jnp

from voltur._ops.attention import dropout
from voltur._ops.attention.dot_product import band, dot_product_attention
from voltur._ops.common import checks
from voltur._runtime import call


def program_precision(precision: jax.lax.PrecisionLike = None) -> jax.lax.PrecisionLike:
    """That of a plain matmul here. To our ops, None would keep float32 off the tensor cores."""
    return precision or jax.config.jax_default_matmul_precision or "default"


@call.usual_promotion()
def attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    is_causal: bool = False,
    key_value_seq_lengths: jax.Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    **options: Any,
) -> Any:
    """As `dot_product_attention`, without sinks, segments, an offset or a residual."""
    length, head = (-2, -3) if options.get("layout") == "heads" else (-3, -2)
    by_position: dict[str, Any] = {
        "is_causal": is_causal,
        "key_value_seq_lengths": key_value_seq_lengths,
        "local_window_size": local_window_size,
    }
    mask = None if mask is None else checks.array("mask", mask).astype(bool)
    has_spans = key_value_seq_lengths is not None or local_window_size is not None
    if (mask is None and not has_spans) or 0 in key.shape:
        return dot_product_attention(query, key, value, bias, mask, **by_position, **options)

    rows, columns = jnp.arange(query.shape[length])[:, None], jnp.arange(key.shape[length])
    shown = jnp.array(True if mask is None else mask, copy=False, ndmin=query.ndim)
    if is_causal or local_window_size is not None:
        before, after = band(is_causal, local_window_size)
        shown &= (columns - rows >= -before) & (columns - rows <= after)
    if key_value_seq_lengths is not None:
        shown &= columns < key_value_seq_lengths[..., None, None, None]
    empty = ~shown.any(-1, keepdims=True)

    if options.get("dropout_rate") or (bias is None and not has_spans):
        # Such a query becomes zeros, and sees every key. That costs no pass over the values.
        query = jnp.where(empty.swapaxes(-2, length), 0, query)
        bias = None if bias is None else jnp.where(empty, 0, bias)
        return dot_product_attention(query, key, value, bias, shown | empty, **options)

    output = dot_product_attention(query, key, value, bias, mask, **by_position, **options)
    if (lengths := options.get("query_seq_lengths")) is not None:
        empty &= rows < lengths[..., None, None, None]
    mean = checks.wide(value).mean(length, keepdims=True).astype(value.dtype)
    mean = jnp.repeat(mean, query.shape[head] // key.shape[head], head)
    return jnp.where(empty.swapaxes(-2, length), mean, output)


def flax_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    *,
    broadcast_dropout: bool,
    dropout_rng: jax.Array | None,
    dropout_rate: float,
    precision: jax.lax.PrecisionLike,
    **options: Any,
) -> jax.Array:
    """On promoted arrays. The kernels draw a mask for each head, which takes Flax longer than
    attention itself."""
    drawn: jax.Array | dropout.Kept | None = dropout_rng
    if dropout_rate and dropout_rng is not None and broadcast_dropout:
        shape = *(1,) * (query.ndim - 2), query.shape[-3], key.shape[-3]
        drawn = dropout.Kept(jax.random.bernoulli(dropout_rng, 1.0 - dropout_rate, shape))
    result: jax.Array = attention(
        *(query, key, value, bias, mask),
        dropout_rate=dropout_rate,
        dropout_key=drawn,
        precision=program_precision(precision),
        **options,
    )
    return result
