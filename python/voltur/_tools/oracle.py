"""The ops in NumPy float64, sharing nothing with the kernels or the jax.numpy references."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Wide = NDArray[np.float64]

# Relative L2 error against the oracle on the same rounded inputs.
TOLERANCE = {"float16": 1e-3, "bfloat16": 6e-3, "float32": 1e-5}


def wide(x: Any) -> Wide:
    return np.asarray(x).astype(np.float64)


def relative_error(actual: Any, expected: Any) -> float:
    """NaN if `actual` holds one, so compare with `<=`."""
    actual, expected = wide(actual), wide(expected)
    if actual.shape != expected.shape:
        raise ValueError(f"the shape is {actual.shape}, not {expected.shape}")
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: float | None = None,
    layout: str = "seq",
) -> Wide:
    q, k, v = (
        wide(x) if layout == "heads" else wide(x).swapaxes(-2, -3) for x in (query, key, value)
    )
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    logits = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        logits = logits + wide(bias)
    if mask is not None:
        logits = np.where(np.asarray(mask), logits, -np.inf)
    top = logits.max(axis=-1, keepdims=True)
    weights = np.exp(logits - np.where(np.isneginf(top), 0, top))
    output: Wide = weights @ v / np.maximum(weights.sum(axis=-1, keepdims=True), 1)
    return output if layout == "heads" else output.swapaxes(-2, -3)


def rms_norm(x: Any, scale: Any = None, *, eps: float = 1e-6) -> Wide:
    y: Wide = wide(x) / np.sqrt(np.mean(wide(x) ** 2, axis=-1, keepdims=True) + eps)
    return y if scale is None else y * wide(scale)


def layer_norm(x: Any, scale: Any = None, offset: Any = None, *, eps: float = 1e-5) -> Wide:
    y = rms_norm(wide(x) - wide(x).mean(axis=-1, keepdims=True), scale, eps=eps)
    return y if offset is None else y + wide(offset)


def _activate(name: str, g: Wide) -> Any:
    sigmoid = np.exp(-np.logaddexp(0, -g))
    gelu = 0.5 * g * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3)))
    return {"sigmoid": sigmoid, "swish": g * sigmoid, "gelu": gelu, "relu": np.maximum(g, 0)}[name]


def gated_dual_proj(
    x: Any,
    wp: Any,
    bp: Any,
    wg: Any,
    bg: Any,
    mask: Any = None,
    *,
    activation: str = "sigmoid",
    split: bool = False,
    channel_major: bool = False,
) -> Any:
    p, g = (wide(x) @ wide(w) + (0 if b is None else wide(b)) for w, b in ((wp, bp), (wg, bg)))
    y = p * _activate(activation, g) * (1 if mask is None else wide(mask)[..., None])
    parts = [
        np.moveaxis(part, -1, 0) if channel_major else part for part in np.split(y, 1 + split, -1)
    ]
    return tuple(parts) if split else parts[0]
