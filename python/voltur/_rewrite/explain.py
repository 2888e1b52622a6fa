"""`voltur.explain`: where each matmul and attention of a program runs."""

import collections
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr

from voltur import _plan
from voltur._ops.matmul import lowering, routes
from voltur._ops.matmul.problem import Problem
from voltur._rewrite import install, internals, target
from voltur._rewrite.target import Target
from voltur._runtime import devices, dispatch, terminal

MOST_ROWS = 20
_MATMULS = ("dot_general", "voltur_dot_general")


class Row(NamedTuple):
    line: str
    kind: str
    shape: tuple[int, ...]
    place: str
    advice: str = ""  # why it is not on the tensor cores, and what to do


class Explanation:
    """Printed, it is a table."""

    def __init__(self, sm: int) -> None:
        self._sm = sm
        self._flops: collections.Counter[Row] = collections.Counter()
        self._has_while = False

    @property
    def tensor_core_share(self) -> float:
        """Of the FLOPs of matmuls and attention, from 0 to 1. With none, it is 1."""
        total = self._flops.total()
        return sum(n for row, n in self._flops.items() if not row.advice) / total if total else 1.0

    def __repr__(self) -> str:
        total, ranked = self._flops.total(), self._flops.most_common()
        if not total:
            return "The program has no matmul."
        rows = [
            [x.line, x.kind, "x".join(map(str, x.shape)), f"{n / total:.1%}", x.place, x.advice]
            for x, n in ranked[:MOST_ROWS]
        ]
        if rest := ranked[MOST_ROWS:]:
            rows.append(
                [f"{len(rest)} more", "", "", f"{sum(n for _, n in rest) / total:.1%}", "", ""]
            )
        header = ["Line", "Op", "Shape", "FLOPs", "Runs on", "Why not on tensor cores"]
        notes = [
            f"With sm{self._sm}, {self.tensor_core_share:.1%} of {total:.3g} FLOPs run on tensor "
            "cores.",
            "Shapes: batch x rows x depth x columns, or batch x heads x queries x keys x dims.",
        ]
        return "\n".join(
            [terminal.table(header, rows), *notes, *["A while loop counts once."] * self._has_while]
        )

    def _place(self, equation: Any, problem: Problem) -> tuple[str, str]:
        lhs, rhs, result = (x.aval for x in (*equation.invars, *equation.outvars))
        dtypes = {lhs.dtype.name, rhs.dtype.name}
        if dtypes == {"float16"} or (_plan.has_bfloat16(self._sm) and dtypes == {"bfloat16"}):
            return "tensor cores, by XLA", ""
        if not lowering.suits(lhs, rhs, result, None):
            return "CUDA cores", f"it is {result.dtype}; use float32 or a 16-bit float"
        if not lowering.suits(lhs, rhs, result, equation.params["precision"]):
            return "CUDA cores", "its precision asks for more than TF32; use the default"
        if _plan.has_bfloat16(self._sm):
            return "tensor cores, by XLA", ""
        if routes.gains(problem, self._sm):
            return f"tensor cores, {routes.fastest(problem, self._sm)} route", ""
        return "CUDA cores", "too small to gain; a larger batch may help"

    def _rows(
        self, jaxpr: Any, scopes: str = "", line: str = "unknown"
    ) -> Iterator[tuple[Row, int]]:
        for equation in internals.without_dead_code(jaxpr).eqns:
            name, inner = equation.primitive.name, list(_jaxprs(equation))
            if not inner and name not in _MATMULS:
                continue
            within = f"{scopes}/{equation.source_info.name_stack}"
            here = target.source_line(equation.source_info).replace("unknown", line)
            if name in _MATMULS:
                (lhs, rhs), dtype = (
                    (x.aval for x in equation.invars),
                    equation.outvars[0].aval.dtype,
                )
                if lhs.size and rhs.size:
                    problem = Problem.of(lhs, rhs, equation.params["dimension_numbers"], dtype)
                    kind = f"{jnp.promote_types(lhs.dtype, rhs.dtype)} matmul"
                    row = Row(here, kind, tuple(problem.sizes), *self._place(equation, problem))
                    yield row, 2 * math.prod(problem.sizes)
            elif (shape := target.attention_shape(within)) and equation.params.get("name") in _OPS:
                yield from _attention(here, shape, equation)
            elif name == "cond":  # the costlier branch
                branches = (list(self._rows(x, within, here)) for x in inner)
                yield from max(branches, key=lambda rows: sum(n for _, n in rows))
            else:
                self._has_while |= name == "while"
                times = equation.params["length"] if name == "scan" else 1
                for x in inner:
                    yield from ((row, times * n) for row, n in self._rows(x, within, here))

    def _add(self, jaxpr: Any) -> None:
        for row, flops in self._rows(getattr(jaxpr, "jaxpr", jaxpr)):
            self._flops[row] += flops


