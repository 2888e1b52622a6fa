"""The benchmark's shapes, from AlphaFold2 and a transformer, with the peers that can run them."""

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import voltur
from voltur._bench import (
    alphafold_workloads,
    framework_workloads,
    matmul_workloads,
    mhc_workloads,
    paged_workloads,
    program_workloads,
)
from voltur._bench.problem import Call, Problem, error_of, normal, with_backward
from voltur._testing import oracle
from voltur._testing.tape import PyTree


def _colabfold(selector: str, dtype: DTypeLike, *arguments: object) -> tuple[str, Any]:
    """The name of colabfold-kernels' backend for this GPU, and its kernel or None."""
    if voltur.compute_capability() is None:
        return "", None
    try:
        fused_ops = importlib.import_module("colabfold_kernels.fused_ops")
    except ImportError:
        return "", None
    config = voltur.colabfold.dispatch()
    name = "Pallas" if config["kernel_backend"] == "pallas" else "colabfold-legacy"
    return name, getattr(fused_ops, selector, lambda *_: None)(config, jnp.dtype(dtype), *arguments)


def attention(
    batch: int,
    heads: int,
    length: int,
    dim: int,
    *,
    biased: bool = True,
    dtype: str = "float16",
    backward: bool = False,
) -> Problem:
    q, k, v = (normal(seed, batch, heads, length, dim, dtype=dtype) for seed in range(3))
    bias = normal(3, heads, length, length, dtype=dtype) if biased else None
    # A tenth of the keys is hidden, at random, so that no tile is free of mask work or skipped.
    mask = jax.random.uniform(jax.random.key(4), (batch, 1, 1, length)) < 0.9
    scale, args = dim**-0.5, (q, k, v, bias, mask)
    ours = partial(voltur.dot_product_attention, layout="heads")

    by_length = [x.swapaxes(1, 2) for x in (q, k, v)]
    peers: dict[str, list[Call]] = {
        "XLA": [
            (jax.nn.dot_product_attention, (*by_length, bias, mask)),
            (partial(ours, implementation="xla"), args),
        ]
    }
    name, plain = _colabfold("attention", dtype, dim, dim)
    if plain is not None:

        def theirs(
            q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array, mask_bias: jax.Array
        ) -> PyTree:
            return plain(q, k, v, mask_bias, bias, scale=scale)

        peers[name] = [(theirs, (q, k, v, bias, jnp.where(mask, 0, -1e4).astype(q.dtype)))]
        packed = _colabfold("packed_attention", dtype, dim, dim)[1]
        if packed is not None and not backward:
            operands = (jnp.stack(by_length, axis=2), bias, mask[:, 0, 0], None)
            peers[name].append((partial(packed, sm_scale=scale, column=False), operands))

    sample = (q[-2:], k[-2:], v[-2:], bias, mask[-2:])
    error = error_of("dot_product_attention", lambda y: y[-2:], backward, *sample, layout="heads")
    problem = Problem(ours, args, peers, 4 * q.size * length, error)
    return with_backward(problem, 4, 3.5) if backward else problem


def causal_attention(
    batch: int, heads: int, length: int, dim: int, *, dtype: str = "float16", backward: bool = False
) -> Problem:
    q, k, v = args = tuple(
        normal(seed, batch, length, heads, dim, dtype=dtype) for seed in range(3)
    )
    theirs = partial(jax.nn.dot_product_attention, is_causal=True)
    ours = partial(voltur.dot_product_attention, is_causal=True)
    peers: dict[str, list[Call]] = {
        "XLA": [(theirs, args), (partial(ours, implementation="xla"), args)]
    }
    if (voltur.compute_capability() or 0) >= 80:
        peers["cuDNN"] = [(partial(theirs, implementation="cudnn"), args)]

    last = np.s_[-1, -64:, -1:]
    sample = (q[last], k[-1, :, -1:], v[-1, :, -1:], None, np.tri(length, dtype=bool)[-64:])
    error = error_of("dot_product_attention", lambda y: y[last], backward, *sample)
    problem = Problem(ours, args, peers, 2 * q.size * length, error)
    return with_backward(problem, 3, 3.5) if backward else problem


def layer_norm(rows: int, width: int, *, dtype: str = "float16") -> Problem:
    x = normal(0, rows, width, dtype=dtype)
    args = (x, *normal(1, 2, width, dtype=jnp.float32))
    peers: dict[str, list[Call]] = {
        "XLA": [(partial(voltur.layer_norm, implementation="xla"), args)]
    }
    name, kernel = _colabfold("layer_norm", dtype)
    if kernel is not None:
        peers[name] = [(partial(kernel, eps=1e-5), args)]
    error = error_of("layer_norm", lambda y: y[-999:], False, x[-999:], *args[1:])
    return Problem(voltur.layer_norm, args, peers, 0, error)


