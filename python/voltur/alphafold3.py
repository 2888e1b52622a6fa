"""AlphaFold3 on the tensor cores: its trunk's modules fused, and the rest as under `install`."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from voltur._clients import loading as _loading
from voltur._ops.attention import dot_product as _attention
from voltur._ops.attention import stock as _stock
from voltur._ops.gemm import gated as _projection
from voltur._rewrite import install as _install
from voltur._rewrite import installation as _installation
from voltur._rewrite import target as _target
from voltur._runtime import dispatch as _dispatch
from voltur._runtime.errors import Unsupported

__all__ = ["install"]

_Function = Callable[..., jax.Array]

_CURE = "Run `pip install tokamax`; voltur is tested with 0.0.18."
_DTYPES = ("bfloat16", "float16")
_MODULES = "alphafold3.model.network.modules"


def _dot_product_attention(
    name: str | None,
    /,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    *,
    scale: float | None = None,
    implementation: object = None,
) -> Any:
    precision = _stock.program_precision(None)
    return _attention.dot_product_attention(
        query, key, value, bias, mask, scale=scale, precision=precision, implementation=name
    )


def _gated_linear_unit(
    name: str | None,
    /,
    x: jax.Array,
    weights: jax.Array | tuple[jax.Array, jax.Array],
    *,
    activation: _Function,
    implementation: object = None,
) -> Any:
    if x.dtype == jnp.float32:  # one matmul, which takes our routes
        both = jnp.stack(weights, 1) if isinstance(weights, tuple) else weights
        gates, values = jnp.split(x @ jax.lax.collapse(both, 1), 2, -1)
        return activation(gates) * values
    gate = next((n for n, f in _projection.ACTIVATIONS.items() if f is activation), "")
    wg, wp = weights if isinstance(weights, tuple) else jnp.unstack(weights, axis=1)
    return _projection.gated_dual_proj(x, wp, None, wg, None, activation=gate, implementation=name)


_ADAPTERS: dict[str, tuple[_Function, list[str]]] = {
    "dot_product_attention": (_dot_product_attention, ["query", "key", "value", "bias", "mask"]),
    "gated_linear_unit": (_gated_linear_unit, ["x", "weights", "activation"]),
}


def _prefer(ours: _Function, theirs: _Function, implementation: str | None) -> _Function:
    @functools.wraps(theirs)
    def call(*args: Any, **options: Any) -> jax.Array:
        name = _dispatch.requested(implementation)
        library = _dispatch.choose("AlphaFold3", name, instead="tokamax")
        if library is None:
            return theirs(*args, **options)
        try:
            # A named library raises where an unnamed one would warn and take our reference.
            jax.eval_shape(lambda: ours(library.name, *args, **options))
        except (Unsupported, TypeError, ValueError):
            return theirs(*args, **options)
        return ours(name, *args, **options)

    return call


def _fused(modules: ModuleType, implementation: str | None) -> list[_installation.Change]:
    haiku_modules, layers = (  # which need Haiku
        importlib.import_module(f"voltur._clients.{x}")
        for x in ("haiku_modules", "alphafold3_layers")
    )
    changes = []
    for name, layer in layers.LAYERS.items():
        if haiku_modules.fits(modules, name, layer):
            base = _installation.original(modules, name)
            ours = haiku_modules.with_layer("AlphaFold3", base, layer, implementation, _DTYPES)
            changes.append((modules, name, ours))
        else:
            _target.warn_once(f"this version of AlphaFold3's {name} is unknown, and is not fused.")
    return changes


def install(implementation: str | None = None) -> _installation.Installation:
    """Makes AlphaFold3 take voltur's kernels. Call it before the model is traced.

    It fuses the modules of the trunk and of the confidence head. For the rest, such as the float32
    diffusion head, it does what `voltur.install` does, in the whole process. It starts no backend.
    """
    target = _target.Target(_dispatch.requested(implementation))
    tokamax = _loading.load("tokamax", _CURE)
    for function, (_, leading) in _ADAPTERS.items():
        if _loading.parameters(tokamax, function)[: len(leading)] != leading:
            raise _loading.unknown_version(tokamax, function, leading, _CURE)
    installation = _install.installed(target)
    installation._add(
        (tokamax, name, _prefer(ours, _installation.original(tokamax, name), implementation))
        for name, (ours, _) in _ADAPTERS.items()
    )
    installation._add_on_import(_MODULES, lambda modules: _fused(modules, implementation))
    return installation
