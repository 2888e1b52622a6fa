"""Small calls that between them reach every kernel, for `voltur check` and `voltur doctor`."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Sample:
    op: str
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)


def samples() -> dict[str, Sample]:
    """By label. No length is a whole number of tiles."""
    rng = np.random.default_rng(0)
    found = {}

    def normal(*shape: int, dtype: str = "float16", times: float = 1) -> Any:
        return (times * rng.standard_normal(shape)).astype(jnp.dtype(dtype))

    def attention(label: str, queries: int, keys: int, dim: int, bias: str | None) -> None:
        args = (
            normal(3, queries, 2, dim),
            *normal(2, 3, keys, 2, dim),
            bias and normal(2, queries, keys, dtype=bias),
            rng.random((3, 1, 1, keys)) < 0.8,
        )
        found[f"attention, {label}"] = Sample("dot_product_attention", args)

    for dim in (8, 16, 32, 64, 128):
        for bias in (None, "float16", "float32"):
            attention(f"dim {dim}, {bias or 'no'} bias", 139, 104, dim, bias)
    attention("1 query on 4 keys", 1, 4, 16, None)

    for dtype in ("float16", "bfloat16", "float32"):
        for width in (64, 384, 1027, 8192):
            x, (scale, offset) = normal(13, width, dtype=dtype), normal(2, width, dtype="float32")
            found[f"layer norm, {dtype}, width {width}"] = Sample("layer_norm", (x, scale, offset))
        found[f"RMS norm, {dtype}"] = Sample("rms_norm", (x, scale))

    for activation, depth, channel_major in [
        ("sigmoid", 128, False),
        ("swish", 128, True),
        ("gelu", 264, False),
        ("relu", 261, True),
    ]:
        (wp, wg), (bp, bg) = normal(2, depth, 144, times=depth**-0.5), normal(2, 144)
        found[f"gated projection, {activation}, depth {depth}"] = Sample(
            "gated_dual_proj",
            (normal(200, depth), wp, bp, wg, bg, rng.random(200) < 0.9),
            {"activation": activation, "split": channel_major, "channel_major": channel_major},
        )
    return found
