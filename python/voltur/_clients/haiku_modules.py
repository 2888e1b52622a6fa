"""Reads AlphaFold's parameters inside its Haiku modules, and stands in for their code."""

import functools
import inspect
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from voltur._clients import loading
from voltur._runtime import dispatch

# It takes a module, an implementation, and the module's arguments under the client's names. It
# gives None, before it reads any parameter, for a variant that we lack.
Layer = Callable[..., jax.Array | None]

DIRECTIONS = {"ikc,jkc->ijc": "outgoing", "kjc,kic->ijc": "incoming"}


def scale_and_offset(width: int) -> tuple[Any, Any]:
    scale, offset = (hk.get_parameter(name, (width,), jnp.float32) for name in ("scale", "offset"))
    return scale, offset


def norm(scope: str, width: int) -> tuple[Any, Any]:
    with hk.name_scope(scope):
        return scale_and_offset(width)


def linear(
    scope: str, inputs: int, outputs: int, dtype: Any, biased: bool = True
) -> tuple[Any, Any]:
    with hk.name_scope(scope):
        weights = hk.get_parameter("weights", (inputs, outputs), dtype)
        return weights, hk.get_parameter("bias", (outputs,), dtype) if biased else None


def outer_product_mean(module: Any, msa: jax.Array, biased: bool = True) -> dict[str, Any]:
    width, outer = msa.shape[-1], module.config.num_outer_channel
    p = {"wo": hk.get_parameter("output_w", (outer, outer, module.num_output_channel), msa.dtype)}
    p["bo"] = hk.get_parameter("output_b", (module.num_output_channel,), msa.dtype)
    p["scale"], p["offset"] = norm("layer_norm_input", width)
    p["lw"], p["lb"] = linear("left_projection", width, outer, msa.dtype, biased)
    p["rw"], p["rb"] = linear("right_projection", width, outer, msa.dtype, biased)
    return p


def subclass(base: Any, ours: Callable[..., jax.Array | None]) -> Any:
    """A module that runs `ours` on its arguments, or the base's code if that gives None.

    Haiku gives a method its name scope only as a class is made, so setting one would not do.
    It takes a `residual` to add, whether or not the base does.
    """
    takes_residual = "residual" in inspect.signature(base.__call__).parameters

    @functools.wraps(base.__call__, updated=())
    def call(*args: Any, **options: Any) -> Any:
        # The client's own code makes the parameters, so they start as they always do.
        result = None if hk.running_init() else ours(*args, **options)
        if result is not None:
            return result
        residual = None if takes_residual else options.pop("residual", None)
        result = base.__call__(*args, **options)
        return result if residual is None else residual + result

    return type(base)(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


def arguments(layer: Layer, required: bool = False) -> list[str]:
    """Those of a client's `__call__`: all that the layer knows, or only those that it needs."""
    own = list(inspect.signature(layer).parameters.values())[2:]
    known = [x for x in own if x.kind != x.KEYWORD_ONLY]
    return ["self", *(x.name for x in known if not required or x.default is x.empty)]


def fits(file: ModuleType, name: str, layer: Layer) -> bool:
    theirs = loading.parameters(file, f"{name}.__call__")
    return theirs == arguments(layer)[: max(len(theirs), len(arguments(layer, required=True)))]


def with_layer(
    client: str, base: Any, layer: Layer, implementation: str | None, dtypes: Collection[str]
) -> Any:
    """A module that runs the layer on activations of these dtypes, where there is a library."""

    def ours(module: Any, /, *args: Any, **options: Any) -> jax.Array | None:
        x = args[0] if args else options[arguments(layer)[1]]
        name = dispatch.requested(implementation)
        if x.dtype.name not in dtypes or dispatch.choose(client, name) is None:
            return None
        return layer(module, name, *args, **options)

    return subclass(base, ours)
