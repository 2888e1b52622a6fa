"""The part of a program around an attention, as a graph that a pattern can walk backwards."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Var

from voltur._rewrite import internals

CALLS = frozenset({"jit", "pjit"})
CONVERT, BROADCAST, DOT = "convert_element_type", "broadcast_in_dim", "dot_general"
SOFTMAX = "softmax"  # no primitive: `jax.nn.softmax`, where it has a derivative rule of its own
RESHAPES = frozenset({"reshape", "squeeze", "expand_dims"})
IDENTITIES = frozenset({"sharding_constraint", "name", "copy", "copy_p", "pvary"})
ELEMENTWISE = frozenset(
    {CONVERT, "select_n", "and", "or", "not", "eq", "ne", "lt", "le", "gt", "ge", "min", "max"}
    | {"add", "sub", "mul", "div", "neg", "exp", "tanh", "sqrt", "rsqrt", "stop_gradient"}
)
# The primitives that a pattern looks through. Each has one result and no effect.
KNOWN = ELEMENTWISE | RESHAPES | IDENTITIES
KNOWN |= {BROADCAST, DOT, "transpose", "iota", "reduce_max", "reduce_sum", SOFTMAX}

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x)},
    **dict.fromkeys({CONVERT, BROADCAST, "stop_gradient", *RESHAPES, *IDENTITIES}, lambda x: x),
}


@dataclass(eq=False)
class Op:
    name: str
    inputs: Sequence["Value"]
    compute: Callable[..., Any]
    params: Mapping[str, Any] = field(default_factory=dict)


class Value(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    op: Op | None = None  # that made it
    handle: Any = None  # its array or its jaxpr's variable, if the program holds one

    @property
    def name(self) -> str | None:
        return None if self.op is None else self.op.name

    @property
    def inputs(self) -> Sequence["Value"]:
        return () if self.op is None else self.op.inputs

    @property
    def params(self) -> Mapping[str, Any]:
        return {} if self.op is None else self.op.params

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_same(self, other: "Value") -> bool:
        return self.op is other.op and (self.name in KNOWN or self.handle is other.handle)


def derived(
    like: Value, shape: Sequence[int], compute: Callable[..., Any], *inputs: Value
) -> Value:
    """A value that the program does not compute."""
    return Value(tuple(shape), like.dtype, Op("derived", inputs, compute))


def softmax(logits: Value, axis: int) -> Value:
    compute = functools.partial(jax.nn.softmax, axis=axis)
    return Value(logits.shape, logits.dtype, Op(SOFTMAX, [logits], compute, {"axis": axis}))


def is_known(primitive: Any, params: Mapping[str, Any]) -> bool:
    """A call is, if it holds only what is known, as `jnp.where` and `einsum` do."""
    if primitive.name not in CALLS:
        return primitive.name in KNOWN or internals.softmax_axis(primitive, params) is not None
    closed = params["jaxpr"]
    return not closed.consts and all(is_known(x.primitive, x.params) for x in closed.jaxpr.eqns)


def applied(
    primitive: Any, params: Mapping[str, Any], inputs: Sequence[Value], types: Sequence[Any]
) -> tuple[list[Value], list[Value]]:
    """The results of a known primitive, and the matmuls that it holds."""
    if (axis := internals.softmax_axis(primitive, params)) is not None:
        return [softmax(inputs[0], axis)], []
    if primitive.name not in CALLS:
        op = Op(primitive.name, inputs, functools.partial(primitive.bind, **params), params)
        results = [Value(kind.shape, kind.dtype, op) for kind in types]
        return results, results if primitive.name == DOT else []
    jaxpr, matmuls = params["jaxpr"].jaxpr, []
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for x in jaxpr.eqns:
        own = [read(values, atom) for atom in x.invars]
        results, found = applied(x.primitive, x.params, own, [y.aval for y in x.outvars])
        values.update(zip(x.outvars, results, strict=True))
        matmuls += found
    return [read(values, atom) for atom in jaxpr.outvars], matmuls


def read(values: Mapping[Var, Value], atom: Any) -> Value:
    if isinstance(atom, Literal):
        kind: Any = atom.aval
        return Value(kind.shape, kind.dtype, handle=np.asarray(atom.val, kind.dtype))
    return values[atom]


def evaluate(value: Value, known: dict[Any, Any]) -> Any:
    """`known` has the arrays of variables, and of the ops that have run."""
    if value.op in known:
        return known[value.op]
    if value.handle is not None or value.op is None:
        return known[value.handle] if isinstance(value.handle, Var) else value.handle
    known[value.op] = value.op.compute(*(evaluate(x, known) for x in value.inputs))
    return known[value.op]


def variables(value: Value, without: Sequence[Op | None]) -> Iterator[Var]:
    """Those that `evaluate` needs, if it knows these ops."""
    if isinstance(value.handle, Var):
        yield value.handle
    elif value.handle is None and value.op not in without:
        for x in value.inputs:
            yield from variables(x, without)


def number(value: Value, depth: int = 8) -> float | None:
    """The number that fills an array, if it is known at trace time."""
    if value.name in _ON_NUMBERS and depth:
        numbers = []
        for x in value.inputs:
            numbers.append(number(x, depth - 1))
            if numbers[-1] is None:
                return None
        with np.errstate(all="ignore"):
            return float(np.asarray(_ON_NUMBERS[value.name](*numbers)).astype(value.dtype))
    known = internals.constant(value.handle) if value.size == 1 else None
    if known is None or isinstance(known, Var) or jnp.iscomplexobj(known):
        return None
    return float(np.asarray(known).item())


def permutes(value: Value) -> bool:
    return value.name == "reshape" and value.params["dimensions"] is not None


def across_reshape(value: Value, entries: Sequence[Any], unit: Any) -> list[Any] | None:
    """From an entry for each axis of a reshape's input to those of its result, where an axis of
    size 1 gets `unit`. Gives None if the reshape does more than add and drop such axes."""
    before = value.inputs[0].shape
    if [n for n in before if n != 1] != [n for n in value.shape if n != 1] or permutes(value):
        return None
    kept = iter(entry for entry, size in zip(entries, before, strict=True) if size != 1)
    return [unit if size == 1 else next(kept) for size in value.shape]


def reduced(value: Value, depth: int = 8) -> Value:
    """The array with size 1 on each axis that the program broadcasts it over."""
    op = value.op
    if op is None or not depth or value.size == 1:
        return value
    if op.name == "iota":
        axis = op.params["dimension"]
        shape = [size if i == axis else 1 for i, size in enumerate(value.shape)]
        return derived(value, shape, lambda: jax.lax.broadcasted_iota(value.dtype, shape, axis))
    if op.name not in ELEMENTWISE | RESHAPES | {BROADCAST, "transpose", "pvary"}:
        return value
    inputs = [reduced(x, depth - 1) for x in op.inputs]
    compute: Callable[..., Any]
    if op.name == BROADCAST:
        axes = op.params["broadcast_dimensions"]
        sizes = dict(zip(axes, inputs[0].shape, strict=True))
        shape = [sizes.get(axis, 1) for axis in range(len(value.shape))]
        compute = functools.partial(
            jax.lax.broadcast_in_dim, shape=shape, broadcast_dimensions=axes
        )
    elif op.name in RESHAPES:
        if (moved := across_reshape(value, inputs[0].shape, 1)) is None:
            return value
        shape = moved
        compute = functools.partial(jax.lax.reshape, new_sizes=shape)
    elif op.name == "transpose":
        shape, compute = [inputs[0].shape[axis] for axis in op.params["permutation"]], op.compute
    else:
        shape = list(jnp.broadcast_shapes(*(x.shape for x in inputs)))

        def compute(*arrays: jax.Array) -> Any:
            return op.compute(*(jnp.broadcast_to(x, shape) for x in arrays))

    return value if tuple(shape) == value.shape else derived(value, shape, compute, *inputs)
