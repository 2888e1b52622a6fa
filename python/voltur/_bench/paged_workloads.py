"""The benchmark's paged attention: 32 query heads on 8 key heads, dim 128, shuffled pages of 16."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import voltur
from voltur._bench.problem import Call, Problem, normal
from voltur._testing import oracle
from voltur._testing.draw import Draw
from voltur._testing.tape import PyTree

HEADS, KEY_HEADS, DIM, PAGE_SIZE = 32, 8, 128, 16


def _cache(
    batch: int, length: int, shape: tuple[int, ...], count: int, dtype: str
) -> tuple[jax.Array, ...]:
    """`count` pools, their table and the lengths."""
    pages = batch * length // PAGE_SIZE
    pools = (normal(1 + seed, pages, PAGE_SIZE, *shape, dtype=dtype) for seed in range(count))
    table = jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(batch, -1), jnp.int32)
    return *pools, table, jnp.full(batch, length, jnp.int32)


def _last_error(
    op: str, queries: int, args: tuple[PyTree, ...], **options: Any
) -> Callable[[PyTree], float]:
    """Of the last sequence. `args` are that many queries, the pools, the table and the lengths."""

    def error(output: PyTree) -> float:
        tokens, table = 16, args[-2][-1]
        last = (np.asarray(x[-1:, -tokens:]) for x in args[:queries])
        pools = (np.asarray(pool[table]) for pool in args[queries:-2])
        cache = np.arange(len(table))[None], np.asarray(args[-1][-1:])
        own = {name: np.asarray(x[-1:]) if np.ndim(x) else x for name, x in options.items()}
        expected = getattr(oracle, op)(*last, *pools, *cache, **own)
        return oracle.relative_error(output[-1:, -tokens:], expected)

    return error


def paged(
    batch: int, length: int, tokens: int = 1, stored: str | None = None, dtype: str = "float16"
) -> Problem:
    *pools, table, lengths = _cache(batch, length, (KEY_HEADS, DIM), 2, dtype)
    scales: dict[str, Any] = dict.fromkeys(("k_scale", "v_scale"), 1 / 32) if stored else {}
    if stored:
        pools = [jnp.clip(32 * pool, -127, 127).astype(stored) for pool in pools]
    query = normal(0, batch, tokens, HEADS, DIM, dtype=dtype)
    args = (query, *pools, table, lengths)
    ours = partial(voltur.paged_attention, **scales)

    def gathered(
        query: jax.Array,
        k_pages: jax.Array,
        v_pages: jax.Array,
        table: jax.Array,
        lengths: jax.Array,
    ) -> PyTree:
        k, v = (
            pool[table].reshape(batch, length, KEY_HEADS, DIM).astype(dtype)
            * scales.get("k_scale", 1)
            for pool in (k_pages, v_pages)
        )
        return jax.nn.dot_product_attention(
            query, k, v, is_causal=tokens > 1, key_value_seq_lengths=lengths
        )

    error = _last_error("paged_attention", 1, args, **scales)
    peers: dict[str, list[Call]] = {
        "XLA": [(gathered, args), (partial(ours, implementation="xla"), args)]
    }
    return Problem(ours, args, peers, (2 if tokens > 1 else 4) * query.size * length, error)


def _with_array(name: str, *args: PyTree, **options: Any) -> PyTree:
    options[name] = args[-1]
    return voltur.paged_attention(*args[:-1], **options)


def tree(batch: int, length: int, tokens: int) -> Problem:
    args, mask = paged(batch, length, tokens).args, jnp.asarray(Draw().tree(batch, tokens))
    error = _last_error("paged_attention", 1, args, tree_mask=mask)
    plain = {"causal": (voltur.paged_attention, args)}
    return Problem(partial(_with_array, "tree_mask"), (*args, mask), {}, 0, error, own_peers=plain)


def sparse(batch: int, pages: int, chosen: int) -> Problem:
    """Each key head has its own selection."""
    args = paged(batch, pages * PAGE_SIZE).args
    order = np.random.default_rng(1).random((batch, 1, KEY_HEADS, pages)).argsort()
    selected = jnp.asarray(order[..., :chosen], jnp.int32)
    error = _last_error("paged_attention", 1, args, selected=selected)
    short = {f"{chosen} pages": (voltur.paged_attention, paged(batch, chosen * PAGE_SIZE).args)}
    return Problem(
        partial(_with_array, "selected"), (*args, selected), {}, 0, error, own_peers=short
    )


def latent(batch: int, length: int, dtype: str = "float16") -> Problem:
    """16 heads, with a latent of 512 and 64 rotated numbers."""
    queries = (normal(dim, batch, 1, 16, dim, dtype=dtype) for dim in (512, 64))
    args, scale = (*queries, *_cache(batch, length, (576,), 1, dtype)), 576**-0.5
    ours = partial(voltur.latent_attention, scale=scale)

    def gathered(*args: jax.Array) -> PyTree:
        query, (pages, table, lengths) = jnp.concatenate(args[:2], 3)[:, 0], args[2:]
        keys = pages[table].reshape(batch, length, -1)
        logits = scale * jnp.einsum("bhd,bkd->bhk", query, keys, preferred_element_type="float32")
        weights = jax.nn.softmax(logits, where=jnp.arange(length) < lengths[:, None, None])
        return jnp.einsum("bhk,bkd->bhd", weights.astype(dtype), keys)[..., :512]

    peers: dict[str, list[Call]] = {
        "XLA": [(gathered, args), (partial(ours, implementation="xla"), args)]
    }
    error = _last_error("latent_attention", 2, args, scale=scale)
    return Problem(ours, args, peers, 2 * batch * length * 16 * (576 + 512), error)


def unpaged(batch: int, length: int) -> Problem:
    """Prefill's work, on our own causal attention."""
    args = tuple(
        normal(seed, batch, length, heads, DIM, dtype="float16")
        for seed, heads in enumerate((HEADS, KEY_HEADS, KEY_HEADS))
    )

    def error(output: PyTree) -> float:
        last = oracle.dot_product_attention(args[0][-1, -1:], args[1][-1], args[2][-1])
        return oracle.relative_error(output[-1, -1:], last)

    ours = partial(voltur.dot_product_attention, is_causal=True)
    return Problem(ours, args, {}, 2 * args[0].size * length, error)


WORKLOADS: dict[str, Callable[..., Problem]] = {
    "paged attention, decoding 32x4096": partial(paged, 32, 4096),
    "paged attention, decoding 32x4096, int8": partial(paged, 32, 4096, stored="int8"),
    **{
        f"paged attention, decoding 32x4096, {name}": partial(paged, 32, 4096, stored=name)
        for name in ("float8_e4m3fn", "float8_e5m2")
    },
    "paged attention, decoding 32x4096, bfloat16": partial(paged, 32, 4096, dtype="bfloat16"),
    "paged attention, decoding 1x65536": partial(paged, 1, 65536),
    "paged attention, decoding 1x65536, int8": partial(paged, 1, 65536, stored="int8"),
    "latent attention, decoding 32x4096": partial(latent, 32, 4096),
    "latent attention, decoding 32x4096, bfloat16": partial(latent, 32, 4096, "bfloat16"),
    "paged attention, a tree of 16 on 8x4096": partial(tree, 8, 4096, 16),
    "paged attention, 128 of 4096 pages, batch 8": partial(sparse, 8, 4096, 128),
    "paged attention, prefill 2x4096": partial(paged, 2, 4096, 4096),
    "unpaged attention, prefill 2x4096": partial(unpaged, 2, 4096),
}
