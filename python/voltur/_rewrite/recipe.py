"""A matched attention as static data, and its run on our op."""

import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from voltur._ops.attention import stock
from voltur._ops.attention.dot_product import dot_product_attention
from voltur._ops.attention.dropout import Kept
from voltur._rewrite import biases
from voltur._rewrite.axes import Axis, Layout, rearranged
from voltur._runtime import call
from voltur._runtime.batching import Maybe

# With a ready mask the rate only scales what is kept. The program's own factor does that here.
_NO_GAIN = 2.0**-30


class Step(NamedTuple):
    """What the program does to the scores, and after "softmax" to the weights.

    "times" multiplies by a number, and "mul", "div", "add" and "sub" take an array. Where a mask is
    not `keeps`, "hide" puts the number and "keep" puts zero. "clear" does that with hide's mask.
    "max" and "min" clip at the number, just before the softmax.
    """

    kind: str
    number: float = 1.0
    layout: Layout | None = None  # of its operand, if it has one
    keeps: bool = True


class Recipe(NamedTuple):
    sizes: tuple[int, ...]  # of the letters
    layouts: tuple[Layout, ...]  # the program's query, key, value and result
    steps: tuple[Step, ...]
    batch: Layout
    key_heads: Axis
    group: Axis  # the query heads of one key head
    queries: Axis
    keys: Axis
    key_dim: Axis
    value_dim: Axis
    layout: str  # of our op: the one in which the keys lie

    @classmethod
    def of(
        cls,
        sizes: tuple[int, ...],
        layouts: Sequence[Layout],
        steps: Sequence[Step],
        keys: Collection[int],
        scores: Axis,
    ) -> "Recipe":
        query, key, value, _ = (sum(layout, ()) for layout in layouts)
        shared = [x for x in dict.fromkeys(key + value) if x in scores and x not in keys]
        free = [x for x in query if x in scores and x not in shared]
        masked = {x for step in steps if step.kind == "hide" for x in sum(step.layout or (), ())}
        queries = sorted(free, key=lambda x: (x in masked, sizes[x]))[-1:]
        group = tuple(x for x in free if x not in queries)
        in_order = tuple(x for x in key if x in keys)
        is_seq = bool(shared) and shared[-1] in key[key.index(in_order[0]) :]
        heads = shared[-1:] if is_seq or len(shared) > 1 or not group else []
        return cls(
            *(sizes, tuple(layouts), tuple(steps), tuple((x,) for x in shared if x not in heads)),
            *(tuple(heads), group, tuple(queries), in_order),
            tuple(x for x in key if x not in scores),
            tuple(x for x in value if x not in scores),
            "seq" if is_seq or not heads else "heads",
        )

    def size(self, *axes: Axis) -> int:
        return math.prod(self.sizes[letter] for axis in axes for letter in axis)

    @property
    def widest_dim(self) -> int:
        return max(self.size(self.key_dim), self.size(self.value_dim))

    @property
    def shape(self) -> tuple[int, ...]:
        """Batch, heads, queries, keys, key dim and value dim."""
        rest = self.key_heads + self.group, self.queries, self.keys, self.key_dim, self.value_dim
        return self.size(*self.batch), *map(self.size, rest)

    def vectors(self, heads: Axis, rows: Axis, dim: Axis) -> Layout:
        return *self.batch, *((rows, heads) if self.layout == "seq" else (heads, rows)), dim


