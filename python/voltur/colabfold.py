"""voltur's kernels behind ColabFold's dispatch layer.

A selector takes the model's global config and a dtype, and gives a kernel, or None to send the
model down its less fused route. `install()` puts these selectors in place of ColabFold's.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _devices, _dispatch, _plan
from voltur._errors import Unsupported
from voltur._installation import Installation, replace
from voltur._ops import attention as _attention
from voltur._ops import checks as _checks
from voltur._ops import norm as _norm
from voltur._ops import projection as _projection

__all__ = ["Installation", "attention", "dispatch", "gated_dual_proj", "install", "layer_norm"]

_Kernel = Callable[..., Any]

# Selectors that we lack. Left alone, they would run another library's kernels between ours.
_LACKING = (
    *("packed_attention", "fp8_attention_slots", "attention_bias_stride", "gated_values"),
    *("ln_projection", "output_projection", "output_projection_ln"),
    *("transition", "transition_ln", "split_transition", "glu_transition"),
    *("ln_gated_dual_proj", "trimul_epilogue", "trimul_epilogue_ln"),
    *("fp8_contraction", "live_contraction", "opm_projection", "opm_outer", "opm_update"),
)


class _Config(Protocol):
    def get(self, key: str, default: Any, /) -> Any: ...


def dispatch(backend: str = "auto") -> dict[str, Any]:
    """The entries of the global config that switch the kernels on for this GPU."""
    capability = _devices.compute_capability()
    if _checks.one_of("backend", backend, ("auto", "cuda_legacy", "pallas")) == "auto":
        backend = "cuda_legacy" if capability is not None and capability < 80 else "pallas"
    return {"use_pallas": True, "kernel_backend": backend, "compute_capability": capability}


def _implementation(config: _Config, implementation: str | None) -> str | None:
    """The caller's choice, else an older library than the GPU's if the config asks for one."""
    if not config.get("use_pallas", False):
        return "xla"
    name = _dispatch.requested(implementation)
    asked, actual = config.get("compute_capability", None), _devices.compute_capability()
    if name is None and asked and actual and _devices.ARCHITECTURES[0] <= asked < actual:
        sm = _devices.architecture_for(asked)
        if sm != _devices.architecture_for(actual):
            return f"sm{sm}"
    return name


def _select(
    op: str,
    kernel: _Kernel,
    config: _Config,
    implementation: str | None,
    check: Callable[[int], object],
) -> _Kernel | None:
    """`check` raises for what a library cannot take. That is no error: the model goes round."""
    name = _implementation(config, implementation)
    library = _dispatch.choose(op, name)
    if library is None:
        return None
    try:
        check(library.sm)
    except (Unsupported, ValueError) as refusal:
        _dispatch.fall_back(op, None, str(refusal))
        return None
    return functools.partial(kernel, implementation=name)


def _require(dtype: DTypeLike, dtypes: tuple[str, ...] = _checks.HALVES) -> None:
    _checks.require_dtype("the model", jax.ShapeDtypeStruct((), jnp.dtype(dtype)), dtypes)


def attention(
    global_config: _Config,
    dtype: DTypeLike,
    key_dim: int,
    value_dim: int,
    layout: str = "heads",
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(q, k, v, mask_bias, nonbatched_bias, scale), or None."""
    _checks.one_of("layout", layout, ("seq", "heads"))

    def check(sm: int) -> None:
        _require(dtype)
        _plan.Attention(1, 1, 1, 1, 1, 1, key_dim, value_dim).launches(sm, False)

    def kernel(
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask_bias: jax.Array,
        nonbatched_bias: jax.Array | None,
        scale: float,
        *,
        implementation: str | None,
    ) -> Any:
        return _attention.dot_product_attention(
            *(q, k, v, nonbatched_bias, mask_bias > -1e3),
            scale=scale,
            layout=layout,
            implementation=implementation,
        )

    return _select("dot_product_attention", kernel, global_config, implementation, check)


def layer_norm(
    global_config: _Config, dtype: DTypeLike, *, implementation: str | None = None
) -> _Kernel | None:
    """Gives f(x, scale, offset, *, eps), or None."""

    def check(sm: int) -> None:
        _require(dtype, _checks.KERNEL_FLOATS)

    return _select("layer_norm", _norm.layer_norm, global_config, implementation, check)


def gated_dual_proj(
    global_config: _Config,
    dtype: DTypeLike,
    activation: Callable[[jax.Array], jax.Array] | str | None = None,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(x, wp, bp, wg, bg, mask, *, split, channel_major), or None.

    `activation` is jax.nn's sigmoid (the default), swish, gelu or relu, or its name.
    """
    gate = activation or "sigmoid"
    name = next((n for n, f in _projection.ACTIVATIONS.items() if gate in (n, f)), "")

    def check(sm: int) -> None:
        _require(dtype)
        if not name:
            raise Unsupported(f"the kernels cannot gate with {activation!r}")

    kernel = functools.partial(_projection.gated_dual_proj, activation=name)
    return _select("gated_dual_proj", kernel, global_config, implementation, check)


def _dispatch_modules() -> list[ModuleType]:
    try:
        model = importlib.import_module("alphafold.model.modules")
    except ImportError as error:
        raise ImportError(
            f"voltur.colabfold.install() needs alphafold-colabfold 2.3.20 or later: {error}"
        ) from error
    if not hasattr(model, "fused_ops"):
        raise Unsupported(
            f"{model.__file__} has no dispatch layer; install alphafold-colabfold 2.3.20 or later"
        )
    copies = sys.modules.get("colabfold_kernels")
    return [model.fused_ops] + ([copies] if copies else [])


def install(implementation: str | None = None) -> Installation:
    """Makes AlphaFold2 take voltur's kernels. Call it before the model is traced."""
    _dispatch.requested(implementation)

    def register_ffi_targets(global_config: _Config) -> None:
        _dispatch.choose("ColabFold", _implementation(global_config, implementation))

    replacements: dict[str, _Kernel] = dict.fromkeys(_LACKING, lambda *args, **kwargs: None)
    replacements["register_ffi_targets"] = register_ffi_targets
    selectors: list[_Kernel] = [attention, layer_norm, gated_dual_proj]
    for selector in selectors:
        named = functools.partial(selector, implementation=implementation)
        replacements[selector.__name__] = named if implementation else selector

    return replace(
        (module, name, replacement)
        for module in _dispatch_modules()
        for name, replacement in replacements.items()
        if hasattr(module, name)
    )
