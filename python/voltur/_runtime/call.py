"""The way from an op to its kernels, and the JAX transforms that every op gets on it.

Outermost first: derivatives, the choice of platform, `vmap`, sharding, and then the op's own code,
which sees one instance on one device.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters.ad import zeros_like_aval

from voltur import _plan
from voltur._runtime import batching, derivatives, dispatch, sharding
from voltur._runtime.batching import Arrays, Function, present
from voltur._runtime.loader import Library
from voltur._runtime.op import ForwardOp, Gradients, Op, Results
from voltur._runtime.sharding import Axes

# For `jax.checkpoint_policies`: the results that a backward pass needs from the forward one.
RESIDUALS = "voltur_residuals"


Operands = TypeVar("Operands", bound=NamedTuple)
# Inside the transforms, every op is alike.
_ForwardOp = ForwardOp[Any, Arrays]


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """The ops broadcast and widen on purpose, whatever the caller forbids in its own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


_caller: contextvars.ContextVar[str | None] = contextvars.ContextVar("caller", default=None)


@contextlib.contextmanager
def on_behalf_of(op: str) -> Iterator[None]:
    """Errors and warnings name this op, not the pieces that it runs. The outermost counts."""
    token = _caller.set(_caller.get() or op)
    try:
        yield
    finally:
        _caller.reset(token)


_is_lenient = contextvars.ContextVar("is_lenient", default=False)


@contextlib.contextmanager
def leniently() -> Iterator[None]:
    """For a program that did not ask for us: even a named implementation has every derivative."""
    token = _is_lenient.set(True)
    try:
        yield
    finally:
        _is_lenient.reset(token)


def _launches(
    op: _ForwardOp, operands: NamedTuple, backward: bool, sm: int
) -> Sequence[_plan.Launch]:
    if not all(isinstance(size, int) for x in jax.tree.leaves(operands) for size in x.shape):
        raise ValueError("a shape is symbolic, and the kernels are planned for known sizes")
    return op.plan(operands, sm, backward)


def _route(op: _ForwardOp, implementation: str | None, operands: NamedTuple) -> "_Route | None":
    name, caller = dispatch.requested(implementation), _caller.get() or op.name
    if any(x is not None and x.size == 0 for x in operands):
        dispatch.choose(caller, name)  # the reference has nothing to compute
        return None
    library = dispatch.choose(caller, name, functools.partial(_launches, op, operands, False))
    if library is None:
        return None
    return _Route(op, type(operands), library, name, caller, _is_lenient.get())


def run(op: Op[Operands, Results], implementation: str | None, operands: Operands) -> Results:
    route = _route(op, implementation, operands)
    results = _reference(op, operands) if route is None else _kernels(route, tuple(operands))
    return cast(Results, tuple(results))


def run_without_derivatives(
    op: ForwardOp[Operands, Results], implementation: str | None, operands: Operands
) -> Results:
    route = _route(op, implementation, operands)
    arrays = derivatives.constant(op.name, tuple(operands))
    results = (
        _reference(op, operands._make(arrays)) if route is None else _forward_kernels(route, arrays)
    )
    return cast(Results, tuple(results))


@functools.partial(jax.jit, static_argnums=0)
def _reference(op: _ForwardOp, operands: NamedTuple) -> Arrays:
    with usual_promotion():
        return op.reference(operands)


