"""The ops and their gradients in NumPy float64, sharing nothing with the kernels or the references.

`vjp(op, ...)` gives a result, and the function from its cotangent to the gradients by name.
"""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from voltur._testing import oracle_alphafold, oracle_mhc, oracle_paged
from voltur._testing.tape import HostArray, Pullback, PyTree, Wide, differentiated, sum_like, wide

# Relative L2 error against the oracle on the same rounded inputs.
TOLERANCE = {"float16": 1e-3, "bfloat16": 6e-3, "float32": 1e-5}
# TF32 keeps the 11 bits of float16.
TF32_TOLERANCE = TOLERANCE | {"float32": TOLERANCE["float16"]}
GRADIENT_SLACK = 3
# One row may be this many times further off than a whole array.
ROW_SLACK = 3
# A row that cancels keeps the rounding errors of its terms. So one that is smaller than this share
# of the array's typical row is judged as if it had that size.
ROW_FLOOR = 0.25


def _difference(actual: ArrayLike, expected: ArrayLike) -> tuple[Wide, Wide]:
    """And what is expected. Equal infinities count as zeros."""
    actual, expected = wide(actual), wide(expected)
    if actual.shape != expected.shape:
        raise ValueError(f"the shape is {actual.shape}, not {expected.shape}")
    same_infinity = np.isinf(expected) & (actual == expected)
    actual, expected = (np.where(same_infinity, 0, x) for x in (actual, expected))
    return actual - expected, expected


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """NaN if `actual` holds one, so compare with `<=`."""
    difference, expected = _difference(actual, expected)
    return float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1))


def row_error(actual: ArrayLike, expected: ArrayLike, floor: float = ROW_FLOOR) -> float:
    """The largest relative error of a row, which runs along the last axis."""
    errors, sizes = (
        np.linalg.norm(np.atleast_1d(x), axis=-1) for x in _difference(actual, expected)
    )
    if errors.size == 0:
        return 0.0
    sizes = np.maximum(sizes, floor * np.sqrt(np.mean(sizes**2)))
    return float(np.max(errors / np.where(sizes == 0, 1, sizes)))


def error(actual: ArrayLike, expected: ArrayLike) -> float:
    """What TOLERANCE bounds: the error of the whole array, and of each row."""
    return float(
        np.max([relative_error(actual, expected), row_error(actual, expected) / ROW_SLACK])
    )


def _dropout(key: PyTree, rate: float, broadcast: bool, shape: tuple[int, ...]) -> Wide | float:
    """The factor of each weight. The last column is the sink's."""
    if rate == 0:
        return 1.0
    if isinstance(key, tuple):  # a ready mask
        mask = np.broadcast_to(key[0], (*shape[:-1], shape[-1] - 1))
        return wide(np.concatenate([mask, mask[..., :1]], -1)) / (1 - rate)
    heads = [1 if broadcast else size for size in shape[:-2]]
    seeds = np.asarray(jax.random.bits(key, (*heads, 1, 2), "uint32")).astype(np.uint64)
    words = []
    for side, positions in enumerate(np.indices(shape[-2:], np.uint64, sparse=True)):
        x = (seeds[..., side, None] + positions * 0x9E3779B9) % 2**32
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ x >> shift) * factor % 2**32
        words.append(x | 1)
    return wide(words[0] * words[1] % 2**32 >= int(rate * 2**32)) / (1 - rate or 1)


