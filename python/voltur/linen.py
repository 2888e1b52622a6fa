"""Attention for Flax linen. It needs the `flax` extra."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur._ops.attention import stock as _stock
from voltur._runtime import dispatch as _dispatch

try:
    from flax import linen as _linen
except ImportError as error:
    raise ImportError(
        f'voltur.linen needs Flax: run `pip install flax "jax[cuda12]"` ({error})'
    ) from error

__all__ = ["attention_fn"]


def attention_fn(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`flax.linen.dot_product_attention`, for the `attention_fn` of its attention layers.

    Weights to sow and custom einsums go to Flax's own function, with a warning.
    """
    own = (module, einsum_dot_general, qk_attn_weights_einsum, attn_weights_value_einsum)
    if any(x is not None for x in own):
        reason = "the kernels store no weights to sow, and take no custom einsum"
        _dispatch.decline("attention_fn", implementation, reason, "Flax")
        stock: Callable[..., jax.Array] = _linen.dot_product_attention
        return stock(
            *(query, key, value, bias, mask, broadcast_dropout, dropout_rng, dropout_rate),
            *(deterministic, dtype, precision, module, force_fp32_for_softmax, *own[1:]),
        )
    query, key, value = _linen.dtypes.promote_dtype(query, key, value, dtype=dtype)
    output = _stock.flax_attention(
        *(query, key, value, bias, mask),
        broadcast_dropout=broadcast_dropout,
        dropout_rng=dropout_rng,
        dropout_rate=0.0 if deterministic else dropout_rate,
        precision=precision,
        implementation=implementation,
    )
    # Our softmax is always float32. Flax's then widens the result too.
    return output.astype(jnp.float32) if force_fp32_for_softmax else output