class _Terms:
    """The steps, gathered into our op's arguments. Arrays have the layout of the scores."""

    def __init__(self) -> None:
        self.scale: Any = 1.0
        self.cap: float | None = None
        self.gain: Any = 1.0  # of the output
        self.biases: list[jax.Array] = []
        self.masks: list[jax.Array] = []
        self.kept: list[jax.Array] = []
        self.fill = -math.inf
        self.bounds = biases.Bounds()
        self.filled: Any = 0.0  # the biases and the fills, in the program's order
        self.is_uneven = False  # whether hidden keys may end with different logits
        self.clears = self.is_weights = False

    def take(self, step: Step, x: Any) -> None:
        if step.kind in ("times", "mul", "div"):
            factor = step.number if x is None else x.astype(jnp.float32)
            self._multiply(1 / factor if step.kind == "div" else factor)
        elif step.kind in ("add", "sub"):
            self.biases.append(x if step.kind == "add" else -x)
            self.filled += self.biases[-1].astype(jnp.float32)
            self.is_uneven |= bool(self.masks)
        elif step.kind == "hide":
            self.is_uneven |= bool(self.masks) and step.number != self.fill
            self.masks.append(x if step.keeps else ~x)
            self.fill = max(self.fill, step.number)
            self.filled = jnp.where(self.masks[-1], self.filled, step.number)
        elif step.kind == "keep":
            self.kept.append(x if step.keeps else ~x)
        elif step.kind in ("max", "min"):
            self.bounds = self.bounds._replace(
                **{"low" if step.kind == "max" else "high": step.number}
            )
        self.cap = 1.0 if step.kind == "tanh" else self.cap
        self.clears |= step.kind == "clear"
        self.is_weights |= step.kind == "softmax"

    def _multiply(self, factor: Any) -> None:
        if self.is_weights:
            self.gain = self.gain * factor
            return
        self.scale = self.scale * factor
        self.cap = self.cap and self.cap * factor
        if self.biases or self.masks:
            self.biases = [x.astype(jnp.float32) * factor for x in self.biases]
            self.filled, self.fill = self.filled * factor, self.fill * factor


def _all(masks: Sequence[jax.Array]) -> jax.Array | None:
    return functools.reduce(operator.and_, masks) if masks else None


@functools.partial(jax.jit, static_argnums=(0, 1))
@call.usual_promotion()
@call.leniently()
def run(recipe: Recipe, implementation: str | None, *operands: jax.Array) -> jax.Array:
    """In the layout of the program's result."""
    r, heads = recipe, recipe.key_heads + recipe.group
    of_output, of_scores = (
        r.vectors(heads, r.queries, r.value_dim),
        (*r.batch, heads, r.queries, r.keys),
    )
    targets = (
        r.vectors(heads, r.queries, r.key_dim),
        *(r.vectors(r.key_heads, r.keys, dim) for dim in (r.key_dim, r.value_dim)),
    )
    dtype = jnp.result_type(*operands[:3])
    query, key, value = (
        jnp.broadcast_to(
            rearranged(x.astype(dtype), source, target, r.sizes), [*map(r.size, target)]
        )
        for x, source, target in zip(operands, r.layouts, targets, strict=False)
    )
    terms, rest = _Terms(), iter(operands[3:])
    for step in r.steps:
        has_operand = step.layout is not None
        terms.take(
            step,
            rearranged(next(rest), step.layout or (), of_scores, r.sizes) if has_operand else None,
        )

    def like_output(x: jax.Array) -> jax.Array:
        return x.swapaxes(-2, -3) if r.layout == "seq" else x

    mask, kept, parts = _all(terms.masks), _all(terms.kept), terms.biases
    hides_twice = mask is not None and len(parts) + len(terms.masks) > 1
    if (
        hides_twice
        and (terms.is_uneven or terms.filled.shape[-3] == 1 < r.size(heads))
        and terms.fill > -math.inf
        and not terms.clears
    ):
        # The bias may be a mask too. Where it hides all that the mask leaves, the fills compete.
        sunk = ~(mask & (terms.filled > terms.fill / 2)).any(-1, keepdims=True)
        query, parts, mask = jnp.where(like_output(sunk), 0, query), [terms.filled], None
    op: Any = dot_product_attention if terms.clears else stock.attention

    def attend(bias: Maybe, shown: Maybe, is_flat: Maybe) -> Any:
        return op(
            query if is_flat is None else jnp.where(like_output(is_flat), 0, query),
            *(key, value, bias, mask if shown is None else shown),
            scale=terms.scale,
            logits_soft_cap=terms.cap,
            layout=r.layout,
            precision="tensorfloat32",
            dropout_rate=0.0 if kept is None else _NO_GAIN,
            dropout_key=None if kept is None else Kept(kept),
            implementation=implementation,
        )

    output = biases.attend_with(attend, parts, terms.bounds, may_mask=mask is None)
    if not isinstance(terms.gain, float) or terms.gain != 1:
        gain = like_output(terms.gain) if jnp.ndim(terms.gain) else terms.gain
        # A program that drops every weight may divide by zero, and then discard that.
        output = output * jnp.where(jnp.isinf(gain), 0, jnp.float32(gain))
    return rearranged(output, of_output, r.layouts[3], r.sizes)