def _attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    layout: str = "seq",
    sinks: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    segment_ids: PyTree = None,
    query_offset: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: PyTree = None,
    broadcast_dropout: bool = False,
) -> tuple[PyTree, Pullback]:
    def turn(x: ArrayLike) -> Wide:
        return wide(x) if layout == "heads" else wide(x).swapaxes(-2, -3)

    def counts(lengths: ArrayLike | None) -> HostArray | float:
        return np.inf if lengths is None else np.reshape(lengths, (*q.shape[:-3], 1, 1, 1))

    q = turn(query)
    sharing = q.shape[-3] // turn(key).shape[-3]
    k, v = (np.repeat(turn(x), sharing, axis=-3) for x in (key, value))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    logits, slope = q @ k.swapaxes(-1, -2) * scale, scale
    if logits_soft_cap:
        logits = logits_soft_cap * np.tanh(logits / logits_soft_cap)
        slope = scale * (1 - (logits / logits_soft_cap) ** 2)
    i, j = np.indices(logits.shape[-2:])
    left, right = np.broadcast_to(np.inf if local_window_size is None else local_window_size, 2)
    alive = i[:, :1] < counts(query_seq_lengths)
    ahead = j - i - np.asarray(0 if query_offset is None else query_offset)[..., None, None, None]
    visible = alive & (j < counts(key_value_seq_lengths)) & (-left <= ahead) & (ahead <= right)
    visible = visible & ((ahead <= 0) | (not is_causal)) & (mask is None or np.asarray(mask))
    if segment_ids is not None:
        rows, columns = segment_ids if isinstance(segment_ids, tuple) else [segment_ids] * 2
        visible = visible & (rows[..., None, :, None] == columns[..., None, None, :])
    logits = np.where(visible, logits + (0 if bias is None else wide(bias)), -np.inf)
    # The sink is one more key, whose value is zero.
    sink = np.where(alive, -np.inf if sinks is None else wide(sinks)[:, None, None], -np.inf)
    logits = np.concatenate([logits, np.broadcast_to(sink, logits[..., :1].shape)], -1)
    v = np.concatenate([v, np.zeros_like(v[..., :1, :])], -2)
    top = logits.max(axis=-1, keepdims=True)
    weights = np.exp(logits - np.where(np.isneginf(top), 0, top))
    total = np.maximum(weights.sum(axis=-1, keepdims=True), 1)
    weights /= total
    kept = _dropout(dropout_key, dropout_rate, broadcast_dropout, weights.shape)

    def pull_back(cotangent: PyTree) -> dict[str, Wide]:
        def shared(x: Wide) -> Wide:
            return turn(x.reshape(*x.shape[:-3], -1, sharing, *x.shape[-2:]).sum(-3))

        dy = turn(cotangent[0] if return_residual else cotangent)
        d_weights = kept * (dy @ v.swapaxes(-1, -2))
        d_logits = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        d_products = d_logits[..., :-1] * slope
        return {
            "query": turn(d_products @ k),
            "key": shared(d_products.swapaxes(-1, -2) @ q),
            "value": shared((kept * weights)[..., :-1].swapaxes(-1, -2) @ dy),
            "bias": sum_like(d_logits[..., :-1], bias),
            "sinks": sum_like(d_logits[..., -1].sum(-1), sinks),
        }

    output = turn(kept * weights @ v)
    return (output, turn(top + np.log(total))[..., 0]) if return_residual else output, pull_back


def _rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, eps: float = 1e-6
) -> tuple[PyTree, Pullback]:
    size = np.sqrt(np.mean(wide(x) ** 2, axis=-1, keepdims=True) + eps)
    normal, factor = wide(x) / size, 1 if scale is None else wide(scale)

    def pull_back(cotangent: PyTree) -> dict[str, Wide]:
        d_normal = wide(cotangent) * factor
        along = np.mean(d_normal * normal, axis=-1, keepdims=True)
        return {
            "x": (d_normal - normal * along) / size,
            "scale": sum_like(wide(cotangent) * normal, scale),
        }

    return normal * factor, pull_back


def _layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> tuple[PyTree, Pullback]:
    def centred(y: ArrayLike) -> Wide:
        return wide(y) - wide(y).mean(axis=-1, keepdims=True)

    y, inner = _rms_norm(centred(x), scale, eps=eps)

    def pull_back(cotangent: PyTree) -> dict[str, Wide]:
        gradients = inner(cotangent)
        return gradients | {
            "x": centred(gradients["x"]),
            "offset": sum_like(wide(cotangent), offset),
        }

    return y if offset is None else y + wide(offset), pull_back


def _activate(name: str, g: Wide) -> tuple[Wide, Wide]:
    """The value and the slope."""
    if name == "relu":
        return np.maximum(g, 0), wide(g > 0)
    if name == "gelu":
        c = np.sqrt(2 / np.pi)
        t = np.tanh(c * (g + 0.044715 * g**3))
        return g * (1 + t) / 2, (1 + t + g * (1 - t**2) * c * (1 + 3 * 0.044715 * g**2)) / 2
    on, off = np.exp(-np.logaddexp(0, -g)), np.exp(-np.logaddexp(0, g))
    return (on, on * off) if name == "sigmoid" else (g * on, on + g * on * off)


