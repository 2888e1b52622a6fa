"""Dot-product attention's arguments."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from voltur import _plan
from voltur._ops.attention import dropout
from voltur._ops.attention.op import Attention
from voltur._ops.attention.operands import Operands
from voltur._ops.common import checks
from voltur._runtime import call, precisions


def _check_sizes(op: Attention, query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    axes = "[..., heads, length, dim]" if op.layout == "heads" else "[..., length, heads, dim]"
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
    if len(scores) == 3 and shape[:-3] == (1,):  # jax.nn gives unbatched arrays a batch axis
        shape = shape[1:]
    if len(shape) > len(scores) or any(
        n not in (1, full) for n, full in zip(shape, scores, strict=True)
    ):
        raise ValueError(
            f"{name} has shape {x.shape}; expected one that broadcasts to "
            f"[..., heads, queries, keys] = {scores}"
        )
    return x.reshape(shape)


def _like_query(x: jax.Array, query: jax.Array) -> jax.Array:
    """jax.nn lets each of the three leave out a batch axis of size 1."""
    if (x.ndim, query.ndim) == (4, 3) and len(x) == 1:
        return x[0]
    return x[None] if (x.ndim, query.ndim) == (3, 4) and len(query) == 1 else x


def _added(name: str, value: object, query: jax.Array) -> jax.Array:
    """A term of the logits. One in a dtype that the kernels lack takes that of the logits."""
    x = checks.array(name, value)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        x = checks.floating(name, x)
    suits = x.dtype.name in checks.KERNEL_FLOATS and not jax.typeof(x).weak_type
    return x if suits else x.astype(checks.widened(query.dtype))


def _mask(value: object) -> jax.Array:
    """Flax makes masks of zeros and ones. An additive one would mean the opposite."""
    mask = checks.array("mask", value)
    if mask.dtype == jnp.bool_:
        return mask
    if not isinstance(value, jax.core.Tracer) and np.any(np.asarray(value) < 0):
        raise ValueError("mask has negative entries; expected zeros and ones. Pass it as bias")
    return mask.astype(jnp.bool_)


def _traced_scale(scale: jax.Array, query: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The kernels take a positive factor. The query takes its sign, and so gives its gradient."""
    size = jnp.abs(jax.lax.stop_gradient(scale)).astype(checks.widened(query.dtype))
    size = jnp.where(size == 0, 1, jnp.clip(size, 1e-29, 1e29))
    with call.usual_promotion():
        return size.reshape((1,) * query.ndim), (checks.wide(query) * (scale / size)).astype(
            query.dtype
        )


def _lengths(name: str, value: object, batch: tuple[int, ...], most: int) -> jax.Array | None:
    if value is None:
        return None
    lengths = checks.indices(name, value, 0, most)
    if batch or lengths.shape != (1,):  # which jax.nn takes for unbatched arrays
        checks.shaped(name, lengths, batch)
    return lengths.reshape(*batch, 1, 1, 1)


def _offset(value: object, batch: tuple[int, ...]) -> jax.Array:
    most = _plan.MAX_QUERY_OFFSET
    offset = checks.indices("query_offset", value, -most, most)
    if offset.shape not in ((), batch):
        raise ValueError(f"query_offset has shape {offset.shape}; expected () or {batch}")
    return offset.reshape(*(offset.shape or (1,) * len(batch)), 1, 1, 1)


