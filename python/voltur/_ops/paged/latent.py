"""Multi-head latent attention on a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from voltur import _plan
from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._ops.paged.attention import PagedAttention, PagedOperands, with_scale
from voltur._ops.paged.cache import Cache, checked_cache, checked_latent_pages
from voltur._ops.paged.rotation import Rotation, checked_rotation
from voltur._ops.paged.visibility import Visibility, checked_selection, checked_tree
from voltur._runtime import call
from voltur._runtime.batching import Maybe
from voltur._runtime.ffi import Spec, call_handler
from voltur._runtime.loader import Library
from voltur._runtime.op import OpAxes


class LatentAttention(PagedAttention):
    name: ClassVar[str] = "latent_attention"


class LatentOperands(NamedTuple):
    k_pages: jax.Array  # with no axis of heads
    v_pages: Maybe  # absent
    table: jax.Array
    lengths: jax.Array
    query_lengths: Maybe
    k_scale: Maybe
    v_scale: Maybe
    latent: jax.Array  # [batch, tokens, 1, dim], and so is the next
    rope_key: jax.Array
    cos: Maybe
    sin: Maybe
    positions: Maybe


@dataclass(frozen=True)
class AppendLatent:
    name: ClassVar[str] = "append_latent"
    interleaved: bool

    def reference(self, operands: LatentOperands) -> tuple[jax.Array]:
        cache, rotation = Cache.of(operands), Rotation(*operands[-3:])
        slots, real = cache.slots(operands.latent.shape[1])
        key = rotation.applied(checks.wide(operands.rope_key), slots, self.interleaved)
        new = jnp.concatenate([checks.wide(operands.latent), key], 3)[:, :, 0]
        return (cache.written(cache.k_pages, new, cache.k_scale, real & rotation.covers(slots)),)

    def axes(self, operands: LatentOperands) -> OpAxes:
        return {}, [(None, None, None)]

    def plan(self, operands: LatentOperands, sm: int, backward: bool) -> Sequence[_plan.Launch]:
        checks.require_dtype("latent", operands.latent, checks.HALF_DTYPES)
        return [Cache.of(operands).problem(operands.latent).append()]

    def forward(self, library: Library, operands: LatentOperands) -> tuple[jax.Array]:
        results: list[Spec] = [(operands.k_pages.shape, operands.k_pages.dtype), ((), "int32")]
        pages, _ = call_handler(
            library, "append_latent", operands, results, {0: 0}, interleaved=self.interleaved
        )
        return (pages,)


def append_latent(
    latent: ArrayLike,
    rope_key: ArrayLike,
    pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    query_lengths: ArrayLike | None = None,
    cos: ArrayLike | None = None,
    sin: ArrayLike | None = None,
    interleaved: bool = False,
    positions: ArrayLike | None = None,
    kv_scale: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Writes each new token's latent, and then its rotated key, to its slot.

    Donate the pages to the enclosing `jit`, and they are updated in place. The arguments that are
    not listed here are those of `append_kv`.

    Args:
        latent: [batch, tokens, latent_dim].
        rope_key: [batch, tokens, rope_dim], which `cos` and `sin` rotate.
        pages: [pages, page_size, latent_dim + rope_dim], in latent's dtype, int8 or FP8.
        kv_scale: A number, for int8 and FP8 pages. They store x / kv_scale.

    Returns:
        The pages.
    """
    s = Shapes()
    latent = s.first("latent", latent, "batch tokens latent_dim")
    rope_key = s.weights("rope_key", rope_key, "batch tokens rope_dim")
    pools = checked_latent_pages(s, pages), None
    cache = checked_cache(
        s, latent.dtype, pools, page_table, lengths, query_lengths, *[kv_scale] * 2
    )
    rotation = checked_rotation(s, s.sizes["rope_dim"], cos, sin, positions)
    operands = LatentOperands(*cache, latent[:, :, None], rope_key[:, :, None], *rotation)
    return call.run_without_derivatives(AppendLatent(bool(interleaved)), implementation, operands)[
        0
    ]


def latent_attention(
    query_latent: ArrayLike,
    query_rope: ArrayLike,
    pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    scale: ArrayLike,
    query_lengths: ArrayLike | None = None,
    tree_mask: ArrayLike | None = None,
    selected: ArrayLike | None = None,
    selected_size: int | None = None,
    kv_scale: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """Causal attention over a latent cache, as in DeepSeek-V2 and V3. It has no derivatives.

    With a token's latent c and rotated key r, the weights are the softmax of
    scale * (query_latent . c + query_rope . r), and the values are c. The arguments that are not
    listed here are those of `paged_attention`, with one key head.

    Args:
        query_latent: [batch, tokens, heads, latent_dim], with the keys' up-projection absorbed.
        query_rope: [batch, tokens, heads, rope_dim], already rotated.
        pages: [pages, page_size, latent_dim + rope_dim], as `append_latent` writes them.
        scale: The model's own, which follows from the dim of its expanded heads.
        kv_scale: A number, which int8 and FP8 pages are multiplied by.

    Returns:
        [batch, tokens, heads, latent_dim]. With `return_residual`, also [batch, tokens, heads].
    """
    s = Shapes()
    query = s.first("query_latent", query_latent, "batch tokens heads latent_dim")
    rope = s.weights("query_rope", query_rope, "batch tokens heads rope_dim")
    pools = checked_latent_pages(s, pages)[:, :, None], None
    cache = checked_cache(
        s, query.dtype, pools, page_table, lengths, query_lengths, *[kv_scale] * 2
    )
    cache, factor = with_scale(cache, scale, query)
    entries, size = checked_selection(s, selected, selected_size)
    visibility = Visibility(selected_size=size)
    tree = checked_tree(s, cache, visibility, tree_mask)
    op = LatentAttention(factor, 0.0, visibility, bool(return_residual), query.dtype)
    operands = PagedOperands(*cache, query, None, None, rope, *tree, entries)
    results = call.run_without_derivatives(op, implementation, operands)
    return results if return_residual else results[0]
