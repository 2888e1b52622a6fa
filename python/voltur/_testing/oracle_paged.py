"""The oracle's paged ops, a token at a time."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from voltur._testing.tape import HostArray, PyTree, wide


def _tokens(
    shape: tuple[int, ...], lengths: HostArray, query_lengths: HostArray | None, cached: bool = True
) -> Iterator[tuple[int, int, int]]:
    """Each real one's sequence, index and slot."""
    for b, t in np.ndindex(shape[:2]):
        back = shape[1] - t
        if (back <= lengths[b] or not cached) and (
            query_lengths is None or back <= query_lengths[b]
        ):
            yield b, t, int(lengths[b]) - back


def as_stored(x: HostArray, dtype: DTypeLike) -> HostArray:
    """The nearest int8 or FP8 number, in float64."""
    if dtype == np.int8:
        return np.asarray(np.clip(np.round(x), -127, 127))
    sizes = wide(np.arange(128, dtype=np.uint8).view(dtype))
    sizes = sizes[np.isfinite(sizes)]
    return np.asarray(
        np.sign(x) * sizes[np.round(np.interp(abs(x), sizes, range(len(sizes)))).astype(int)]
    )


def paged_attention(
    query: HostArray,
    k_pages: HostArray,
    v_pages: HostArray,
    page_table: HostArray,
    lengths: HostArray,
    *,
    query_lengths: HostArray | None = None,
    scale: float | None = None,
    window: int | None = None,
    sink_tokens: int = 0,
    chunk_size: int | None = None,
    sinks: HostArray | None = None,
    alibi_slopes: HostArray | None = None,
    logits_soft_cap: float | None = None,
    k_scale: HostArray | None = None,
    v_scale: HostArray | None = None,
    is_causal: bool = True,
    tree_mask: HostArray | None = None,
    selected: HostArray | None = None,
    selected_size: int | None = None,
    out_scale: float = 1,
    return_residual: bool = False,
) -> PyTree:
    pages, page_size, key_heads, _ = k_pages.shape
    tokens, heads, dim = query.shape[1:]
    output = np.zeros((*query.shape[:3], v_pages.shape[3]))
    log_sums = np.full(query.shape[:3], -np.inf)
    real = list(_tokens(query.shape, lengths, query_lengths, is_causal))
    for b, t, p in real:
        end = p + 1 if is_causal and tree_mask is None else max(int(lengths[b]), 0)
        j = np.arange(min(end, page_table.shape[1] * page_size))
        at, seen = j.copy(), np.isin(page_table[b, j // page_size], np.arange(pages))
        if tree_mask is not None:
            new = {u: slot for own, u, slot in real if own == b}
            depth = {u: max(tree_mask[b, u, list(new)].sum() - 1, 0) for u in new}
            p = min(new.values()) + depth[t]
            for u, slot in new.items():
                at[j == slot] = min(new.values()) + depth[u]
                seen[j == slot] &= tree_mask[b, t, u]
        seen &= (p - at < (window or np.inf)) | (at < sink_tokens)
        if chunk_size:
            seen &= at // chunk_size == p // chunk_size
        j, at = j[seen], at[seen]
        k, v = (
            wide(pool[page_table[b, j // page_size], j % page_size])
            * np.broadcast_to(1 if factor is None else factor, key_heads)[:, None]
            for pool, factor in ((k_pages, k_scale), (v_pages, v_scale))
        )
        q = wide(query[b, t]).reshape(key_heads, -1, dim)
        logits = np.einsum("hgd,jhd->hgj", q, k).reshape(heads, len(j))
        logits *= dim**-0.5 if scale is None else scale
        if logits_soft_cap:
            logits = logits_soft_cap * np.tanh(logits / logits_soft_cap)
        if alibi_slopes is not None:
            logits += np.outer(wide(alibi_slopes), at - p)
        if selected is not None:
            lists = np.broadcast_to(selected[b], (tokens, key_heads, selected.shape[3]))[t]
            times = (lists[:, :, None] == j // (selected_size or page_size)).sum(1)
            with np.errstate(divide="ignore"):
                logits += np.log(times).repeat(heads // key_heads, 0)
        log_sums[b, t] = np.logaddexp.reduce(logits, 1)
        if sinks is not None:
            log_sums[b, t] = np.logaddexp(log_sums[b, t], wide(sinks))
        weights = np.exp(logits - np.nan_to_num(log_sums[b, t, :, None])).reshape(
            *q.shape[:2], len(j)
        )
        output[b, t] = out_scale * np.einsum("hgj,jhd->hgd", weights, v).reshape(heads, -1)
    return (output, log_sums) if return_residual else output


def append_kv(
    qkv: PyTree,
    k_pages: HostArray,
    v_pages: HostArray,
    page_table: HostArray,
    lengths: HostArray,
    *,
    query_lengths: HostArray | None = None,
    cos: HostArray | None = None,
    sin: HostArray | None = None,
    interleaved: bool = False,
    positions: HostArray | None = None,
    mrope_sections: Sequence[int] | None = None,
    k_scale: HostArray | None = None,
    v_scale: HostArray | None = None,
) -> PyTree:
    pages, page_size, key_heads, dim = k_pages.shape
    if not isinstance(qkv, tuple):
        cuts = qkv.shape[2] - key_heads * np.cumsum([v_pages.shape[3], dim])[::-1]
        dims = zip(np.split(qkv, cuts, 2), (dim, dim, v_pages.shape[3]), strict=True)
        qkv = [x.reshape(*x.shape[:2], -1, size) for x, size in dims]
    query, pools = np.zeros(qkv[0].shape), [wide(k_pages), wide(v_pages)]
    for b, t, p in _tokens(query.shape, lengths, query_lengths):
        q, k, v = (wide(x[b, t]) for x in qkv)
        if cos is not None and sin is not None:
            n = cos.shape[1]
            own = np.atleast_1d(p if positions is None else positions[..., b, t])
            if own.min() < 0 or own.max() >= len(cos):
                continue
            rows = own.repeat(mrope_sections or n), np.arange(n)
            real = np.arange(n) * (1 + interleaved)
            imaginary = real + (1 if interleaved else n)
            for x in (q, k):
                turned = (x[:, real] + 1j * x[:, imaginary]) * (
                    wide(cos[rows]) + 1j * wide(sin[rows])
                )
                x[:, real], x[:, imaginary] = turned.real, turned.imag
        query[b, t] = q
        page = page_table[b, p // page_size] if p // page_size < page_table.shape[1] else -1
        for pool, x, factor in zip(pools, (k, v), (k_scale, v_scale), strict=True):
            if factor is not None:
                x = as_stored(x / np.reshape(wide(factor), (-1, 1)), k_pages.dtype)
            if 0 <= page < pages:
                pool[page, p % page_size] = x
    return query, *pools


def latent_attention(
    query_latent: HostArray,
    query_rope: HostArray,
    pages: HostArray,
    page_table: HostArray,
    lengths: HostArray,
    *,
    kv_scale: HostArray | None = None,
    **options: PyTree,
) -> PyTree:
    query, keys = np.concatenate([query_latent, query_rope], 3), pages[:, :, None]
    values = keys[..., : query_latent.shape[3]]
    return paged_attention(
        query, keys, values, page_table, lengths, k_scale=kv_scale, v_scale=kv_scale, **options
    )


def append_latent(
    latent: HostArray,
    rope_key: HostArray,
    pages: HostArray,
    page_table: HostArray,
    lengths: HostArray,
    *,
    kv_scale: HostArray | None = None,
    **options: PyTree,
) -> PyTree:
    new = tuple(x[:, :, None] for x in (rope_key, rope_key, latent))
    values, keys = np.split(pages[:, :, None], [latent.shape[2]], 3)
    _, keys, values = append_kv(
        new, keys, values, page_table, lengths, k_scale=kv_scale, v_scale=kv_scale, **options
    )
    return np.concatenate([values, keys], 3)[:, :, 0]
