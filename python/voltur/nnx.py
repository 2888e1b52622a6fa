"""Flax NNX modules, and attention for its layers. They need the `flax` extra."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import mhc as _mhc
from voltur._ops.attention import morpho as _morpho
from voltur._ops.attention import stock as _stock
from voltur._ops.common import checks as _checks
from voltur._runtime import dispatch as _dispatch

try:
    from flax import nnx as _nnx
    from flax.nnx.nn.dtypes import promote_dtype as _promote_dtype
except ImportError as error:
    raise ImportError(
        f'voltur.nnx needs Flax: run `pip install flax "jax[cuda12]"` ({error})'
    ) from error

__all__ = ["HyperConnection", "MorphoAttention", "attention_fn"]


class MorphoAttention(_nnx.Module):
    """`voltur.morpho_attention` with float32 parameters. It computes in `dtype`."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        cube_m: int,
        scale: float = 1.0,
        causal: bool = False,
        dtype: DTypeLike = jnp.float16,
        *,
        rngs: _nnx.Rngs,
        precision: jax.lax.PrecisionLike = None,
        implementation: str | None = None,
    ) -> None:
        gates = _checks.count("num_heads", num_heads), _checks.count("cube_m", cube_m)
        if _checks.count("dim", dim) % num_heads:
            raise ValueError(f"num_heads is {num_heads}; expected a divisor of dim, {dim}")
        normal = _nnx.initializers.normal(dim**-0.5)
        self.w_phi = _nnx.Param(normal(rngs.params(), (dim, num_heads * cube_m), jnp.float32))
        self.w_v = _nnx.Param(normal(rngs.params(), (dim, dim), jnp.float32))
        self.gate_q, self.gate_k = (_nnx.Param(jnp.ones(gates, jnp.float32)) for _ in range(2))
        self.num_heads, self.cube_m, self.scale, self.causal = num_heads, cube_m, scale, causal
        self.dtype, self.precision, self.implementation = dtype, precision, implementation

    def __call__(self, x: jax.Array) -> jax.Array:
        x, w_phi, w_v = (y.astype(self.dtype) for y in (x, self.w_phi[...], self.w_v[...]))
        return _morpho.morpho_attention(
            *(x, w_phi, self.gate_q[...], self.gate_k[...], w_v, self.num_heads, self.cube_m),
            scale=self.scale,
            causal=self.causal,
            precision=self.precision,
            implementation=self.implementation,
        )


class HyperConnection(_nnx.Module):
    """Wraps a sublayer on [..., dim] for a residual [..., streams, dim].

    It starts near a plain residual connection: the sublayer reads the streams' mean, each stream
    gets its whole output, and they hardly mix. Further arguments of a call go to the sublayer.
    """

    def __init__(
        self,
        sublayer: Callable[..., jax.Array],
        dim: int,
        streams: int = 4,
        *,
        sinkhorn_repeat: int = 10,
        rngs: _nnx.Rngs,
        implementation: str | None = None,
    ) -> None:
        n = _checks.count("streams", streams)
        shape = (n * (n + 2), n * _checks.count("dim", dim))
        self.fn = _nnx.Param(
            jax.random.normal(rngs.params(), shape, jnp.float32) * shape[1] ** -0.5
        )
        self.scale = _nnx.Param(jnp.full(3, 0.01, jnp.float32))
        pre = jnp.full(n, -jnp.log(max(n - 1, 0.01)))
        base = jnp.concatenate([pre, jnp.zeros(n), 4 * jnp.eye(n).reshape(-1)])
        self.base = _nnx.Param(base.astype(jnp.float32))
        self.sublayer, self.sinkhorn_repeat = sublayer, sinkhorn_repeat
        self.implementation = implementation

    def __call__(self, residual: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        x, post_mix, comb_mix = _mhc.pre(
            *(residual, self.fn[...], self.scale[...], self.base[...]),
            post_mult=2.0,
            sinkhorn_repeat=self.sinkhorn_repeat,
            implementation=self.implementation,
        )
        output = self.sublayer(x, *args, **kwargs).astype(residual.dtype)
        return _mhc.post(output, residual, post_mix, comb_mix, implementation=self.implementation)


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
    promote_dtype: Any = _promote_dtype,
    is_causal: bool = False,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`flax.nnx.dot_product_attention`, for the `attention_fn` of `nnx.MultiHeadAttention`.

    Weights to sow go to Flax's own function, with a warning.
    """
    if module is not None:
        reason = "the kernels store no weights to sow"
        _dispatch.decline("attention_fn", implementation, reason, "Flax")
        stock: Callable[..., jax.Array] = _nnx.dot_product_attention
        return stock(
            *(query, key, value, bias, mask, broadcast_dropout, dropout_rng, dropout_rate),
            *(deterministic, dtype, precision, module, promote_dtype),
            **({"is_causal": True} if is_causal else {}),  # which older versions lack
        )
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    return _stock.flax_attention(
        *(query, key, value, bias, mask),
        broadcast_dropout=broadcast_dropout,
        dropout_rng=dropout_rng,
        dropout_rate=0.0 if deterministic else dropout_rate,
        precision=precision,
        is_causal=is_causal,
        implementation=implementation,
    )