@dataclass(frozen=True)
class _Route:
    op: _ForwardOp
    named: Callable[..., NamedTuple]  # the class of its operands, which travel as a plain tuple
    library: Library
    name: str | None  # the implementation that was asked for
    caller: str  # the op that errors name
    is_lenient: bool

    def launch(
        self,
        kernel: Function,
        reference: Function,
        axes: tuple[Sequence[Axes], Sequence[Axes]],
        arrays: Arrays,
    ) -> Arrays:
        operands, results = ([("group", *names) for names in each] for each in axes)

        def wrap(function: Function) -> Function:
            local = batching.per_group(usual_promotion()(function))
            return batching.grouped(sharding.partitioned(local, operands, results, self.library))

        def run(arrays: Arrays) -> Arrays:
            if self.name is not None:
                return wrap(kernel)(arrays)
            # A process with a GPU may still place a computation on the CPU. On an explicit mesh,
            # the reference must be split as the kernels are, or the branches' types would differ.
            branches = {"cuda": wrap(kernel), "default": wrap(reference)}
            return tuple(jax.lax.platform_dependent(arrays, **branches))

        return derivatives.with_tangents_of(self.for_tangents(reference), run, arrays)

    def for_tangents(self, reference: Function) -> Function:
        """Tracing it warns, or raises if the call names an implementation."""

        def announced(arrays: Arrays) -> Arrays:
            reason = (
                "the kernels have only first derivatives, in reverse mode, so jvp, jacfwd and "
                'higher derivatives need implementation="xla"'
            )
            dispatch.fall_back(self.caller, None if self.is_lenient else self.name, reason)
            with usual_promotion():
                return tuple(reference(arrays))

        return announced

    @property
    def differentiable(self) -> Op[Any, Arrays]:
        return cast(Op[Any, Arrays], self.op)

    def axes(self, op: _ForwardOp, operands: Arrays) -> tuple[Sequence[Axes], Sequence[Axes]]:
        split, results = op.axes(self.named(*operands))
        whole = self.named(*(() if x is None else (None,) * x.ndim for x in operands))
        return tuple(whole._replace(**split)), results

    def forward(self, op: _ForwardOp, operands: Arrays) -> Arrays:
        return self.launch(
            lambda arrays: op.forward(self.library, self.named(*arrays)),
            lambda arrays: op.reference(self.named(*arrays)),
            self.axes(op, operands),
            operands,
        )

    def backward(
        self, operands: Arrays, residuals: Arrays, cotangents: Arrays, indices: Sequence[int]
    ) -> Arrays:
        op, first, second = self.differentiable, len(operands), len(operands) + len(residuals)
        names = self.named(*operands)._fields
        wanted = frozenset(names[i] for i in indices)

        def in_order(gradients: Gradients) -> Arrays:
            return tuple(gradients[name] if name in wanted else None for name in names)

        def kernel(arrays: Arrays) -> Arrays:
            parts = self.named(*arrays[:first]), arrays[first:second], arrays[second:]
            return in_order(op.backward(self.library, *parts, wanted))

        def reference(arrays: Arrays) -> Arrays:
            pull_back = jax.vjp(op.reference, self.named(*arrays[:first]))[1]
            return in_order(pull_back(arrays[second:])[0]._asdict())

        operand_axes, result_axes = self.axes(op, operands)
        residual_axes = self.axes(op.with_residuals, operands)[1] if op.with_residuals else ()
        axes = ((*operand_axes, *residual_axes, *result_axes), operand_axes)
        gradients = self.launch(kernel, reference, axes, (*operands, *residuals, *cotangents))
        return tuple(map(sharding.sharded_as, gradients, jax.tree.map(jax.typeof, operands)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(route: _Route, operands: Arrays) -> Arrays:
    return route.forward(route.op, operands)


def _jvp(route: _Route, primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
    op, (operands,), indices = route.differentiable, primals, derivatives.varied(*tangents)

    def reference(arrays: Arrays) -> Arrays:
        return tuple(_reference(op, route.named(*arrays)))

    planner = functools.partial(_launches, op, route.named(*operands), True)
    if dispatch.choose(route.caller, route.name, planner) is None:
        return derivatives.jvp(reference, operands, *tangents)
    results = route.forward(op.with_residuals or op, operands)
    if op.with_residuals:
        results = jax.tree.map(lambda y: checkpoint_name(y, RESIDUALS), results)
    fixed, saved = jax.tree.flatten((operands, results if op.with_residuals else ()))
    results = results[: len(route.axes(op, operands)[1])]
    types, structure = jax.tree.flatten(jax.tree.map(jax.typeof, results))

    def zeros(*_: object) -> Sequence[jax.Array]:
        return [zeros_like_aval(kind) for kind in types]

    def apply(fixed: Sequence[jax.Array], own: Sequence[jax.Array]) -> Sequence[jax.Array]:
        operands, _ = jax.tree.unflatten(saved, fixed)
        pair = derivatives.partial_jvp(route.for_tangents(reference), operands, indices, own)
        return [*map(present, map(sharding.sharded_as, jax.tree.leaves(pair[1]), types))]

    def transpose(fixed: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Arrays:
        operands, residuals = jax.tree.unflatten(saved, fixed)
        gradients = route.backward(
            operands, residuals, jax.tree.unflatten(structure, cotangents), indices
        )
        return tuple(gradients[i] for i in indices)

    own = [tangents[0][i] for i in indices]
    leaves = derivatives.Linear(apply, transpose, zeros)(fixed, own) if own else zeros()
    return results, jax.tree.unflatten(structure, leaves)


_differentiable.defjvp(_jvp, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=0)
def _kernels(route: _Route, operands: Arrays) -> Arrays:
    return tuple(_differentiable(route, sharding.varying_alike(operands)))


@functools.partial(jax.jit, static_argnums=0)
def _forward_kernels(route: _Route, operands: Arrays) -> Arrays:
    return route.forward(route.op, operands)
