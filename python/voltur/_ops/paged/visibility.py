"""Which keys the new tokens see: the options that say so, and their mask for the reference."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._ops.paged.cache import Cache, indices
from voltur._runtime.batching import Maybe


class Choices(NamedTuple):
    """The options that are arrays."""

    tree: Maybe = None  # [batch, tokens, tokens]
    positions: Maybe = None  # [batch, tokens] of a tree's tokens, if anything depends on them
    selected: Maybe = None  # [batch, tokens or 1, key heads or 1, entries]


@dataclass(frozen=True)
class Visibility:
    window: int = _plan.MAX_AXIS
    sink_tokens: int = 0
    chunk_size: int = _plan.MAX_AXIS
    is_causal: bool = True
    selected_size: int = 1

    @property
    def is_local(self) -> bool:
        return min(self.window, self.chunk_size) < _plan.MAX_AXIS

    def near(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        """Whether the window and the chunks let these positions see those."""
        in_window = (queries - keys < self.window) | (keys < self.sink_tokens)
        return in_window & (queries // self.chunk_size == keys // self.chunk_size)

    def counts(self, cache: Cache, choices: Choices, tokens: int) -> tuple[jax.Array, jax.Array]:
        """How often each token sees each key, [batch, key heads or 1, tokens, keys]; and how far
        behind it the key is, without the axis of heads."""
        (tree, positions, selected), page_size = choices, cache.k_pages.shape[1]
        keys = jnp.arange(cache.table.shape[1] * page_size, dtype=jnp.int32)[None]
        slots, real = cache.slots(tokens, self.is_causal)
        positions = slots if positions is None else positions
        seen = self.near(positions[..., None], keys[:, None]) & (keys[:, None] <= slots[..., None])
        if not self.is_causal:
            seen = jnp.ones_like(seen)
        key_positions = keys
        if tree is not None and tokens > 0:
            token = jnp.clip(keys - slots[:, :1], 0, tokens - 1)
            is_new = (keys >= slots[:, :1]) & jnp.take_along_axis(real, token, 1)
            seen = jnp.where(is_new[:, None], jnp.take_along_axis(tree, token[:, None], 2), seen)
            key_positions = jnp.where(is_new, jnp.take_along_axis(positions, token, 1), keys)
        exists = jnp.repeat(cache.is_page(cache.table), page_size, 1)
        seen &= (exists & (keys < cache.lengths[:, None]))[:, None] & real[..., None]
        counts = seen[:, None].astype(jnp.float32)
        if selected is not None:
            blocks = keys.size // self.selected_size
            entries = jnp.where(selected < 0, blocks, selected).swapaxes(1, 2)
            rows = jnp.indices(entries.shape, sparse=True)[:3]
            times = jnp.zeros((*entries.shape[:3], blocks), jnp.float32)
            times = times.at[(*rows, entries)].add(1, mode="drop")
            counts *= jnp.repeat(times, self.selected_size, 3)
        return counts, positions[..., None] - key_positions[:, None]


def checked_tree(
    s: Shapes, cache: Cache, visibility: Visibility, mask: object, has_alibi: bool = False
) -> tuple[Maybe, Maybe]:
    """The mask, with any window and chunks applied to it, and the positions."""
    if mask is None:
        return None, None
    tree = s.fitted("tree_mask", checks.array("tree_mask", mask), "batch tokens tokens")
    if tree.dtype != jnp.bool_:
        raise TypeError(f"tree_mask has dtype {tree.dtype}; expected bool")
    if not (visibility.is_local or has_alibi):
        return tree, None
    slots, real = cache.slots(tree.shape[1])
    depths = jnp.maximum((tree & real[:, None]).sum(2, dtype=jnp.int32) - 1, 0)
    positions = slots[:, -1:] + 1 - real.sum(1, jnp.int32, keepdims=True) + depths
    return tree & visibility.near(positions[:, :, None], positions[:, None]), positions


def checked_selection(s: Shapes, selected: object, size: object) -> tuple[Maybe, int]:
    if selected is None:
        if size is not None:
            raise ValueError(f"selected_size is {size!r}, but there is no `selected`")
        return None, 1
    page_size = s.sizes["page_size"]
    size = page_size if size is None else checks.count("selected_size", size)
    if size not in (1, page_size):
        raise ValueError(f"selected_size is {size}; expected 1 or the page size, {page_size}")
    entries = indices(s, "selected", selected, "batch tokens_or_1 key_heads_or_1 entries")
    for axis in ("tokens", "key_heads"):
        if s.sizes[f"{axis}_or_1"] not in (1, s.sizes[axis]):
            raise ValueError(
                f"selected has shape {entries.shape}; expected 1 or {s.sizes[axis]} for its {axis}"
            )
    return entries, size
