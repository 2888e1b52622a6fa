"""The chain of ops from one matmul to another, with a softmax between them."""

from collections.abc import Iterator
from typing import NamedTuple

from voltur._ops.common.checks import KERNEL_FLOATS
from voltur._rewrite import graph
from voltur._rewrite.graph import BROADCAST, CONVERT, DOT, IDENTITIES, RESHAPES, SOFTMAX, Value

LONGEST = 24


class Link(NamedTuple):
    """An op of the chain. The scores are its input at `place`; in a softmax, that is its axis."""

    name: str
    result: Value
    place: int


def _bare(value: Value) -> Value:
    while value.name == CONVERT and value.inputs[0].dtype.name in KERNEL_FLOATS:
        value = value.inputs[0]
    return value


def _summed_axis(total: Value, terms: Value) -> int | None:
    """If `total` is the sum of the terms over one axis, and lines up with them again."""
    moves = []
    while (total := _bare(total)).name in RESHAPES | {BROADCAST}:
        moves.append(total)
        total = total.inputs[0]
    if total.name != "reduce_sum" or not _bare(total.inputs[0]).is_same(terms):
        return None
    if len(total.params["axes"]) != 1:
        return None
    (axis,) = total.params["axes"]
    # The axes of the terms that the sum's own stand for, where they are longer than 1.
    places = [(i if size != 1 else None) for i, size in enumerate(terms.shape) if i != axis]
    for move in reversed(moves):
        if move.name == BROADCAST:
            moved = dict(zip(move.params["broadcast_dimensions"], places, strict=True))
            places = [moved.get(i) for i in range(len(move.shape))]
        elif (reshaped := graph.across_reshape(move, places, None)) is not None:
            places = reshaped
        else:
            return None
    return axis if all(place in (None, i) for i, place in enumerate(places)) else None


def _softmax(value: Value) -> tuple[Value, int] | None:
    """Its logits and its axis. Any shift that is constant along the axis cancels."""
    if value.name == SOFTMAX:
        return value.inputs[0], value.params["axis"]
    if value.name != "div" or (powers := _bare(value.inputs[0])).name != "exp":
        return None
    axis = _summed_axis(value.inputs[1], powers)
    if axis is None or powers.shape != value.shape:
        return None
    logits = powers.inputs[0]
    if logits.name == "sub" and logits.inputs[0].shape == value.shape:
        shift = graph.reduced(logits.inputs[1]).shape
        if not shift or shift[axis] == 1:
            logits = logits.inputs[0]
    return logits, axis


def _inputs_to_follow(value: Value) -> range:
    if value.name in RESHAPES | IDENTITIES | {
        CONVERT,
        BROADCAST,
        "transpose",
        "tanh",
        "div",
        "sub",
    }:
        return range(0 if graph.permutes(value) else 1)
    if value.name == "select_n" and len(value.inputs) == 3 and value.inputs[0].dtype == bool:
        return range(1, 3)
    is_scaling = value.name == DOT and not value.params["dimension_numbers"][0][0]
    return range(2 if is_scaling or value.name in ("add", "mul", "max", "min") else 0)


def ending_in(
    value: Value, links: tuple[Link, ...] = ()
) -> Iterator[tuple[Value, tuple[Link, ...]]]:
    """Each matmul from which a chain with one softmax leads to this value, and its links."""
    if value.op is None or len(links) > LONGEST or value.dtype.name not in KERNEL_FLOATS:
        return
    has_softmax = any(link.name == SOFTMAX for link in links)
    if value.name == DOT and has_softmax and value.params["dimension_numbers"][0][0]:
        yield value, links
    elif not has_softmax and (found := _softmax(value)):
        yield from ending_in(found[0], (Link(SOFTMAX, value, found[1]), *links))
    elif has_softmax or value.name not in ("add", "sub", "tanh", "max", "min"):
        for index in _inputs_to_follow(value):
            if value.inputs[index].size == value.size:
                yield from ending_in(
                    value.inputs[index], (Link(value.op.name, value, index), *links)
                )
