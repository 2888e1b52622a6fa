"""Keeping the accepted path of a speculative tree."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._ops.paged.cache import indices, located, new_slots
from voltur._runtime import call

Pools = TypeVar("Pools")


@call.usual_promotion()
def keep_accepted(
    pages: Pools,
    page_table: ArrayLike,
    lengths: ArrayLike,
    accepted: ArrayLike,
    *,
    query_lengths: ArrayLike | None = None,
) -> tuple[Pools, jax.Array]:
    """Moves the accepted ones of the new tokens, in their order, to the first of the new slots.

    Donate the pages to the enclosing `jit`, and they are updated in place. A token does not move
    from or to a slot that the table lacks.

    Args:
        pages: A pool [pages, page_size, ...] of any dtype, or a pytree of pools with one table.
        page_table, lengths, query_lengths: As in the call that wrote the tokens.
        accepted: Booleans [batch, tokens]. For the path to a node, that is its row of `tree_mask`.

    Returns:
        The pages, and the lengths without the rejected tokens.
    """
    s = Shapes()
    accepted = s.fitted("accepted", checks.array("accepted", accepted), "batch tokens")
    if accepted.dtype != jnp.bool_:
        raise TypeError(f"accepted has dtype {accepted.dtype}; expected bool")
    table = indices(s, "page_table", page_table, "batch max_pages")
    lengths = jnp.clip(indices(s, "lengths", lengths, "batch"), 0, _plan.MAX_AXIS)
    counts = None if query_lengths is None else indices(s, "query_lengths", query_lengths, "batch")
    slots, real = new_slots(lengths, counts, accepted.shape[1])
    kept, old = accepted & real, lengths - real.sum(1, jnp.int32)
    targets = old[:, None] + jnp.cumsum(kept, 1, jnp.int32) - 1

    def compacted(value: object) -> jax.Array:
        pool = checks.array("pages", value)
        if pool.ndim < 2 or 0 in pool.shape[:2]:
            raise ValueError(f"pages has shape {pool.shape}; expected [pages, page_size, ...]")
        source = located(table, pool.shape, slots, kept)
        target = located(table, pool.shape, targets, source[0] < len(pool))
        # Or XLA would read inside the scatter, and so have to copy the pool.
        moved = jax.lax.optimization_barrier(pool.at[source].get(mode="clip"))
        return pool.at[target].set(moved, mode="drop")

    return jax.tree.map(compacted, pages), old + kept.sum(1, jnp.int32)
