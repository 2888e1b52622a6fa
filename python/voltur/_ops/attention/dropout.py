"""The generator of attention's dropout; ffi/cuda/attention/dropout.cuh draws the same bits."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Kept(NamedTuple):
    """In place of a key, for a program that draws its own mask."""

    mask: jax.Array  # booleans that broadcast to the scores


def draw_seeds(key: jax.Array, heads: Sequence[int]) -> jax.Array:
    """[*heads, 1, 2]: for each head, one seed for its queries and one for its keys.

    They are operands, so a head draws the same bits on whichever device it lies.
    """
    return jax.lax.bitcast_convert_type(jax.random.bits(key, (*heads, 1, 2), "uint32"), "int32")


def _words(seed: jax.Array, positions: jax.Array) -> jax.Array:
    x = seed + positions.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return (x ^ x >> 16) | 1


def kept(seeds: jax.Array, rate: float, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Whether each weight is kept."""
    seeds = jax.lax.bitcast_convert_type(seeds, "uint32")
    products = _words(seeds[..., :1], rows) * _words(seeds[..., 1:], columns)
    return products >= np.uint32(min(int(rate * 2**32), 2**32 - 1))
