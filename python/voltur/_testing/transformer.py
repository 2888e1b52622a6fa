"""A transformer as a user would write it, with attention by hand and no call of ours."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur._testing.tape import PyTree

Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], jax.Array]


def by_hand(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None) -> jax.Array:
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
    if mask is not None:
        logits = jnp.where(mask, logits, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits).astype(v.dtype), v)


def _normalised(x: jax.Array) -> jax.Array:
    squares = jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True)
    return (x * jax.lax.rsqrt(squares + 1e-6)).astype(x.dtype)


@dataclass(frozen=True)
class Transformer:
    batch: int
    length: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    layers: int
    kind: str  # "encoder"; "decoder", which gives a gradient; or "decoding", one token on a cache

    def arguments(self, dtype: DTypeLike) -> PyTree:
        """The weights, the activations, and each layer's cache."""
        keys, dim = (
            iter(jax.random.split(jax.random.key(0), 6 * self.layers + 1)),
            self.width // self.heads,
        )

        def normal(*shape: int, size: float = 1) -> jax.Array:
            return (size * jax.random.normal(next(keys), shape)).astype(dtype)

        shapes = (
            *((self.width, self.width + 2 * self.key_heads * dim), (self.width, self.width)),
            *((self.width, 2 * self.hidden), (self.hidden, self.width)),
        )
        weights = [[normal(*x, size=x[0] ** -0.5) for x in shapes] for _ in range(self.layers)]
        decodes, cache = self.kind == "decoding", (self.batch, self.length, self.key_heads, dim)
        caches = [(normal(*cache), normal(*cache)) if decodes else None for _ in weights]
        return weights, normal(self.batch, 1 if decodes else self.length, self.width), caches

    def forward(
        self, weights: PyTree, x: jax.Array, caches: PyTree, attend: Attend = by_hand
    ) -> jax.Array:
        position, dim = self.length - 1, self.width // self.heads
        mask = {
            "decoder": jnp.tri(self.length, dtype=bool),
            "decoding": jnp.arange(self.length) <= position,
        }.get(self.kind)
        for (qkv, out, up, down), cache in zip(weights, caches, strict=True):
            vectors = (_normalised(x) @ qkv).reshape(*x.shape[:2], -1, dim)
            q, k, v = jnp.split(vectors, [self.heads, self.heads + self.key_heads], 2)
            if cache is not None:
                k, v = (
                    old.at[:, position].set(new[:, 0])
                    for old, new in zip(cache, (k, v), strict=True)
                )
            x += attend(q, k, v, mask).reshape(x.shape) @ out
            gate, value = jnp.split(_normalised(x) @ up, 2, -1)
            x += (jax.nn.silu(gate) * value) @ down
        return x

    def program(self, forward: Callable[..., jax.Array]) -> Callable[..., PyTree]:
        if self.kind != "decoder":
            return forward
        return jax.grad(lambda *args: jnp.square(forward(*args).astype(jnp.float32)).sum() / 2)
