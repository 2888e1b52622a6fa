"""Finds attention while JAX traces a program, before differentiation takes it apart.

It watches the primitives that the program binds, and gives our result in place of the second
matmul's. The ops before that are then dead code. There is no nested trace, so a function's side
effects, such as Haiku's parameters and Keras's seeds, work as they did.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from voltur._rewrite import graph, internals, matching, target
from voltur._rewrite.graph import Op, Value
from voltur._rewrite.installation import Change, original
from voltur._rewrite.target import Target


class _State(threading.local):
    is_paused = False


_state = _State()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    former, _state.is_paused = _state.is_paused, True
    try:
        yield
    finally:
        _state.is_paused = former


class _Watcher:
    def __init__(self, to: Target) -> None:
        self.target = to
        self.ops: dict[int, Op] = {}  # by the id of the tracer that each made, while that lives

    def value(self, x: Any) -> Value:
        kind = jax.typeof(x)
        return Value(kind.shape, kind.dtype, self.ops.get(id(x)), x)

    def after(
        self, primitive: Primitive, args: Sequence[Any], params: Any, results: Sequence[Any]
    ) -> Sequence[Any]:
        types = list(map(jax.typeof, results))
        if not all(isinstance(x, jax.core.ShapedArray) for x in (*map(jax.typeof, args), *types)):
            return results
        values, matmuls = graph.applied(primitive, params, list(map(self.value, args)), types)
        sites = list(filter(None, map(matching.find, matmuls)))
        if matmuls and self.target.takes_attention and sites:
            with paused():
                return self.replaced(sites, values, results)
        for x, value in zip(results, values, strict=True):
            self.remember(x, value)
        return results

    def remember(self, x: Any, value: Value) -> None:
        if value.op is not None and isinstance(x, jax.core.Tracer) and id(x) not in self.ops:
            self.ops[id(x)] = value.op
            weakref.finalize(x, self.ops.pop, id(x)).atexit = False

    def replaced(
        self, sites: Sequence[matching.Site], values: Sequence[Value], own: Sequence[Any]
    ) -> Sequence[Any]:
        ours = self.target.attend(sites, values, [*map(jax.typeof, own)], {})
        if self.target.verify:
            self.target.verify("attention", sites[-1].recipe.shape, ours, own)
        return ours


def changes(to: Target) -> list[Change]:
    bind: Callable[..., Any] = original(Primitive, "bind")
    watcher, is_staging = _Watcher(to), internals.staging_test()
    names = graph.KNOWN | graph.CALLS

    call: Callable[..., Any] = original(jax.custom_jvp, "__call__")

    def is_watching() -> bool:
        # JAX's checker would take the tracers that the watcher holds for leaks.
        return not _state.is_paused and is_staging() and not jax.config.jax_check_tracer_leaks

    def called(rule: Any, /, *args: Any, **options: Any) -> Any:
        if not (internals.is_softmax(rule) and len(args) > 2 and is_watching()):
            return call(rule, *args, **options)
        with paused():
            result = call(rule, *args, **options)
        if isinstance(args[1], int) and args[2] is None:
            watcher.remember(result, graph.softmax(watcher.value(args[0]), args[1] % result.ndim))
        return result

    def watched(primitive: Primitive, /, *args: Any, **params: Any) -> Any:
        if not (primitive.name in names and is_watching()):
            return bind(primitive, *args, **params)
        # A transform's rule binds the same op again. Under a jit that we do not look through, it
        # binds ops that the watcher has already seen.
        with paused():
            results = bind(primitive, *args, **params)
        with target.leaving_alone():
            if graph.is_known(primitive, params):
                many = primitive.multiple_results
                found = watcher.after(primitive, args, params, results if many else [results])
                return found if many else found[0]
        return results

    return [(Primitive, "bind", watched), (jax.custom_jvp, "__call__", called)]
