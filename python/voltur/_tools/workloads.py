"""The benchmark's shapes, all from AlphaFold2, each with the peers that can run it."""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

import voltur
from voltur._tools import oracle

Call = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclass
class Problem:
    op: str
    args: tuple[Any, ...]
    # Each peer's ways of doing the same work. The fastest counts.
    peers: dict[str, list[Call]]
    operations: float
    # The error of a result, on a sample that float64 on the CPU can afford.
    error: Callable[[Any], float]
    options: dict[str, Any] = field(default_factory=dict)


def _normal(seed: int, *shape: int, dtype: Any = jnp.float16) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _colabfold(selector: str, *arguments: Any) -> tuple[str, Any]:
    """The name of colabfold-kernels' backend for this GPU, and its kernel or None."""
    if voltur.compute_capability() is None:
        return "", None
    try:
        fused_ops = importlib.import_module("colabfold_kernels.fused_ops")
    except ImportError:
        return "", None
    config = voltur.colabfold.dispatch()
    name = "Pallas" if config["kernel_backend"] == "pallas" else "colabfold-legacy"
    return name, getattr(fused_ops, selector, lambda *_: None)(config, jnp.float16, *arguments)


def attention(batch: int, heads: int, length: int, dim: int, biased: bool = True) -> Problem:
    q, k, v = (_normal(seed, batch, heads, length, dim) for seed in range(3))
    bias = _normal(3, heads, length, length) if biased else None
    # A tenth of the keys is hidden, at random, so that no tile is free of mask work or skipped.
    mask = jax.random.uniform(jax.random.key(4), (batch, 1, 1, length)) < 0.9
    scale = dim**-0.5

    by_length = [x.swapaxes(1, 2) for x in (q, k, v)]
    peers: dict[str, list[Call]] = {
        "XLA": [
            (jax.nn.dot_product_attention, (*by_length, bias, mask)),
            (
                functools.partial(
                    voltur.dot_product_attention, layout="heads", implementation="xla"
                ),
                (q, k, v, bias, mask),
            ),
        ]
    }
    name, plain = _colabfold("attention", dim, dim)
    if plain is not None:
        mask_bias = jnp.where(mask, 0, -1e4).astype(q.dtype)
        peers[name] = [(functools.partial(plain, scale=scale), (q, k, v, mask_bias, bias))]
        if (packed := _colabfold("packed_attention", dim, dim)[1]) is not None:
            operands = (jnp.stack(by_length, axis=2), bias, mask[:, 0, 0], None)
            peers[name].append((functools.partial(packed, sm_scale=scale, column=False), operands))

    def error(output: jax.Array) -> float:
        sample = (q[-2:], k[-2:], v[-2:], bias, mask[-2:])
        return oracle.relative_error(
            output[-2:], oracle.dot_product_attention(*sample, layout="heads")
        )

    operations = 4 * q.size * length
    args = (q, k, v, bias, mask)
    return Problem("dot_product_attention", args, peers, operations, error, {"layout": "heads"})


def layer_norm(rows: int, width: int) -> Problem:
    x = _normal(0, rows, width)
    args = (x, *_normal(1, 2, width, dtype=jnp.float32))
    peers: dict[str, list[Call]] = {
        "XLA": [(functools.partial(voltur.layer_norm, implementation="xla"), args)]
    }
    name, kernel = _colabfold("layer_norm")
    if kernel is not None:
        peers[name] = [(functools.partial(kernel, eps=1e-5), args)]

    def error(output: jax.Array) -> float:
        return oracle.relative_error(output[-999:], oracle.layer_norm(x[-999:], *args[1:]))

    return Problem("layer_norm", args, peers, 0, error)


def gated_dual_proj(rows: int, depth: int, channels: int, for_triangle: bool = False) -> Problem:
    x, mask = _normal(0, rows, depth), (_normal(1, rows) > -1).astype(jnp.float16)
    wp, wg = _normal(2, 2, depth, channels) / math.sqrt(depth)
    bp, bg = _normal(3, 2, channels)
    args = (x, wp, bp, wg, bg, mask)
    options = {"split": for_triangle, "channel_major": for_triangle}

    def in_float16(x: Any, wp: Any, bp: Any, wg: Any, bg: Any, mask: Any) -> Any:
        y = mask[:, None] * (x @ wp + bp) * jax.nn.sigmoid(x @ wg + bg)
        return jnp.split(y.T, 2) if for_triangle else y

    peers: dict[str, list[Call]] = {"XLA": [(in_float16, args)]}
    name, kernel = _colabfold("gated_dual_proj")
    if kernel is not None:
        peers[name] = [(functools.partial(kernel, **options), args)]

    def error(output: Any) -> float:
        tail = jnp.concatenate([y[:, -999:] for y in output]).T if for_triangle else output[-999:]
        return oracle.relative_error(
            tail, oracle.gated_dual_proj(x[-999:], *args[1:5], mask[-999:])
        )

    return Problem("gated_dual_proj", args, peers, 4 * x.size * channels, error, options)


WORKLOADS: dict[str, Callable[[], Problem]] = {
    "attention 384x4x384x32": lambda: attention(384, 4, 384, 32),
    "attention 389x4x389x32": lambda: attention(389, 4, 389, 32),
    "attention 768x4x768x32": lambda: attention(768, 4, 768, 32),
    "attention 512x8x384x32": lambda: attention(512, 8, 384, 32),
    "attention 1024x8x384x8": lambda: attention(1024, 8, 384, 8),
    "attention 384x8x512x32, no bias": lambda: attention(384, 8, 512, 32, biased=False),
    "layer norm 589824x64": lambda: layer_norm(768**2, 64),
    "layer norm 589824x128": lambda: layer_norm(768**2, 128),
    "layer norm 589824x256": lambda: layer_norm(768**2, 256),
    "layer norm 589824x384": lambda: layer_norm(768**2, 384),
    "gated projection 589824x128 to 256": lambda: gated_dual_proj(768**2, 128, 256),
    "gated projection 589824x128 to 2x128, channel-major": lambda: gated_dual_proj(
        768**2, 128, 256, True
    ),
    "gated projection 151321x128 to 2x128, channel-major": lambda: gated_dual_proj(
        389**2, 128, 256, True
    ),
}
