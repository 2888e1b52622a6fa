"""Dot-product attention."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from voltur import _call, _plan
from voltur._call import Operands
from voltur._loader import Library
from voltur._ops import checks


@dataclass(frozen=True)
class Attention:
    """Operands: query, key, value, bias and mask, all of rank 4."""

    name: ClassVar[str] = "dot_product_attention"
    scale: float
    heads_first: bool

    def _by_head(self, x: jax.Array) -> jax.Array:
        return x if self.heads_first else x.swapaxes(1, 2)

    def sizes(self, x: jax.Array) -> tuple[int, int, int]:
        """Heads, length and head dim."""
        first, second, dim = x.shape[-3:]
        return (first, second, dim) if self.heads_first else (second, first, dim)

    def reference(self, operands: Operands) -> jax.Array:
        query, key, value = map(self._by_head, operands[:3])
        bias, mask = operands[3:]
        wide = jnp.promote_types(query.dtype, jnp.float32)
        repeats = query.shape[1] // max(key.shape[1], 1)
        key, value = (jnp.repeat(x, repeats, axis=1) for x in (key, value))
        logits = jnp.einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=wide) * self.scale
        if bias is not None:
            logits += bias.astype(wide)
        if mask is not None:
            logits = jnp.where(mask, logits, -jnp.inf)
        top = jnp.max(logits, axis=-1, keepdims=True, initial=np.finfo(wide).min)
        weights = jnp.exp(logits - jax.lax.stop_gradient(top))
        total = weights.sum(axis=-1, keepdims=True)
        output = jnp.einsum(
            "bhqk,bhkd->bhqd", weights.astype(value.dtype), value, preferred_element_type=wide
        )
        return self._by_head(output / jnp.where(total == 0, 1, total)).astype(query.dtype)

    def _stored_bias_keys(self, operands: Operands) -> int | None:
        """The row length at which the bias goes to the kernel, if it is a float16 matrix."""
        query, key, _, bias, _ = operands
        scores = (self.sizes(query)[1], self.sizes(key)[1])
        if bias is None or bias.dtype != jnp.float16 or bias.shape[2:] != scores:
            return None
        return _plan.stored_bias_keys(scores[1], bias.size, query.size)

    def plan(self, operands: Operands, sm: int) -> _plan.Launch:
        query, _, value, bias, mask = operands
        checks.require_dtype("query", query, ["float16"])
        checks.require_dtype("bias", bias, checks.KERNEL_FLOATS)
        heads, queries, key_dim = self.sizes(query)
        _, keys, value_dim = self.sizes(value)
        has_bias, pitch = bias is not None, self._stored_bias_keys(operands)
        return _plan.attention(
            *(sm, query.shape[0], heads, queries, keys, key_dim, value_dim, self.scale, has_bias),
            bias_is_aligned=pitch is not None and pitch % 8 == 0,
            bias_varies_by_batch=has_bias and bias.shape[0] > 1,
            mask_varies_by_query=mask is not None and mask.shape[2] > 1,
        )

    def kernel(self, operands: Operands, library: Library) -> jax.Array:
        query, key, value = (
            checks.pad_last_axis(x, _plan.stored_head_dim(x.shape[-1])) for x in operands[:3]
        )
        bias, mask = operands[3:]
        if pitch := self._stored_bias_keys(operands):
            bias = checks.pad_last_axis(bias, pitch)
        (output,) = _call.call_handler(
            library,
            "attention",
            (query, key, value, bias, mask),
            [jax.ShapeDtypeStruct((*query.shape[:-1], value.shape[-1]), query.dtype)],
            scale=np.float32(self.scale),
            heads_first=self.heads_first,
        )
        return output[..., : operands[2].shape[-1]]


def _check_sizes(op: Attention, query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    axes = "[..., heads, length, dim]" if op.heads_first else "[..., length, heads, dim]"
    if query.ndim < 3:
        raise ValueError(f"query has shape {query.shape}; expected {axes}")
    if (
        key.ndim != query.ndim
        or key.shape[:-3] != query.shape[:-3]
        or key.shape[-1] != query.shape[-1]
    ):
        raise ValueError(
            f"key has shape {key.shape}; expected {axes} with the batch axes and dim of "
            f"query, which is {query.shape}"
        )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"value has shape {value.shape}; expected key's {key.shape} but for the last axis"
        )
    heads, key_heads = op.sizes(query)[0], op.sizes(key)[0]
    if heads != key_heads and (key_heads == 0 or heads % key_heads):
        raise ValueError(f"key has {key_heads} heads; expected a divisor of query's {heads}")


def _per_score(name: str, x: jax.Array, scores: tuple[int, ...]) -> jax.Array:
    shape = (1,) * (len(scores) - x.ndim) + x.shape
    if x.ndim > len(scores) or any(
        n not in (1, full) for n, full in zip(shape, scores, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {x.shape}; expected one that broadcasts to "
            f"[..., heads, queries, keys] = {scores}"
        )
    return x.reshape(shape)


def _over_batch_axes(op: Attention, implementation: str | None, operands: Operands) -> Any:
    """Runs the op, which takes one batch axis, on any number of them."""
    rank = operands[0].ndim
    if rank == 3:
        return _call.run(op, implementation, jax.tree.map(lambda x: x[None], operands))[0]
    if rank == 4:
        return _call.run(op, implementation, operands)
    size = operands[0].shape[0]
    axes = tuple(0 if x is not None and x.shape[0] == size else None for x in operands)
    operands = jax.tree.map(lambda x: x if x.shape[0] == size else x[0], operands)
    return jax.vmap(functools.partial(_over_batch_axes, op, implementation), (axes,))(operands)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    layout: str = "seq",
    implementation: str | None = None,
) -> jax.Array:
    """softmax(scale * query key^T + bias) value, over the keys that `mask` leaves visible.

    A query that sees no key gives zeros. A bias of -inf hides a key as the mask does.

    Args:
        query: [..., queries, heads, dim], or [..., heads, queries, dim] if `layout` is "heads".
        key: Like `query`, with a length of its own and a number of heads that divides `query`'s.
        value: Like `key`, with a dim of its own.
        bias: Broadcasts to [..., heads, queries, keys].
        mask: Boolean, true where a key is visible. Broadcasts as `bias` does.
        scale: By default 1 / sqrt(dim).
        layout: "seq" or "heads". Both are read in place.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".

    Returns:
        An array like `query`, with `value`'s dim.
    """
    query = checks.floating("query", query)
    key = checks.like("key", key, "query", query)
    value = checks.like("value", value, "query", query)
    if scale is None:
        scale = max((*query.shape[-1:], 1)) ** -0.5
    heads_first = checks.one_of("layout", layout, ("seq", "heads")) == "heads"
    op = Attention(checks.number("scale", scale), heads_first)
    _check_sizes(op, query, key, value)
    scores = (*query.shape[:-3], *op.sizes(query)[:2], op.sizes(key)[1])
    if bias is not None:
        bias = _per_score("bias", checks.floating("bias", bias), scores)
    if mask is not None:
        mask = _per_score("mask", checks.array("mask", mask), scores)
        if mask.dtype != jnp.bool_:
            raise TypeError(f"mask has dtype {mask.dtype}; expected bool")
    output: jax.Array = _over_batch_axes(op, implementation, (query, key, value, bias, mask))
    return output
