"""Proves that a matmul ends an attention, and says how to run that on our op."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from voltur import _plan
from voltur._ops.matmul.problem import free_axes
from voltur._rewrite import chains, graph
from voltur._rewrite.axes import Layout, Letters, NoMatch
from voltur._rewrite.chains import Link
from voltur._rewrite.graph import BROADCAST, CONVERT, DOT, RESHAPES, SOFTMAX, Value
from voltur._rewrite.recipe import Recipe, Step
from voltur._runtime import precisions

# A key whose logit becomes this, or less, counts as hidden.
HIGHEST_FILL = -9000.0
# Only a bias is taken to reach a bound this far out, such as the 1e8 at which AlphaFold clips.
LEAST_BOUND = 5e7


class Site(NamedTuple):
    scores: Value  # the first matmul
    result: Value  # the second
    recipe: Recipe
    operands: Sequence[Value]  # query, key, value, and then those of the recipe's steps


def _allows_tf32(matmul: Value) -> bool:
    precision = matmul.params["precision"]
    is_half = precision == jax.lax.DotAlgorithmPreset.F16_F16_F32
    return is_half or precisions.allows_tf32(precision)


def _scaled(value: Value) -> tuple[Value, float] | None:
    """If it is another array times a known number."""
    for index in {"mul": (0, 1), "div": (0,)}.get(value.name or "", ()):
        factor = graph.number(value.inputs[1 - index])
        if factor and math.isfinite(factor) and value.inputs[index].shape == value.shape:
            return value.inputs[index], factor if value.name == "mul" else 1 / factor
    return None


def _narrowed(value: Value, dtype: Any) -> tuple[Value, float]:
    """Looks through a widening from this dtype. Also gives the factor that it passed."""
    inner, factor = value, 1.0
    while inner.dtype != dtype and (found := _scaled(inner)):
        inner, factor = found[0], factor * found[1]
    is_widened = inner.name == CONVERT and inner.inputs[0].dtype == dtype != inner.dtype
    return (inner.inputs[0], factor) if is_widened and inner.dtype == jnp.float32 else (value, 1.0)


def _unrepeated(value: Value, axis: int) -> tuple[Value, int]:
    """Undoes a `jnp.repeat` along the axis. Also gives the count."""
    op, shape = value.op, list(value.shape)
    if op is not None and op.name in ("transpose", CONVERT):
        before = op.params["permutation"][axis] if op.name == "transpose" else axis
        inner, count = _unrepeated(op.inputs[0], before)
        shape[axis] //= count
        return (graph.derived(value, shape, op.compute, inner) if count > 1 else value), count
    if op is None or op.name != "reshape" or graph.permutes(value):
        return value, 1
    wide = op.inputs[0].shape
    if (
        len(wide) != len(shape) + 1
        or [*wide[:axis], *wide[axis + 2 :]] != shape[:axis] + shape[axis + 1 :]
    ):
        return value, 1
    shape[axis] = wide[axis]
    inner = graph.reduced(op.inputs[0])
    if inner.shape != (*wide[: axis + 1], 1, *wide[axis + 2 :]):
        return value, 1
    return graph.derived(value, shape, lambda x: x.reshape(shape), inner), wide[axis + 1]


def _as_mask(value: Value) -> tuple[Value, float] | None:
    """If it is booleans times a known number."""
    if value.dtype == bool:
        return value, 1.0
    inner, factor = _scaled(value) or (None, 1.0)
    if inner is None and value.name in (CONVERT, BROADCAST):
        inner = value.inputs[0]
    found = None if inner is None else _as_mask(inner)
    if found is None:
        return None
    if found[1] != 1 and not jnp.issubdtype(value.dtype, jnp.floating):
        return None  # integers would truncate the number
    mask = found[0]
    if value.op is not None and value.name == BROADCAST:
        mask = Value(
            value.shape, mask.dtype, graph.Op(BROADCAST, [mask], value.op.compute, value.params)
        )
    return mask, factor * found[1]


def _source(mask: Value) -> Value:
    """Before a broadcast that only stretches its axes, or adds leading ones."""
    while mask.name == BROADCAST:
        rank, before = len(mask.shape), len(mask.inputs[0].shape)
        if tuple(mask.params["broadcast_dimensions"]) != tuple(range(rank - before, rank)):
            break
        mask = mask.inputs[0]
    return mask


class _Reader:
    """Goes along a chain, from the first matmul."""

    def __init__(self, scores: Value) -> None:
        self.letters = Letters()
        self.steps: list[Step] = []
        self.operands: list[Value] = []
        self.keys: Layout | None = None  # the softmax's axis
        self.masks: list[tuple[Value, bool, Layout]] = []
        first, second = scores.inputs
        left = tuple(map(self.letters.new, first.shape))
        right, self.layout = self.multiplied(scores, 0, left, second)
        self.sides = left, right

    def multiplied(
        self, matmul: Value, index: int, own: Layout, other: Value
    ) -> tuple[Layout, Layout]:
        """The layouts of a matmul's other operand and of its result."""
        contracting, batch = matmul.params["dimension_numbers"]
        pairs = zip(*((*contracting[i], *batch[i]) for i in (1 - index, index)), strict=True)
        shared = {axis: own[own_axis] for axis, own_axis in pairs}
        theirs = tuple(
            shared[i] if i in shared else self.letters.new(n) for i, n in enumerate(other.shape)
        )
        sides = (theirs, own) if index else (own, theirs)
        free = (
            side[axis]
            for side, *taken in zip(sides, contracting, batch, strict=True)
            for axis in free_axes(len(side), *taken)
        )
        return theirs, (*(sides[0][axis] for axis in batch[0]), *free)

    def add(self, kind: str, operand: Value, layout: Layout | None = None, **more: Any) -> None:
        operand = graph.reduced(operand)
        layout = self.layout if layout is None else layout
        varies = tuple(a if n != 1 else () for a, n in zip(layout, operand.shape, strict=False))
        self.steps.append(Step(kind, layout=varies, **more))
        self.operands.append(operand)

    def kinds(self) -> set[str]:
        return {step.kind for step in self.steps}

    def follow(self, link: Link) -> None:
        name, result, index = link
        is_clipped = self.keys is None and self.kinds() & {"max", "min"}
        if is_clipped and name in ("add", "sub", "select_n", "mul", "div", "tanh", DOT):
            raise NoMatch
        if name in ("max", "min"):
            self.clip(name, graph.number(result.inputs[1 - index]))
        elif name == SOFTMAX:
            self.keys = (self.layout[index],)
            self.steps.append(Step(SOFTMAX))
        elif name == "transpose":
            self.layout = tuple(self.layout[axis] for axis in result.params["permutation"])
        elif name in RESHAPES or name == BROADCAST:
            axes = list(result.params.get("broadcast_dimensions", ()))
            if axes != sorted(axes):
                raise NoMatch
            self.layout = self.letters.reshaped(self.layout, result.shape)
        elif name == "tanh":
            if self.kinds() - {"times"}:
                raise NoMatch
            self.steps.append(Step(name))
        elif name in ("add", "sub"):
            self.add(name, result.inputs[1 - index])
        elif name == "select_n":
            self.select(result.inputs[0], index == 2, graph.number(result.inputs[3 - index]))
        elif name == DOT:
            other = result.inputs[1 - index]
            layout, self.layout = self.multiplied(result, index, self.layout, other)
            self.scale("mul", other, layout)
        elif name in ("mul", "div"):
            self.scale(name, result.inputs[1 - index], self.layout)

    def clip(self, name: str, bound: float | None) -> None:
        if bound is None or not (-bound if name == "max" else bound) >= LEAST_BOUND:
            raise NoMatch
        if self.kinds() & {"hide", name}:
            raise NoMatch
        self.steps.append(Step(name, number=bound))

    def select(self, mask: Value, keeps: bool, fill: float | None) -> None:
        if self.keys is None:
            if fill is None or not fill <= HIGHEST_FILL:
                raise NoMatch
            self.masks.append((_source(mask), keeps, self.layout))
            return self.add("hide", mask, number=fill, keeps=keeps)
        if fill != 0:
            raise NoMatch
        if (
            len(self.masks) == 1
            and self.masks[0][0].is_same(_source(mask))
            and self.masks[0][1:] == (keeps, self.layout)
        ):
            return self.steps.append(Step("clear"))
        return self.add("keep", mask, keeps=keeps)

    def scale(self, name: str, factor: Value, layout: Layout) -> None:
        number = graph.number(factor)
        if number is not None and 0 < number < math.inf:
            number = number if name == "mul" else 1 / number
            if any(step.kind == "hide" for step in self.steps) and self.keys is None and number < 1:
                raise NoMatch  # which could lift the fill
            return self.steps.append(Step("times", number=number))
        if self.keys is not None and name == "mul" and (found := _as_mask(factor)):
            self.add("keep", found[0], layout)
            return self.steps.append(Step("times", number=found[1]))
        is_first = not self.kinds() - {"times"}
        self.add(name, factor, layout)
        varies = set(self.letters.flat(self.steps[-1].layout or ()))
        if (
            (varies or not is_first)
            if self.keys is None
            else varies & set(self.letters.flat(self.keys))
        ):
            raise NoMatch
        return None


