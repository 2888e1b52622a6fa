"""All that the rewrites need of JAX beyond its public interfaces.

Those that set something up raise one of `UNRECOGNISED` if this JAX lacks what they use.
"""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from voltur._rewrite.installation import Change

UNRECOGNISED = (AttributeError, ImportError, KeyError)


def _module(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


class _Entry:
    """A key of one of JAX's tables or sets, as an attribute. None stands for its absence."""

    def __init__(self, table: Any, key: object) -> None:
        self._table, self._key = table, key

    @property
    def value(self) -> Any:
        if isinstance(self._table, set):
            return self._key in self._table or None
        return self._table.get(self._key)

    @value.setter
    def value(self, value: Any) -> None:
        if isinstance(self._table, set):
            (self._table.discard if value is None else self._table.add)(self._key)
        elif value is None:
            self._table.pop(self._key, None)
        else:
            self._table[self._key] = value


_entries: dict[tuple[int, object], _Entry] = {}


def _entry(table: Any, key: object) -> _Entry:
    return _entries.setdefault((id(table), key), _Entry(table, key))


def lowering(primitive: Primitive, platform: str) -> _Entry:
    return _entry(_module("interpreters.mlir")._platform_specific_lowerings[platform], primitive)


def rule_of(entry: Any, primitive: Primitive) -> Callable[..., Any]:
    """Of a platform's entry, which may be absent."""
    entry = entry or _module("interpreters.mlir")._lowerings[primitive]
    rule: Callable[..., Any] = entry if callable(entry) else entry.rule
    return rule


def with_lowering(
    primitive: Primitive, platform: str, rule: Callable[..., Any], cacheable: bool
) -> list[Change]:
    """The changes that register a rule, which may use `custom_partitioning`."""
    slot = lowering(primitive, platform)
    needs_devices = _entry(_module("dispatch").prim_requires_devices_during_lowering, primitive)
    former = slot.value
    mlir.register_lowering(primitive, rule, platform=platform)
    entry, slot.value = slot.value, former
    changes: list[Change] = [(slot, "value", entry), (needs_devices, "value", True)]
    if not cacheable and "cacheable" in inspect.signature(mlir.register_lowering).parameters:
        changes.append(
            (_entry(_module("interpreters.mlir")._uncacheable_primitives, primitive), "value", True)
        )
    return changes


def is_for_export(context: Any) -> bool:
    return bool(context.module_context.lowering_parameters.for_export)


def staging_test() -> Callable[[], bool]:
    """Gives a test of whether the ops that are bound now go into a jaxpr, and do not run."""
    core, staging = _module("core"), _module("interpreters.partial_eval").DynamicJaxprTrace
    context, stack = core.trace_ctx, core.unsafe_get_trace_stack
    return lambda: any(isinstance(trace, staging) for trace in stack(context.trace))


def constant(x: Any) -> Any:
    """The array behind a tracer, or None if it is not known at trace time."""
    while isinstance(x, jax.core.Tracer):
        x = x.get_const() if hasattr(type(x), "get_const") else None
    return x


def is_softmax(rule: Any) -> bool:
    """Of a `custom_jvp`. That one takes the logits, the axis and `where`."""
    return getattr(rule.fun, "__name__", "") == "_softmax" and rule.fun.__module__.startswith(
        "jax."
    )


def softmax_axis(primitive: Primitive, params: Mapping[str, Any]) -> int | None:
    """If this is a call of that `custom_jvp`, over one axis."""
    if primitive.name != "custom_jvp_call" or "call_jaxpr" not in params:
        return None
    jaxpr = params["call_jaxpr"].jaxpr
    source = getattr(jaxpr.debug_info, "func_src_info", None) or ""
    if not source.startswith(f"_softmax at {Path(jax.__file__).parent}") or any(
        x.aval.shape for x in jaxpr.invars[1:]
    ):
        return None
    axes = [
        axis for x in jaxpr.eqns if x.primitive.name == "reduce_sum" for axis in x.params["axes"]
    ]
    return axes[0] if len(axes) == 1 and "select_n" not in str(jaxpr) else None


def tracking_variation(tracks: bool) -> Any:
    """A context in which types say over which mesh axes an array varies, as in `shard_map`."""
    return _module("config")._check_vma(True) if tracks else contextlib.nullcontext()


def watching_programs(watch: Callable[[Any], None]) -> list[Change]:
    """The change that shows each jaxpr to `watch` as it is lowered."""
    module = _module("interpreters.mlir")
    lower = module.lower_jaxpr_to_module

    def watched(name: str, jaxpr: Any, *args: Any, **options: Any) -> Any:
        # custom_partitioning lowers each device's part as a module of its own.
        if not getattr(options.get("axis_context"), "manual_axes", None):
            watch(jaxpr)
        return lower(name, jaxpr, *args, **options)

    return [(module, "lower_jaxpr_to_module", watched)]


def without_dead_code(jaxpr: Any) -> Any:
    """What only a debugging callback needs, as under `--verify`, goes too."""
    jaxpr = jaxpr.replace(eqns=[x for x in jaxpr.eqns if x.primitive.name != "debug_callback"])
    dce = _module("interpreters.partial_eval").dce_jaxpr
    return dce(jaxpr, [True] * len(jaxpr.outvars))[0]
