"""The calls that the card report covers: an Evoformer block's at 384 residues and 512 rows, and the
other ops' at the benchmark's sizes. Operands are zeros, and only causal masks hide keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import voltur
from voltur._ops.alphafold import fused, outer_product

Call = tuple[Callable[..., Any], tuple[Any, ...]]
PAIRS, MSA = 384 * 384, 512 * 384


def _fp16(*shape: int) -> Any:
    return np.zeros(shape, np.float16)


def _floats(*shape: int) -> Any:
    return np.zeros(shape, np.float32)


def _layer(depth: int, width: int) -> tuple[Any, Any]:
    return _fp16(depth, width), _fp16(width)


def _rows(rows: int, width: int) -> tuple[Any, None, None]:
    """With the parameters of their norm."""
    return _fp16(rows, width), None, None


def _backward(call: Call, count: int) -> Call:
    """With the gradients of the first `count` operands."""
    function, args = call

    def both(*args: Any, **options: Any) -> Any:
        result, pull_back = jax.vjp(
            lambda *x: function(*x, *args[count:], **options), *args[:count]
        )
        return pull_back(result)

    return both, args


def _packed(rows: int, length: int, heads: int, column: bool = False) -> Call:
    """Along columns, as in the MSA, there is no bias."""
    bias = None if column else _fp16(heads, length, length)
    plane = (length, rows) if column else (rows, length)
    args = (_fp16(*plane, 4, heads, 32), bias, np.ones((rows, length), bool))
    return partial(fused.packed_attention, sm_scale=0.2, column=column), args


def _causal(dim: int) -> Call:
    attend = partial(voltur.dot_product_attention, is_causal=True)
    return attend, tuple(_fp16(4, 4096, 16, dim) for _ in range(3))


def _masked(dim: int) -> Call:
    args = (*(_fp16(4, 2048, 16, dim) for _ in range(3)), None, np.tri(2048, dtype=bool))
    return voltur.dot_product_attention, args


def _paged(batch: int, tokens: int) -> Call:
    table = np.arange(batch * 256, dtype=np.int32).reshape(batch, 256)
    pools = (_fp16(table.size, 16, 8, 128) for _ in range(2))
    args = (_fp16(batch, tokens, 32, 128), *pools, table, np.full(batch, 4096, np.int32))
    return voltur.paged_attention, args


def _latent() -> Call:
    *_, table, lengths = _paged(32, 1)[1]
    args = (_fp16(32, 1, 16, 512), _fp16(32, 1, 16, 64), _fp16(table.size, 16, 576))
    return partial(voltur.latent_attention, scale=0.1), (*args, table, lengths)


def _quantized(bits: int) -> Call:
    packed, groups = np.zeros((4096 * bits // 32, 14336), np.int32), _floats(32, 14336)
    w = voltur.QuantizedWeights(packed, groups, groups.astype(np.uint8), 4096, bits, 128)  # type: ignore[arg-type]
    return voltur.quantized_matmul, (_fp16(8, 4096), w)


def _matmul(dtype: str, left: tuple[int, int], right: tuple[int, int], axis: int = 1) -> Call:
    """Ones, because a row of zeros needs no scale."""
    dot = partial(voltur.dot_general, dimension_numbers=(((axis,), (0,)), ((), ())))
    return dot, tuple(np.ones(shape, jax.numpy.dtype(dtype)) for shape in (left, right))


def calls() -> dict[str, Call]:
    pair = (*(_fp16(384, 384, 4, 32) for _ in range(3)), _fp16(4, 384, 384))
    gated = (voltur.gated_dual_proj, (_fp16(PAIRS, 128), *_layer(128, 256), *_layer(128, 256)))
    residual, gates = _fp16(8192, 4, 4096), _floats(2, 12, 64)
    return {
        "pair attention": _packed(384, 384, 4),
        "pair attention, 768 residues": _packed(768, 768, 4),
        "MSA row attention": _packed(512, 384, 8),
        "MSA column attention": _packed(384, 512, 8, column=True),
        "pair projections": (
            fused.ln_projection,
            (*_rows(PAIRS, 128), _fp16(4, 128, 128), _fp16(128, 4)),
        ),
        "MSA projections": (fused.ln_projection, (*_rows(MSA, 256), _fp16(4, 256, 256))),
        "pair output": (
            fused.output_projection,
            (_fp16(PAIRS, 128), *_layer(128, 128), _fp16(PAIRS, 128)),
        ),
        "MSA output": (
            fused.output_projection,
            (_fp16(MSA, 256), *_layer(256, 256), _fp16(MSA, 256)),
        ),
        "pair transition": (
            voltur.transition,
            (*_rows(PAIRS, 128), *_layer(128, 512), *_layer(512, 128)),
        ),
        "MSA transition": (
            voltur.transition,
            (*_rows(MSA, 256), *_layer(256, 1024), *_layer(1024, 256)),
        ),
        "triangle input": (
            fused.ln_gated_dual_proj,
            (*_rows(PAIRS, 128), *_layer(128, 256), *_layer(128, 256), None),
        ),
        "triangle output": (
            fused.trimul_epilogue_ln,
            (_floats(128, PAIRS), *_rows(PAIRS, 128), None, None, *_layer(128, 128) * 2),
        ),
        "outer product input": (
            outer_product.opm_projection,
            (*_rows(MSA, 256), *_layer(256, 32) * 2, None),
        ),
        "pair attention, f+b": _backward((voltur.dot_product_attention, pair), 4),
        "causal, dim 64, f+b": _backward(_causal(64), 3),
        "causal, dim 128, f+b": _backward(_causal(128), 3),
        "causal mask, dim 64, f+b": _backward(_masked(64), 3),
        "causal mask, dim 80, f+b": _backward(_masked(80), 3),
        "gated projection, f+b": _backward(gated, 1),
        "layer norm, f+b": _backward((voltur.layer_norm, (_fp16(PAIRS, 128), *_floats(2, 128))), 3),
        "morpho attention": (
            partial(voltur.morpho_attention, num_heads=12, cube_m=64),
            (_fp16(16, 1024, 768), _fp16(768, 768), *gates, _fp16(768, 768)),
        ),
        "mHC pre": (voltur.mhc.pre, (residual, _floats(24, 16384), _floats(3), _floats(24))),
        "mHC post": (
            voltur.mhc.post,
            (_fp16(8192, 4096), residual, _floats(8192, 4, 1), _floats(8192, 4, 4)),
        ),
        "shallow matmul, bfloat16": _matmul("bfloat16", (PAIRS, 128), (128, 512)),
        "shallow matmul, float32": _matmul("float32", (PAIRS, 128), (128, 128)),
        "thin matmul, bfloat16": _matmul("bfloat16", (8, 4096), (4096, 14336)),
        "deep matmul, float32": _matmul("float32", (PAIRS, 128), (PAIRS, 128), 0),
        "paged decoding": _paged(32, 1),
        "paged prefill": _paged(1, 4096),
        "latent decoding": _latent(),
        "int4 matmul": _quantized(4),
        "int8 matmul": _quantized(8),
    }