def _site(result: Value, index: int, scores: Value, links: Sequence[Link]) -> Site:
    reader = _Reader(scores)
    for link in links:
        reader.follow(link)
    letters, value = reader.letters, result.inputs[1 - index]
    of_value, of_result = reader.multiplied(result, index, reader.layout, value)
    summed = [reader.layout[axis] for axis in result.params["dimension_numbers"][0][index]]
    keys = set(letters.flat(reader.keys or ()))
    left, right = (set(letters.flat(side)) for side in reader.sides)
    if not keys or keys != set(letters.flat(summed)) or keys not in (left - right, right - left):
        raise NoMatch

    key_side = int(keys == right - left)
    query, query_factor = _narrowed(scores.inputs[1 - key_side], value.dtype)
    key, key_factor = _narrowed(scores.inputs[key_side], value.dtype)
    of_query, of_key = reader.sides[1 - key_side], reader.sides[key_side]
    in_scores = set(letters.flat(reader.layout))
    for axis, own in enumerate(of_key):
        if own in of_value and own and set(letters.flat([own])) <= in_scores - keys:
            (fewer_keys, count), (fewer_values, others) = (
                _unrepeated(key, axis),
                _unrepeated(value, of_value.index(own)),
            )
            if count == others > 1:
                heads, _ = letters.reshaped((own,), (fewer_keys.shape[axis], count))
                key, value = fewer_keys, fewer_values
                of_key, of_value = (
                    tuple(heads if x == own else x for x in side) for side in (of_key, of_value)
                )
    steps = [Step("times", number=query_factor * key_factor), *reader.steps]
    recipe = Recipe.of(
        tuple(letters.sizes),
        [letters.final(x) for x in (of_query, of_key, of_value, of_result)],
        [x if x.layout is None else x._replace(layout=letters.final(x.layout)) for x in steps],
        keys,
        letters.flat(reader.layout),
    )
    if recipe.widest_dim > _plan.MAX_HEAD_DIM or not all(
        jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize in (2, 4)
        for x in (query, key, value, result)
    ):
        raise NoMatch
    return Site(scores, result, recipe, (query, key, value, *reader.operands))


def _sites(matmul: Value) -> Iterator[Site]:
    for index, weights in enumerate(matmul.inputs):
        for scores, links in chains.ending_in(weights):
            shapes = (x.shape for x in (*scores.inputs, *matmul.inputs))
            if not all(isinstance(n, int) and n for shape in shapes for n in shape):
                return
            if _allows_tf32(scores) and _allows_tf32(matmul):
                try:
                    yield _site(matmul, index, scores, links)
                except NoMatch:
                    continue


def find(matmul: Value) -> Site | None:
    """The attention that ends in this matmul, if there is one."""
    return next(_sites(matmul), None)
