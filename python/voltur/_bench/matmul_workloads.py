"""The benchmark's general and quantised matmuls, and attention in float32."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

import voltur
from voltur._bench.problem import LEGACY, Call, Problem, error_of, normal
from voltur._ops.matmul.problem import DimensionNumbers, free_axes
from voltur._testing.tape import PyTree

# Only a word of its name selects a workload that starts with this.
SURVEY = "survey"


def operands_of(equation: str, **sizes: int) -> tuple[list[tuple[int, ...]], DimensionNumbers]:
    """The shapes and the dimension numbers of an einsum, but for the order of its result's axes."""
    first, second, result = re.split(",|->", equation)

    def axes(is_batch: bool) -> tuple[list[int], list[int]]:
        letters = [x for x in first if x in second and (x in result) == is_batch]
        return list(map(first.index, letters)), list(map(second.index, letters))

    return [tuple(sizes[x] for x in term) for term in (first, second)], (axes(False), axes(True))


def _corner(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    return x[tuple(slice(-9 if axis in axes else None, None) for axis in range(x.ndim))]


def matmul(equation: str, dtype: str, **sizes: int) -> Problem:
    shapes, numbers = operands_of(equation, **sizes)
    args = tuple(normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes))
    stock = partial(jax.lax.dot_general, dimension_numbers=numbers)

    def legacy(a: jax.Array, b: jax.Array) -> jax.Array:
        return stock(a.astype("float32"), b.astype("float32"), precision="highest").astype(dtype)

    peers: dict[str, list[Call]] = {
        LEGACY: [(legacy, args)],
        "float16": [(stock, tuple(x.astype("float16") for x in args))],
    }
    corners = (
        _corner(x, free_axes(x.ndim, contracting, ()))
        for x, contracting in zip(args, numbers[0], strict=True)
    )
    error = error_of("dot_general", lambda y: _corner(y, range(y.ndim)), False, *corners, numbers)
    ours = partial(voltur.dot_general, dimension_numbers=numbers)
    return Problem(ours, args, peers, 2 * math.prod(sizes.values()), error)


def quantized(rows: int, bits: int, group_size: int | None, dtype: str = "float16") -> Problem:
    x, weights = normal(0, rows, 4096, dtype=dtype), normal(1, 4096, 14336, dtype="float16") / 64
    w = voltur.quantize(weights, bits, group_size)
    peers: dict[str, list[Call]] = {
        "XLA": [(lambda x, w: x @ w.dequantize(dtype), (x, w))],
        "float16": [(jax.numpy.matmul, (x.astype("float16"), weights))],
    }
    last = (part[:, -32:] for part in jax.tree.leaves(w))
    error = error_of("quantized_matmul", lambda y: y[:, -32:], False, x, *last, bits, group_size)
    return Problem(voltur.quantized_matmul, (x, w), peers, 2 * rows * weights.size, error)


def float32_attention(batch: int, length: int, heads: int, dim: int, biased: bool) -> Problem:
    q, k, v = normal(0, 3, batch, length, heads, dim, dtype="float32")
    args = q, k, v, normal(1, heads, length, length, dtype="float32") if biased else None
    fp16 = jax.tree.map(lambda x: x.astype("float16"), args)
    exact = partial(voltur.dot_product_attention, precision="highest", implementation="xla")

    def last(y: PyTree) -> PyTree:
        return np.asarray(y[-1:])

    return Problem(
        partial(voltur.dot_product_attention, precision="tensorfloat32"),
        args,
        {LEGACY: [(exact, args)]},
        4 * q.size * length,
        error_of("dot_product_attention", last, False, *map(last, args[:3]), args[3]),
        own_peers={"float16": (voltur.dot_product_attention, fp16)},
    )


def _plain(rows: int, depth: int, columns: int) -> tuple[str, dict[str, int]]:
    return "rd,dc->rc", {"r": rows, "d": depth, "c": columns}


# By rows x depth x columns.
TARGETS = {
    **{
        "x".join(map(str, shape)): _plain(*shape)
        for shape in [
            *((4096, 4096, 4096), (8192, 2048, 2048), (147456, 128, 128), (147456, 128, 512)),
            *((1, 4096, 14336), (8, 4096, 14336)),
        ]
    },
    "128x147456x128, a weights' gradient": ("dr,dc->rc", _plain(128, 147456, 128)[1]),
    "128 of 384x384x384": ("brd,bcd->brc", {"b": 128} | _plain(384, 384, 384)[1]),
}

_LAYERS = {
    "GPT-2 projection": _plain(1024, 768, 2304),
    "GPT-2 logits": ("rd,cd->rc", _plain(1024, 768, 50257)[1]),
    "BERT MLP": _plain(128, 3072, 768),
    "ViT MLP": _plain(32 * 197, 768, 3072),
    "ViT scores": ("bqhd,bkhd->bhqk", {"b": 32, "q": 197, "k": 197, "h": 12, "d": 64}),
    "Llama MLP": _plain(2048, 2048, 8192),
    "Llama decoding": _plain(32, 2048, 8192),
    "Llama decoding scores": ("bhqd,bkhd->bhqk", {"b": 8, "q": 4, "k": 4096, "h": 8, "d": 64}),
    "LoRA": _plain(2048, 2048, 16),
    "Gemma heads": ("td,hde->the", {"t": 512, "d": 1152, "h": 4, "e": 256}),
    "experts": ("etd,edf->etf", {"e": 8, "t": 256, "d": 1024, "f": 2048}),
    "Whisper values": ("hqk,khd->hqd", {"q": 1500, "k": 1500, "h": 12, "d": 64}),
    "ESM-2 MLP": _plain(1022, 320, 1280),
    "AlphaFold pair bias": _plain(384**2, 128, 4),
    "AlphaFold MSA transition": _plain(512 * 384, 256, 1024),
    "AlphaFold triangle, channels last": ("ikc,jkc->ijc", {"i": 389, "j": 389, "k": 389, "c": 128}),
    "AlphaFold outer product": ("sia,sjb->iajb", {"s": 512, "i": 128, "j": 384, "a": 32, "b": 32}),
    "AlphaFold single": _plain(384, 384, 384),
    "AlphaFold3 diffusion": _plain(5 * 384, 768, 1536),
    "AlphaFold3 atoms": _plain(5 * 9216, 128, 128),
}
_PASSES = {"": "{0},{1}->{2}", ", dx": "{2},{1}->{0}", ", dw": "{0},{2}->{1}"}
# Each layer's matmul, and those of its two gradients.
SURVEYED = {
    name + which: (form.format(*re.split(",|->", equation)), sizes)
    for name, (equation, sizes) in _LAYERS.items()
    for which, form in _PASSES.items()
}

WORKLOADS: dict[str, Callable[..., Problem]] = {
    **{
        f"{start} {name}, {dtype}": partial(matmul, equation, dtype, **sizes)
        for start, table in {"matmul": TARGETS, SURVEY: SURVEYED}.items()
        for name, (equation, sizes) in table.items()
        for dtype in ("bfloat16", "float32")
    },
    **{
        f"quantised {rows}x4096x14336, {name}": partial(quantized, rows, *form)
        for name, form in {"int8": (8, None), "int4 in groups of 128": (4, 128)}.items()
        for rows in (1, 8)
    },
    "quantised 8x4096x14336, int4 in groups of 128, bfloat16": partial(
        quantized, 8, 4, 128, "bfloat16"
    ),
    "float32 attention 5x16x768x48": partial(float32_attention, 5, 768, 16, 48, True),
    "float32 attention 32x12x197x64, no bias": partial(float32_attention, 32, 197, 12, 64, False),
}
