"""`voltur.accelerate`: the rewrites of `install` as a transform of one function's jaxpr."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Var, jaxpr_as_fun

from voltur._ops.matmul import primitive
from voltur._rewrite import graph, internals, matching, target
from voltur._rewrite.graph import Op, Value
from voltur._rewrite.matching import Site
from voltur._rewrite.target import Target
from voltur._runtime import dispatch, sharding

P = ParamSpec("P")
Result = TypeVar("Result")

# The primitives whose jaxprs are plain parts of the program, unlike a Pallas kernel's.
_NESTS = graph.CALLS | {"scan", "while", "cond", "checkpoint", "remat2", "shard_map", "closed_call"}
_NESTS |= {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr"}

# So that a function that JAX has compiled stays the same object. None stands for no change.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Target, Any]] = weakref.WeakKeyDictionary()


def _reached(roots: Iterable[Value], sites: Sequence[Site]) -> set[Op]:
    """The ops that are needed once these sites are ours."""
    operands = {site.result.op: site.operands for site in sites}
    found, left = set(), list(roots)
    while left:
        op = left.pop().op
        if op is not None and op not in found:
            found.add(op)
            left += operands.get(op, op.inputs)
    return found


def _spliced(
    equation: Any, values: Sequence[Value], sites: Sequence[Site], to: Target
) -> list[Any]:
    """The equations that replace one which holds the ends of these sites."""
    needed = (*values, *(x for site in sites for x in site.operands))
    ends = [site.result.op for site in sites]
    inputs = list(dict.fromkeys(var for x in needed for var in graph.variables(x, ends)))

    def replacement(*arrays: jax.Array) -> list[jax.Array]:
        known: dict[Any, Any] = dict(zip(inputs, arrays, strict=True))
        return to.attend(sites, values, [x.aval for x in equation.outvars], known)

    varies = any(sharding.varying_axes(x.aval) for x in inputs)
    with equation.ctx.manager, internals.tracking_variation(varies):
        mesh = jax.sharding.get_abstract_mesh()
        manual = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        closed = jax.make_jaxpr(replacement, axis_env=manual)(*(x.aval for x in inputs))
    jaxpr = closed.jaxpr
    names = dict(zip((*jaxpr.invars, *jaxpr.outvars), (*inputs, *equation.outvars), strict=True))
    if closed.consts or len(names) < len(inputs) + len(values):
        raise ValueError("it closes over an array, or gives a result twice")

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [names.get(x, x) if isinstance(x, Var) else x for x in atoms]

    where = equation.source_info
    return [
        x.replace(
            invars=renamed(x.invars),
            outvars=renamed(x.outvars),
            source_info=where.replace(name_stack=where.name_stack + x.source_info.name_stack),
        )
        for x in jaxpr.eqns
    ]


def _without_unused(equations: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    needed, kept = {x for x in results if isinstance(x, Var)}, []
    for equation in reversed(equations):
        if equation.effects or needed.intersection(equation.outvars):
            kept.append(equation)
            needed.update(x for x in equation.invars if isinstance(x, Var))
    return kept[::-1]


def _with_our_attention(jaxpr: Any, consts: Sequence[Any], to: Target) -> Sequence[Any]:
    def held(var: Any, op: Op | None = None, handle: Any = None) -> Value:
        shape, dtype = getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", None)
        return Value(shape, dtype, op, var if handle is None else handle)

    values = {var: held(var) for var in (*jaxpr.constvars, *jaxpr.invars)}
    for var, x in zip(jaxpr.constvars, consts, strict=False):
        if values[var].shape == () and not isinstance(x, jax.core.Tracer):
            values[var] = held(var, handle=x)
    roots: list[Value] = []
    candidates: dict[int, tuple[list[Value], list[Site]]] = {}
    for i, x in enumerate(jaxpr.eqns):
        inputs = [graph.read(values, atom) for atom in x.invars]
        ops: list[Op | None] = [Op("other", inputs, x.primitive.bind)] * len(x.outvars)
        if graph.is_known(x.primitive, x.params):
            results, matmuls = graph.applied(
                x.primitive, x.params, inputs, [y.aval for y in x.outvars]
            )
            candidates[i] = results, list(filter(None, map(matching.find, matmuls)))
            ops = [
                y.op if y.name in graph.KNOWN else op for y, op in zip(results, ops, strict=True)
            ]
        values.update((var, held(var, op)) for var, op in zip(x.outvars, ops, strict=True))
        roots += inputs if x.effects else []
    roots += [graph.read(values, atom) for atom in jaxpr.outvars]

    # Where the program needs the scores for something else, they are computed anyway.
    reached = _reached(roots, [site for _, sites in candidates.values() for site in sites])
    equations, changed = [[x] for x in jaxpr.eqns], False
    for i, (results, sites) in candidates.items():
        if sites := [x for x in sites if x.result.op in reached and x.scores.op not in reached]:
            with target.leaving_alone():
                equations[i], changed = _spliced(jaxpr.eqns[i], results, sites, to), True
    return (
        _without_unused([x for part in equations for x in part], jaxpr.outvars)
        if changed
        else jaxpr.eqns
    )


def _nested(param: Any, to: Target) -> Any:
    if type(param) is tuple:
        parts = tuple(_nested(x, to) for x in param)
        return param if all(x is y for x, y in zip(parts, param, strict=True)) else parts
    if not isinstance(param, Jaxpr | ClosedJaxpr):
        return param
    known = _rewritten.setdefault(param, {})
    if to not in known:
        known[to] = _rewrite(param, to)
    return known[to] or param


def _rewrite(program: Any, to: Target) -> Any:
    """Of a jaxpr, closed or not. Gives None if nothing changes."""
    jaxpr = getattr(program, "jaxpr", program)
    attended, equations = jaxpr.eqns, []
    with target.leaving_alone():
        attended = _with_our_attention(jaxpr, getattr(program, "consts", ()), to)
    for x in attended:
        is_ours = target.attention_shape(str(x.source_info.name_stack)) is not None
        if x.primitive.name in _NESTS and not is_ours:
            params = {name: _nested(param, to) for name, param in x.params.items()}
            if any(param is not x.params[name] for name, param in params.items()):
                x = x.replace(params=params)
        equations.append(primitive.as_ours(x, lambda: to.matmuls))
    if [*map(id, equations)] == [*map(id, jaxpr.eqns)]:
        return None
    changed = jaxpr.replace(eqns=equations)
    return changed if jaxpr is program else ClosedJaxpr(changed, program.consts)


def accelerate(
    fn: Callable[P, Result], *, implementation: str | None = None
) -> Callable[P, Result]:
    """`fn` with its matmuls on the tensor cores, and its attention on our kernels.

    It finds attention that is written out by hand, also inside `jit`, `scan`, `cond`, `while_loop`
    and `checkpoint`. Apply it before `grad`, which takes attention apart. As under `jit`, `fn` must
    be pure, but its arguments and results may hold any Python objects beside arrays.

    Args:
        fn: The function.
        implementation: None, "xla", "sm70", "sm75", "sm80", or one of those three with "-host".
    """
    if not callable(fn):
        raise TypeError(f"fn is a {type(fn).__name__}; expected a function")
    dispatch.requested(implementation)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> Result:
        to = Target(dispatch.requested(implementation))
        if to.library is None:
            return fn(*args, **kwargs)
        leaves: list[Any] = []
        structures = []

        def arrays() -> list[jax.Array]:
            leaves[:], structure = jax.tree.flatten(fn(*args, **kwargs))
            structures.append(structure)
            return [x for x in leaves if isinstance(x, jax.Array)]

        closed = jax.make_jaxpr(arrays)()
        results = iter(jaxpr_as_fun(_rewrite(closed, to) or closed)())
        result: Result = jax.tree.unflatten(
            structures[0], [next(results) if isinstance(x, jax.Array) else x for x in leaves]
        )
        return result

    return accelerated