def layer_norm_backward(rows: int, width: int) -> Problem:
    """All three gradients, from a given cotangent."""
    x, cotangent = normal(0, 2, rows, width, dtype="float16")
    parameters = tuple(normal(1, 2, width, dtype=jnp.float32))

    def gradients(cotangent: jax.Array, *args: PyTree, implementation: str) -> PyTree:
        return jax.vjp(partial(voltur.layer_norm, implementation=implementation), *args)[1](
            cotangent
        )

    def error(output: PyTree) -> float:
        pull_back = oracle.vjp("layer_norm", x[-999:], *parameters)[1]
        return oracle.relative_error(output[0][-999:], pull_back(cotangent[-999:])["x"])

    args = (cotangent, x, *parameters)
    return Problem(
        gradients, args, {"XLA": [(partial(gradients, implementation="xla"), args)]}, 0, error
    )


def gated_dual_proj(
    rows: int,
    depth: int,
    channels: int,
    *,
    for_triangle: bool = False,
    dtype: str = "float16",
    backward: bool = False,
) -> Problem:
    x, mask = (
        normal(0, rows, depth, dtype=dtype),
        (normal(1, rows, dtype=dtype) > -1).astype(dtype),
    )
    wp, wg = normal(2, 2, depth, channels, dtype=dtype) / math.sqrt(depth)
    bp, bg = normal(3, 2, channels, dtype=dtype)
    args = (x, wp, bp, wg, bg, mask)
    options = {"split": for_triangle, "channel_major": for_triangle}

    def in_half(
        x: jax.Array, wp: jax.Array, bp: jax.Array, wg: jax.Array, bg: jax.Array, mask: jax.Array
    ) -> PyTree:
        y = mask[:, None] * (x @ wp + bp) * jax.nn.sigmoid(x @ wg + bg)
        return jnp.split(y.T, 2) if for_triangle else y

    peers: dict[str, list[Call]] = {"XLA": [(in_half, args)]}
    name, kernel = _colabfold("gated_dual_proj", dtype)
    if kernel is not None and not backward:
        peers[name] = [(partial(kernel, **options), args)]

    def tail(y: jax.Array) -> PyTree:
        return (
            jnp.concatenate([part[:, -999:] for part in y]).T if isinstance(y, tuple) else y[-999:]
        )

    error = error_of("gated_dual_proj", tail, backward, x[-999:], *args[1:5], mask[-999:])
    ours = partial(voltur.gated_dual_proj, split=for_triangle, channel_major=for_triangle)
    problem = Problem(ours, args, peers, 4 * x.size * channels, error)
    return with_backward(problem, 5, 3) if backward else problem


_PAIRS = 768**2
_GATED = "gated projection 589824x128 to 256"

# "f+b" is the forward and the backward pass.
WORKLOADS: dict[str, Callable[..., Problem]] = {
    "attention 384x4x384x32": partial(attention, 384, 4, 384, 32),
    "attention 389x4x389x32": partial(attention, 389, 4, 389, 32),
    "attention 768x4x768x32": partial(attention, 768, 4, 768, 32),
    "attention 512x8x384x32": partial(attention, 512, 8, 384, 32),
    "attention 1024x8x384x8": partial(attention, 1024, 8, 384, 8),
    "attention 384x8x512x32, no bias": partial(attention, 384, 8, 512, 32, biased=False),
    "attention 384x4x384x32, f+b": partial(attention, 384, 4, 384, 32, backward=True),
    **{
        f"causal attention 4x16x4096x{dim}{', f+b' * backward}": partial(
            causal_attention, 4, 16, 4096, dim, backward=backward
        )
        for backward in (False, True)
        for dim in (64, 128)
    },
    **{f"layer norm 589824x{w}": partial(layer_norm, _PAIRS, w) for w in (64, 128, 256, 384)},
    "layer norm 589824x128, backward": partial(layer_norm_backward, _PAIRS, 128),
    _GATED: partial(gated_dual_proj, _PAIRS, 128, 256),
    **{
        f"gated projection {rows}x128 to 2x128, channel-major": partial(
            gated_dual_proj, rows, 128, 256, for_triangle=True
        )
        for rows in (_PAIRS, 389**2)
    },
    f"{_GATED}, f+b": partial(gated_dual_proj, _PAIRS, 128, 256, backward=True),
}
for _name in (
    *("attention 384x4x384x32", "attention 768x4x768x32", "attention 384x4x384x32, f+b"),
    *("causal attention 4x16x4096x64, f+b", "layer norm 589824x128", _GATED, f"{_GATED}, f+b"),
):
    WORKLOADS[f"{_name}, bfloat16"] = partial(WORKLOADS[_name], dtype="bfloat16")
WORKLOADS |= alphafold_workloads.WORKLOADS | mhc_workloads.WORKLOADS | paged_workloads.WORKLOADS
WORKLOADS |= matmul_workloads.WORKLOADS | framework_workloads.WORKLOADS
WORKLOADS |= program_workloads.WORKLOADS