_OPS = ("_kernels", "_reference")  # the jitted functions of _runtime/call.py


def _jaxprs(equation: Any) -> Iterator[Any]:
    for param in equation.params.values():
        for x in param if type(param) is tuple else (param,):
            if isinstance(x, Jaxpr | ClosedJaxpr):
                yield getattr(x, "jaxpr", x)


def _names(equation: Any) -> Iterator[str]:
    """Of the primitives and the handlers in it."""
    yield equation.params.get("target_name", equation.primitive.name)
    for jaxpr in _jaxprs(equation):
        for inner in jaxpr.eqns:
            yield from _names(inner)


def _attention(line: str, shape: tuple[int, ...], call: Any) -> Iterator[tuple[Row, int]]:
    """A call is the forward pass, the backward pass, or work on a mask that JAX has split off."""
    batch, heads, queries, keys, key_dim, value_dim = shape
    names = set(_names(call))
    handlers = " ".join(name for name in names if name.startswith("voltur_sm"))
    if not handlers and "dot_general" not in names:
        return
    is_backward = "prepare_queries" in handlers if handlers else "exp" not in names
    for x in (*call.invars, *call.outvars):  # vmap adds to the batch of the arrays alone
        if sorted(x.aval.shape[-3:]) == sorted((heads, queries, value_dim)):
            batch = max(batch, math.prod(x.aval.shape[:-3]))
    kind = "attention's gradient" if is_backward else "attention"
    flops = 2 * batch * heads * queries * keys * (key_dim + value_dim) * (1 + is_backward)
    yield Row(line, kind, (batch, *shape[1:]), "tensor cores, our kernels"), flops


@dataclass(frozen=True)
class _OnPaper(Target):
    """Finds attention as a library would, and traces the reference in its place."""

    @property
    def takes_attention(self) -> bool:
        return True


def architecture(implementation: str | None) -> int:
    if implementation == "xla":
        raise ValueError('implementation is "xla"; expected a library, such as "sm75" for a T4')
    if implementation is not None:
        return dispatch.LIBRARIES[implementation].sm
    return devices.architecture_for(devices.compute_capability() or 75)


def explain(
    fn: Callable[..., Any], *args: Any, implementation: str | None = None, **kwargs: Any
) -> Explanation:
    """Where each matmul and attention of `fn(*args, **kwargs)` would run after `install()`.

    It only traces, so it needs no GPU and no library, and arrays may be `jax.ShapeDtypeStruct`s.
    It clears JAX's caches.

    Args:
        implementation: "sm70" for a V100, or "sm75" for a T4. By default the GPU's, or a T4.

    Returns:
        An object that prints as a table, and whose `tensor_core_share` is from 0 to 1.
    """
    explanation = Explanation(architecture(dispatch.requested(implementation)))
    leaves, structure = jax.tree.flatten((args, kwargs))
    traced = [i for i, x in enumerate(leaves) if hasattr(x, "shape") and hasattr(x, "dtype")]

    def arrays(*given: jax.Array) -> list[jax.Array]:
        own = dict(zip(traced, given, strict=True))
        args, kwargs = jax.tree.unflatten(structure, [own.get(i, x) for i, x in enumerate(leaves)])
        return [x for x in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(x, jax.Array)]

    with install.installed(_OnPaper("xla"), products=False):
        closed = jax.make_jaxpr(arrays)(*(leaves[i] for i in traced))
    explanation._add(closed.jaxpr)
    return explanation
