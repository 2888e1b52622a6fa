"""Small calls that between them reach every kernel, for `voltur check` and `voltur doctor`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from voltur._testing.comparison import Sample
from voltur._testing.draw import Draw
from voltur._testing.tape import HostArray


def samples() -> dict[str, Sample]:
    """By label. No length is a whole number of tiles."""
    rng = np.random.default_rng(0)
    found = {}

    def normal(*shape: int, dtype: str = "float16", times: float = 1) -> HostArray:
        return (times * rng.standard_normal(shape)).astype(jnp.dtype(dtype))

    def attention(
        label: str,
        lengths: tuple[int, int],
        dim: int,
        dtype: str,
        bias: str | None,
        forward_only: bool = False,
        **options: Any,
    ) -> None:
        queries, keys = lengths
        args = (
            normal(3, queries, 2, dim, dtype=dtype),
            *normal(2, 3, keys, 1, dim, dtype=dtype),
            bias and normal(queries, keys, dtype=bias),
            rng.random((3, 1, queries if bias == "float32" else 1, keys)) < 0.8,
        )
        found[f"attention, {dtype}, {label}"] = Sample(
            "dot_product_attention", args, options, forward_only
        )

    for dim in (80, 96, 112, 192):
        attention(f"dim {dim}, causal", (70, 40), dim, "float16", None, is_causal=True)
    for dim in (8, 16, 32, 64, 128, 256):
        attention(f"dim {dim}, causal", (139, 104), dim, "float16", None, is_causal=True)
        if dim <= 64:
            attention(f"dim {dim}, bias", (139, 104), dim, "float16", "float16")
            attention(f"dim {dim}, bfloat16 bias", (70, 40), dim, "float16", "bfloat16", True)
        if dim >= 32:
            attention(f"dim {dim}, mask per query", (139, 104), dim, "float16", "float32")
    everything: dict[str, Any] = {
        "query_seq_lengths": np.array([139, 2, 70]),
        "key_value_seq_lengths": np.array([3, 104, 50]),
        "local_window_size": (60, 9),
        "sinks": normal(2),
        "logits_soft_cap": 2.0,
    }
    packed: dict[str, Any] = {
        "segment_ids": (np.arange(139) // 80, np.arange(104) // 70),
        "is_causal": True,
        "query_offset": np.array([5, 40, 104]),
        "dropout_rate": 0.1,
        "dropout_key": np.array([0, 1], np.uint32),
    }
    for dtype in ("float16", "bfloat16"):
        attention("3 queries on 4 keys", (3, 4), 16, dtype, dtype, **everything)
        attention("dim 40, every option", (139, 104), 40, dtype, None, **everything)
        attention("dim 64, segments and dropout", (139, 104), 64, dtype, dtype, **packed)
    for dtype in ("float16", "bfloat16", "float32"):
        attention("decoding", (2, 300), 64, dtype, "float32", True, precision="tensorfloat32")
    attention("dim 32, bias", (139, 104), 32, "bfloat16", "bfloat16")
    attention("dim 128, causal", (139, 104), 128, "bfloat16", None, is_causal=True)
    for label, lengths, dim, bias in [
        ("3 queries on 4 keys", (3, 4), 16, None),
        ("dim 32", (139, 104), 32, None),
        ("dim 48, bias", (139, 104), 48, "float32"),
    ]:
        attention(label, lengths, dim, "float32", bias, precision="tensorfloat32")

    for dtype in ("bfloat16", "float32"):
        for route, shape in [
            ("scaled", (139, 200, 77)),
            ("shallow", (139, 200, 77)),
            ("streaming", (139, 600, 13)),
        ]:
            found[f"matmul, {dtype}, {route}"] = Draw(dtype).matmul(route, *shape)

    for dtype in ("float16", "bfloat16", "float32"):
        for width in (64, 384, 1027, 8192):
            x, (scale, offset) = normal(13, width, dtype=dtype), normal(2, width, dtype="float32")
            found[f"layer norm, {dtype}, width {width}"] = Sample("layer_norm", (x, scale, offset))
        found[f"RMS norm, {dtype}"] = Sample("rms_norm", (x, scale))

    for dtype, activation, depth, channel_major in [
        ("float16", "sigmoid", 128, False),
        ("float16", "swish", 128, True),
        ("float16", "gelu", 264, False),
        ("float16", "relu", 261, True),
        ("bfloat16", "swish", 128, False),
        ("bfloat16", "sigmoid", 264, True),
    ]:
        wp, wg = normal(2, depth, 144, dtype=dtype, times=depth**-0.5)
        bp, bg = normal(2, 144, dtype=dtype)
        found[f"gated projection, {dtype}, {activation}, depth {depth}"] = Sample(
            "gated_dual_proj",
            (normal(200, depth, dtype=dtype), wp, bp, wg, bg, rng.random(200) < 0.9),
            {"activation": activation, "split": channel_major, "channel_major": channel_major},
        )

    for dtype in ("float16", "bfloat16"):
        draw = Draw(dtype)
        found |= {
            f"transition, {dtype}, ReLU": draw.transition(139, 128, 136),
            f"transition, {dtype}, SwiGLU": draw.transition(139, 256, 72, "swiglu"),
            f"triangle multiplication, {dtype}": draw.triangle_multiplication(13, 128, 64),
            f"triangle attention, {dtype}": draw.triangle_attention(13, 256, 32, node="ending"),
            f"outer product mean, {dtype}": draw.outer_product_mean(3, 13, 64, 8),
            f"morpho attention, {dtype}": draw.morpho_attention(139, 144, 2, 20, causal=True),
            f"append_kv, {dtype}": draw.append_kv([40, 3], 5, rotated=32),
            f"append_kv, {dtype} to int8": draw.append_kv([40, 3], 5, rotated=12, stored="int8"),
            f"paged decoding, {dtype}": draw.paged_attention([400, 19], 1, dims=(128, 128)),
            f"paged prefill, {dtype}": draw.paged_attention(
                [99, 30], 37, dims=(128, 128), window=40
            ),
            f"paged decoding, {dtype} on int8": draw.paged_attention([99, 19], 2, stored="int8"),
            f"paged prefill, {dtype} on int8": draw.paged_attention(
                [40], 37, dims=(192, 136), stored="int8"
            ),
        }
    for name in ("triangle multiplication, bfloat16", "triangle attention, bfloat16"):
        found[f"{name}, inference"] = dataclasses.replace(found[name], forward_only=True)
    for dtype, stored in [
        ("float16", None),
        ("bfloat16", None),
        ("float16", "float8_e4m3fn"),
        ("bfloat16", "float8_e5m2"),
    ]:
        draw, kind = Draw(dtype), f"{dtype} on {stored}" if stored else dtype
        tree, pages = draw.tree(1, 19), draw.selection(2, 2, 2, 11, blocks=19)
        found |= {
            f"paged tree, {kind}": draw.paged_attention([70], 19, stored=stored, tree_mask=tree),
            f"sparse pages, {kind}": draw.paged_attention(
                [300, 19], 2, dims=(128, 128), stored=stored, selected=pages
            ),
            f"append_latent, {kind}": draw.append_latent([40, 3], 5, stored=stored),
            f"latent attention, {kind}": draw.latent_attention([300, 19], 1, stored=stored),
        }
    for dtype, rows, bits, group_size in [
        ("float16", 1, 4, 128),
        ("bfloat16", 13, 4, 32),
        ("float16", 13, 8, None),
        ("bfloat16", 5, 8, 32),
    ]:
        found[f"quantised matmul, {dtype}, int{bits}"] = Draw(dtype).quantized_matmul(
            rows, 600, 76, bits, group_size
        )
    for dtype, sizes in {
        "float16": (37, 8, 37),
        "bfloat16": (139, 4, 1024),
        "float32": (37, 2, 72),
    }.items():
        draw = Draw(dtype)
        found |= {f"mHC {op}, {dtype}": getattr(draw, op)(*sizes) for op in ("pre", "post", "head")}
    return found | {"mHC pre, a few wide tokens": Draw().pre(3, 4, 1024)}
