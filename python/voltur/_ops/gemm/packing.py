"""Linear layers as the resident-A handlers take them; see ffi/cuda/gemm/resident_a/resident_a.h."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._ops.common import padding, scaling
from voltur._runtime.batching import Arrays, Maybe, present
from voltur._runtime.ffi import call_handler
from voltur._runtime.loader import Library

FRAGMENT = _plan.WARP_N // 2

Layer = tuple[jax.Array, jax.Array]  # float32 weights [depth, channels], and biases


def layer(weights: jax.Array, bias: jax.Array | None) -> Layer:
    weights = weights.astype(jnp.float32)
    return weights, jnp.zeros_like(weights[0]) if bias is None else bias.astype(jnp.float32)


def bound(whole: Layer) -> jax.Array:
    """On each channel, for a normalised row: its magnitudes add up to no more than their number."""
    weights, bias = whole
    return len(weights) * scaling.amax(weights, 0) + jnp.abs(bias)


def divided(whole: Layer, scales: jax.Array) -> Layer:
    return whole[0] / scales, whole[1] / scales


def in_n_tiles(whole: Layer, parts: int = 1, step: int = _plan.WARP_N) -> Layer:
    """Pads each of the channels' parts to a multiple of `step`."""

    def pad(x: jax.Array) -> jax.Array:
        rows = x.shape[:-1]
        return padding.pad_to_multiple(x.reshape(*rows, parts, -1), -1, step).reshape(*rows, -1)

    return pad(whole[0]), pad(whole[1])


def in_turns(first: Layer, second: Layer) -> Layer:
    """Their channels in turns of a fragment."""

    def mix(a: jax.Array, b: jax.Array) -> jax.Array:
        rows = a.shape[:-1]
        return jnp.stack([x.reshape(*rows, -1, FRAGMENT) for x in (a, b)], -2).reshape(*rows, -1)

    return mix(first[0], second[0]), mix(first[1], second[1])


def packed(
    library: Library, dtype: DTypeLike, whole: Layer, channel_major: bool = False
) -> tuple[jax.Array, jax.Array]:
    """The weights and the terms of a layer of whole N tiles, for an op in this dtype."""
    weights, *terms = whole
    weights = padding.pad_to_multiple(weights, 0, _plan.BLOCK_K)
    if scaling.is_needed(dtype, library):
        weights, scales = scaling.to_fp16(weights, axis=0)
        terms.append(scales)
    else:
        weights = weights.astype(dtype)
    return in_fragments(library, weights, _plan.WARP_N, channel_major), jnp.stack(terms)


def in_fragments(
    library: Library, weights: jax.Array, n_tile: int, channel_major: bool = False
) -> jax.Array:
    """[N tiles, K tiles, a K tile of an N tile], from whole K tiles and N tiles."""
    k_tiles, n_tiles = len(weights) // _plan.BLOCK_K, weights.shape[1] // n_tile
    digits = [(1, 2, 3, 6, 7)[i] for i in _plan.fragment_order(library.sm, channel_major)]
    weights = weights.reshape(-1, 2, 4, 2, n_tiles, n_tile // FRAGMENT, 2, 8).transpose(
        4, 0, 5, *digits
    )
    return weights.reshape(n_tiles, k_tiles, -1)


def call_resident_a(
    library: Library,
    handler: str,
    rows: tuple[jax.Array, Maybe, Maybe],
    more: Arrays,
    widths: tuple[int | None, ...],
    eps: float,
    dtype: DTypeLike | None = None,
    **attributes: float,
) -> Arrays:
    """`rows` is x, a residual and a mask. A negative width stands for a channel-major result.
    `dtype` is that of the first two results, if it is not x's."""
    x, residual, mask = rows
    count = x.size // x.shape[-1]

    def shape(width: int, *lead: int) -> tuple[int, ...]:
        return (*lead, width) if width > 0 else (-width, *lead)

    x_rows, residual = jax.tree.map(lambda y: y.reshape(count, -1), (x, residual))
    dtypes = (dtype or x.dtype,) * 2 + (x.dtype,)
    results = call_handler(
        library,
        handler,
        (x_rows, residual, None if mask is None else mask.reshape(count), *more),
        [(shape(width, count), dtypes[i]) if width else None for i, width in enumerate(widths)],
        eps=max(eps, 1e-37),  # or a masked row of zeros would be zero times NaN
        **attributes,
    )
    return tuple(
        present(y).reshape(shape(width, *x.shape[:-1])) if width else None
        for y, width in zip(results, widths, strict=True)
    )


def is_small(depth: int, width: int) -> bool:
    """Whether a layer, with any padding, has the 32-bit offsets that the kernels take."""
    return (depth + 256) * (width + 512) <= _plan.MAX_AXIS


def whole_chunks(*widths: int) -> bool:
    return all(width == _plan.stored_channels(width) for width in widths)
