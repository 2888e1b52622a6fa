"""From the biases that a program adds to its logits, to the one bias and mask of our op."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from voltur._runtime.batching import Maybe

# It takes a bias, a mask, and the rows whose logits do not depend on the query.
Attend = Callable[[Maybe, Maybe, Maybe], jax.Array]

# Added to this, any product is lost in rounding, as it is in clipping.
_ABSORBING = 1e30
# A bias of the keys this low hides them, beside others of at most a tenth of that size.
_HIDING = 1e7


class Bounds(NamedTuple):
    """Where the program clips its logits."""

    low: float = -math.inf
    high: float = math.inf


def _sum(biases: Sequence[jax.Array]) -> jax.Array:
    wide = (x.astype(jnp.float32) for x in biases)
    return biases[0] if len(biases) == 1 else functools.reduce(operator.add, wide)


def _summed(attend: Attend, biases: Sequence[jax.Array], bounds: Bounds) -> jax.Array:
    if not biases or bounds == Bounds():
        return attend(_sum(biases) if biases else None, None, None)
    bias = _sum(biases).astype(jnp.float32)
    is_clipped = (bias <= bounds.low) | (bias >= bounds.high)
    bias = jnp.where(is_clipped, jnp.where(bias < 0, -_ABSORBING, _ABSORBING), bias)
    return attend(bias, None, jnp.abs(bias.max(-1, keepdims=True)) == _ABSORBING)


def attend_with(
    attend: Attend, biases: Sequence[jax.Array], bounds: Bounds, may_mask: bool
) -> jax.Array:
    """AlphaFold adds a bias that the batch shares to one that masks each row's keys. Their sum is
    as large as the scores, so the second becomes a mask whenever its values allow that."""
    of_keys = [x for x in biases if x.shape[-2] == 1]
    others = [x for x in biases if x.shape[-2] != 1]
    size = math.prod(jnp.broadcast_shapes(*(x.shape for x in biases)))
    if not (may_mask and len(of_keys) == len(others) == 1 and size > 2 * others[0].size):
        return _summed(attend, biases, bounds)

    shown, hiding = of_keys[0] == 0, _HIDING if bounds.low == -math.inf else -2 * bounds.low
    is_mask = (shown | (of_keys[0] <= -hiding)).all() & (jnp.abs(others[0]) < _HIDING / 10).all()
    if bounds.low == -math.inf:  # only clipping makes a row with no visible key exactly uniform
        is_mask &= shown.any(-1).all()
    # Without the checkpoint, a gradient would keep room for the sum in both branches.
    general = jax.checkpoint(lambda: _summed(attend, biases, bounds))
    result: jax.Array = jax.lax.cond(is_mask, lambda: attend(others[0], shown, None), general)
    return result