def _gated_dual_proj(
    x: ArrayLike,
    wp: ArrayLike,
    bp: ArrayLike,
    wg: ArrayLike,
    bg: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    activation: str = "sigmoid",
    split: bool = False,
    channel_major: bool = False,
) -> tuple[PyTree, Pullback]:
    p, g = (wide(x) @ wide(w) + (0 if b is None else wide(b)) for w, b in ((wp, bp), (wg, bg)))
    (gate, slope), factor = _activate(activation, g), 1 if mask is None else wide(mask)[..., None]

    def pull_back(cotangent: PyTree) -> dict[str, Wide]:
        dy = np.concatenate(
            [
                np.moveaxis(wide(y), 0, -1) if channel_major else wide(y)
                for y in (cotangent if split else [cotangent])
            ],
            -1,
        )
        dp, dg, rows = dy * factor * gate, dy * factor * p * slope, tuple(range(dy.ndim - 1))
        return {
            "x": dp @ wide(wp).T + dg @ wide(wg).T,
            "wp": np.tensordot(wide(x), dp, (rows, rows)),
            "bp": dp.sum(rows),
            "wg": np.tensordot(wide(x), dg, (rows, rows)),
            "bg": dg.sum(rows),
            "mask": (dy * p * gate).sum(-1),
        }

    halves = np.split(p * gate * factor, 1 + split, -1)
    parts = tuple(np.moveaxis(y, -1, 0) if channel_major else y for y in halves)
    return parts if split else parts[0], pull_back


def _dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Sequence[Sequence[Sequence[int]]],
    preferred_element_type: object = None,
    route: str | None = None,
) -> tuple[PyTree, Pullback]:
    a, b = wide(lhs), wide(rhs)
    contracting, batch = dimension_numbers
    left, right = list(range(a.ndim)), list(range(a.ndim, a.ndim + b.ndim))
    for first, second in (*zip(*contracting, strict=True), *zip(*batch, strict=True)):
        right[second] = first
    result = [*batch[0], *(axis for axis in left + right if (axis in left) != (axis in right))]

    def pull_back(cotangent: PyTree) -> dict[str, Wide]:
        return {
            "lhs": np.einsum(wide(cotangent), result, b, right, left, optimize=True),
            "rhs": np.einsum(a, left, wide(cotangent), result, right, optimize=True),
        }

    return np.einsum(a, left, b, right, result, optimize=True), pull_back


def _quantized_matmul(
    x: HostArray,
    packed: HostArray,
    scales: HostArray,
    zero_points: HostArray,
    bits: int,
    group_size: int | None,
) -> tuple[PyTree, Pullback]:
    k, x = np.arange(x.shape[-1]), wide(x)
    words, groups = np.asarray(packed, np.int64)[k * bits // 32], k // (group_size or len(k))
    steps = (words >> (k * bits % 32)[:, None]) % 2**bits - wide(zero_points)[groups]
    weights = steps * wide(scales)[groups]

    def pull_back(cotangent: PyTree) -> dict[str, PyTree]:
        by_weights = x.reshape(-1, len(k)).T @ wide(cotangent).reshape(-1, scales.shape[1])
        by_scales = np.zeros(scales.shape)
        np.add.at(by_scales, groups, by_weights * steps)
        return {"x": wide(cotangent) @ weights.T, "scales": by_scales}

    return x @ weights, pull_back


def _for_inference(formula: Callable[..., PyTree]) -> Callable[..., tuple[PyTree, Pullback]]:
    return lambda *args, **options: (formula(*args, **options), lambda cotangent: {})


# The ops that have no gradients.
INFERENCE_OPS: dict[str, Callable[..., PyTree]] = {
    "paged_attention": oracle_paged.paged_attention,
    "append_kv": oracle_paged.append_kv,
    "latent_attention": oracle_paged.latent_attention,
    "append_latent": oracle_paged.append_latent,
}
_OPS: dict[str, Callable[..., tuple[PyTree, Pullback]]] = {
    "dot_product_attention": _attention,
    "dot_general": _dot_general,
    "dot_general_by_route": _dot_general,
    "quantized_matmul": _quantized_matmul,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "gated_dual_proj": _gated_dual_proj,
    **{op: _for_inference(formula) for op, formula in INFERENCE_OPS.items()},
    **{
        formula.__name__: differentiated(formula)
        for formula in (*oracle_alphafold.FORMULAS, *oracle_mhc.FORMULAS)
    },
}


def vjp(
    op: str, *args: object, precision: object = None, **options: object
) -> tuple[PyTree, Pullback]:
    return _OPS[op](*args, **options)


def __getattr__(op: str) -> Callable[..., PyTree]:
    """Each op by its name, giving only its result."""
    if op not in _OPS:
        raise AttributeError(op)
    return lambda *args, **options: vjp(op, *args, **options)[0]