def _segments(value: object, scores: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Of the queries and of the keys."""
    *batch, _, queries, keys = scores
    is_pair = isinstance(value, tuple) and len(value) == 2 and np.ndim(value[0]) > 0

    def checked(given: object, length: int) -> jax.Array:
        is_wide = isinstance(given, np.ndarray) and given.dtype in (np.int64, np.uint64)
        if is_wide and np.any(given != np.asarray(given).astype(np.int32)):
            raise ValueError("segment_ids has entries that int32 cannot hold")
        ids = checks.array("segment_ids", given)
        if not (jnp.issubdtype(ids.dtype, jnp.integer) or ids.dtype == jnp.bool_):
            raise TypeError(f"segment_ids has dtype {ids.dtype}; expected an integer dtype")
        if ids.shape not in ((length,), (*batch, length), (*(1 for _ in batch), length)):
            raise ValueError(
                f"segment_ids has shape {ids.shape}; expected {(*batch, length)}. If the queries "
                "and the keys differ in length, pass a tuple of two arrays"
            )
        return jnp.array(ids, jnp.int32, copy=False, ndmin=len(batch) + 1)

    first, second = cast(tuple[object, object], value) if is_pair else (value, value)
    return checked(first, queries)[..., None, :, None], checked(second, keys)[..., None, None, :]


def _rate(value: object) -> float:
    rate = checks.number("dropout_rate", value)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_rate is {rate}; expected a number from 0 to 1")
    return rate


def _with_dropout(
    operands: Operands, key: object, broadcast: bool, scores: tuple[int, ...]
) -> Operands:
    if isinstance(key, dropout.Kept):
        return operands._replace(kept=_per_score("the dropout mask", key.mask, scores))
    if key is None:
        raise ValueError("dropout_rate is not zero, so dropout_key must be a JAX random key")
    heads = [1 if broadcast else size for size in scores[:-2]]
    return operands._replace(seeds=dropout.draw_seeds(checks.array("dropout_key", key), heads))


def band(is_causal: bool, window: int | tuple[int, int] | None) -> tuple[int, int]:
    """How many keys a query sees before and after its own position."""
    limit = _plan.MAX_AXIS
    sides = (limit, limit) if window is None else window
    try:
        before, after = map(
            operator.index, cast(Sequence[int], sides if np.ndim(sides) else [sides] * 2)
        )
    except (TypeError, ValueError):
        raise TypeError(
            f"local_window_size is {window!r}; expected one or two ints known at trace time"
        ) from None
    return max(-limit, min(before, limit)), max(-limit, min(after, 0 if is_causal else limit))


def over_batch_axes(
    op: Attention, implementation: str | None, operands: Operands
) -> tuple[jax.Array, ...]:
    """Runs the op, which takes one batch axis, on any number of them."""
    batch = operands.query.shape[:-3]
    if len(batch) == 1:
        return call.run(op, implementation, operands)
    # Merged axes let the kernels sum a shared bias's gradient, where vmap would hold its terms.
    mergeable = all(x is None or x.shape[:-3] in (batch, (1,) * len(batch)) for x in operands)
    if mergeable and not any(jax.typeof(operands.query).sharding.spec[1 : len(batch)]):
        merged = jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]), operands)
        results = call.run(op, implementation, merged)
        return tuple(y.reshape(*batch, *y.shape[1:]) for y in results)
    axes = Operands._make(0 if x is not None and len(x) == batch[0] else None for x in operands)
    operands = jax.tree.map(lambda x: x if len(x) == batch[0] else x[0], operands)
    return jax.vmap(functools.partial(over_batch_axes, op, implementation), (axes,))(operands)


@precisions.from_keyword
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    layout: str = "seq",
    sinks: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    precision: jax.lax.PrecisionLike = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | dropout.Kept | None = None,
    broadcast_dropout: bool = False,
) -> Any:
    """softmax(scale * query key^T + bias) value, as `jax.nn.dot_product_attention`.

    A query that sees no key gives zeros. A bias of -inf hides a key too.

    Args:
        query: [..., queries, heads, dim], or [..., heads, queries, dim] if `layout` is "heads".
        key: Like `query`, with a length of its own and a number of heads that divides `query`'s.
        value: Like `key`, with a dim of its own.
        bias: Broadcasts to [..., heads, queries, keys].
        mask: True, or not zero, where a key is visible. Broadcasts as `bias` does.
        scale: A number, which may be traced. By default 1 / sqrt(dim).
        is_causal: Query i sees only the keys up to i.
        query_seq_lengths: Integers [...]. Queries from there on give zeros.
        key_value_seq_lengths: Integers [...]. Keys from there on are hidden.
        local_window_size: (left, right), or one int for both. Query i sees only the keys from
            i - left to i + right.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".
        return_residual: Also give the log of the softmax's denominator. It has no gradient,
            and is -inf for a query that sees no key.
        layout: "seq" or "heads". Both are read in place.
        sinks: [heads]. The logit of one more key, which every query sees and whose value is zero.
        logits_soft_cap: Replaces each scaled product x by cap * tanh(x / cap), before the bias.
        precision: "tensorfloat32" lets float32 use the tensor cores.
        segment_ids: Integers [..., length], or a tuple of those of the queries and of the keys.
            A query sees only the keys of its own segment.
        query_offset: An integer, or integers [...], which may be traced. For `is_causal` and the
            window, query i lies at i + query_offset.
        dropout_rate: The chance that a weight becomes zero. The others grow by 1 / (1 - rate).
        dropout_key: A JAX random key, needed if the rate is not zero.
        broadcast_dropout: All batch rows and heads drop the same weights, as in Flax.

    Returns:
        An array like `query`, with `value`'s dim. With `return_residual`, also one like `query`
        without its last axis.
    """
    query = checks.floating("query", query)
    key = _like_query(checks.like("key", key, "query", query), query)
    value = _like_query(checks.like("value", value, "query", query), query)
    factor = checks.factor("scale", max((*query.shape[-1:], 1)) ** -0.5 if scale is None else scale)
    op = Attention(
        factor if isinstance(factor, float) else 1.0,
        checks.one_of("layout", layout, ("seq", "heads")),
        checks.soft_cap(logits_soft_cap),
        *band(is_causal, local_window_size),
        statistics=bool(return_residual),
        dropout_rate=_rate(dropout_rate),
        may_decode=True,
    )
    _check_sizes(op, query, key, value)
    batch, (heads, queries, _), keys = query.shape[:-3], op.sizes(query), op.sizes(key)[1]
    scores = (*batch, heads, queries, keys)
    size = None
    if not isinstance(factor, float):
        size, query = _traced_scale(factor, query)
    if sinks is not None:
        sinks = checks.shaped("sinks", _added("sinks", sinks, query), (heads,))[:, None, None]
    operands = Operands(
        *(query, key, value),
        None if bias is None else _per_score("bias", _added("bias", bias, query), scores),
        None if mask is None else _per_score("mask", _mask(mask), scores),
        _lengths("query_seq_lengths", query_seq_lengths, batch, queries),
        _lengths("key_value_seq_lengths", key_value_seq_lengths, batch, keys),
        None if sinks is None else _per_score("sinks", sinks, scores),
        size,
    )
    if query_offset is not None:
        operands = operands._replace(query_offset=_offset(query_offset, batch))
    if segment_ids is not None:
        of_queries, of_keys = _segments(segment_ids, scores)
        operands = operands._replace(query_segments=of_queries, key_segments=of_keys)
    if op.dropout_rate:
        operands = _with_dropout(operands, dropout_key, broadcast_dropout, scores)
    output, *rest = over_batch_axes(op, implementation, operands)
    if op.dropout_rate:
        # The backward pass takes the output before this rounding, which would show in the
        # gradients of a query that sees few keys.
        gain = 0.0 if op.dropout_rate == 1 else 1 / (1 - op.dropout_rate)
        output = (checks.wide(output) * gain).astype(output.dtype)
    if not return_residual:
        return output
    row_max, row_sum = jnp.split(jax.lax.stop_gradient(rest[0]), 2, -1)
    return output, op.by_head(row_max + jnp.log(row_sum))[..., 0].astype(query.dtype)
