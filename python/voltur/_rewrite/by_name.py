"""Stand-ins for the attention functions that programs call by name, also outside `jit`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from voltur._ops.attention import stock
from voltur._ops.common import checks
from voltur._rewrite import target, tracing
from voltur._rewrite.target import Target
from voltur._runtime import call, precisions

_ARRAYS = ("query", "key", "value", "bias", "mask")
_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths")
_OPTIONS = (*_LENGTHS, "scale", "is_causal", "local_window_size", "logits_soft_cap", "precision")


def _can_serve(given: dict[str, Any]) -> bool:
    """Any other call goes to the original, which also reports bad arguments."""
    if any(
        x is not None and x is not False
        for name, x in given.items()
        if name not in _ARRAYS + _OPTIONS
    ):
        return False
    arrays: list[Any] = [given.get(name) for name in _ARRAYS]
    query, key, value, _, mask = arrays
    lengths = [given[name] for name in _LENGTHS if given.get(name) is not None]
    if not all(
        hasattr(x, "__array__") or isinstance(x, jax.Array)
        for x in jax.tree.leaves(arrays) + lengths
    ):
        return False
    with precisions.requested(stock.program_precision(given.get("precision"))):
        suits = query.dtype.name in checks.HALF_DTYPES or precisions.takes_float32()
    return (
        suits
        and query.dtype.name in checks.KERNEL_FLOATS
        and query.ndim == key.ndim == value.ndim
        and (mask is None or mask.dtype == bool)
        and all(x.shape == query.shape[:-3] for x in lengths)
    )


def _attend(function: Callable[..., Any], given: dict[str, Any], to: Target) -> Any:
    own = {name: given[name] for name in _OPTIONS if given.get(name) is not None}
    own["precision"] = stock.program_precision(own.get("precision"))
    arrays = jax.tree.map(jnp.asarray, [given.get(name) for name in _ARRAYS])
    (*batch, queries, heads, dim), (*_, keys, _, value_dim) = arrays[0].shape, arrays[2].shape
    shape = math.prod(batch), heads, queries, keys, dim, value_dim
    with call.leniently(), target.attention_scope(shape):
        result = stock.attention(*arrays, **own, implementation=to.name)
    if to.verify:
        to.verify("attention", shape, result, function(**given))
    return result


def stand_in(function: Callable[..., Any], to: Target) -> Callable[..., Any]:
    """For `jax.nn.dot_product_attention`, or a function with the same arguments."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def attention(*args: Any, **options: Any) -> Any:
        given = signature.bind(*args, **options).arguments
        # Keras names "xla" because it knows nothing faster. cuDNN is faster where it runs.
        wants_cudnn = given.pop("implementation", None) == "cudnn"
        with target.leaving_alone():
            if (
                _can_serve(given)
                and to.takes_attention
                and not (wants_cudnn and to.matmuls is None)
            ):
                with tracing.paused():
                    return _attend(function, given, to)
        return function(*args, **options)

    return attention
