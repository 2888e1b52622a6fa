"""RoPE as the ops that append take it."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from voltur._ops.common import checks
from voltur._ops.common.shapes import Shapes
from voltur._ops.paged.cache import indices
from voltur._runtime.batching import Maybe


class Rotation(NamedTuple):
    """The fields that those ops' operands end with."""

    cos: Maybe = None
    sin: Maybe = None
    positions: Maybe = None  # [batch, tokens], the rows of those; by default the slots

    def covers(self, slots: jax.Array) -> jax.Array | bool:
        rows = slots if self.positions is None else self.positions
        return self.cos is None or (rows >= 0) & (rows < len(self.cos))

    def applied(self, x: jax.Array, slots: jax.Array, interleaved: bool) -> jax.Array:
        """To [batch, tokens, heads, dim]."""
        if self.cos is None or self.sin is None:
            return x
        rows = slots if self.positions is None else self.positions
        cos, sin = (table.at[rows].get(mode="clip")[:, :, None] for table in (self.cos, self.sin))
        count, axis = 2 * cos.shape[-1], -1 if interleaved else -2
        shape = (count // 2, 2) if interleaved else (2, count // 2)
        a, b = jnp.moveaxis(x[..., :count].reshape(*x.shape[:-1], *shape), axis, 0)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis)
        return jnp.concatenate([jax.lax.collapse(turned, 3), x[..., count:]], -1)


def _by_sections(
    cos: jax.Array, sin: jax.Array, positions: jax.Array, sections: object
) -> Rotation:
    """Multimodal RoPE, as tables with a row for each token."""
    if not isinstance(sections, Sequence) or len(sections) != 3:
        raise TypeError(f"mrope_sections is {sections!r}; expected three ints")
    counts = [checks.count("mrope_sections", count, 0) for count in sections]
    if sum(counts) != cos.shape[1]:
        raise ValueError(
            f"mrope_sections is {sections}; expected a sum of {cos.shape[1]}, as cos has"
        )
    flat, ends = jax.lax.collapse(positions, 1), np.cumsum(counts)

    def mixed(table: jax.Array) -> jax.Array:
        parts = zip(jnp.split(table, ends[:2], 1), flat, strict=True)
        return jnp.concatenate([part.at[rows].get(mode="clip") for part, rows in parts], 1)

    covered = ((positions >= 0) & (positions < len(cos))).all(0)
    rows = jnp.arange(covered.size, dtype=jnp.int32).reshape(covered.shape)
    return Rotation(mixed(cos), mixed(sin), jnp.where(covered, rows, -1))


def checked_rotation(
    s: Shapes, dim: int, cos: object, sin: object, positions: object, sections: object = None
) -> Rotation:
    if cos is None and sin is None:
        for name, value in {"positions": positions, "mrope_sections": sections}.items():
            if value is not None:
                raise ValueError(f"{name} needs cos and sin")
        return Rotation()
    cos, sin = s.wide("cos", cos, "positions n"), s.wide("sin", sin, "positions n")
    if 2 * s.sizes["n"] > dim or cos.size == 0:
        raise ValueError(f"cos has shape {cos.shape}; expected rows of 1 to {dim // 2}")
    if sections is None:
        rows = None if positions is None else indices(s, "positions", positions, "batch tokens")
        return Rotation(cos, sin, rows)
    if positions is None:
        raise ValueError("mrope_sections needs positions [3, batch, tokens]")
    s.sizes["sections"] = 3
    rows = indices(s, "positions", positions, "sections batch tokens")
    return _by_sections(cos, sin, rows, sections) if rows.size else Rotation()
