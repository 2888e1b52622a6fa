"""voltur's kernels behind ColabFold's dispatch layer.

A selector takes the model's global config and a dtype, and gives a kernel, or None to send the
model down its less fused route. `install()` puts these selectors in place of ColabFold's.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from voltur import _plan
from voltur._clients import colabfold_patches as _colabfold_patches
from voltur._clients.colabfold_patches import Config as _Config
from voltur._ops import norm as _norm
from voltur._ops.alphafold import fused as _fused
from voltur._ops.alphafold import outer_product as _outer_product
from voltur._ops.attention import dot_product as _attention
from voltur._ops.common import checks as _checks
from voltur._ops.gemm import gated as _projection
from voltur._rewrite import installation as _installation
from voltur._rewrite.installation import Installation
from voltur._runtime import devices as _devices
from voltur._runtime import dispatch as _dispatch
from voltur._runtime.errors import Unsupported

_SELECTORS = (
    *("attention", "layer_norm", "gated_dual_proj", "packed_attention", "ln_projection"),
    *("output_projection", "transition", "ln_gated_dual_proj", "trimul_epilogue_ln"),
    *("opm_projection", "opm_outer", "opm_update"),
)
__all__ = [
    "Installation",
    "attention",
    "dispatch",
    "gated_dual_proj",
    "install",
    "layer_norm",
    "ln_gated_dual_proj",
    "ln_projection",
    "opm_outer",
    "opm_projection",
    "opm_update",
    "output_projection",
    "packed_attention",
    "transition",
    "trimul_epilogue_ln",
]

_Kernel = Callable[..., Any]


def dispatch(backend: str = "auto") -> dict[str, Any]:
    """The entries of the global config that switch the kernels on for this GPU.

    As in ColabFold, they put the model in float16 on a V100 or a T4, and for "cuda_legacy".
    """
    capability = _devices.compute_capability()
    before_ampere = capability is not None and capability < 80
    if _checks.one_of("backend", backend, ("auto", "cuda_legacy", "pallas")) == "auto":
        backend = "cuda_legacy" if before_ampere else "pallas"
    entries = {"use_pallas": True, "kernel_backend": backend, "compute_capability": capability}
    if before_ampere or backend == "cuda_legacy":  # neither takes bfloat16 to the tensor cores
        entries["half_dtype"] = "float16"
    return entries


def _select(
    op: str,
    kernel: _Kernel,
    config: _Config,
    implementation: str | None,
    planner: _dispatch.Planner,
) -> _Kernel | None:
    """What the library cannot take is no error, even if it was named: the model goes round."""
    name = _colabfold_patches.implementation_for(config, implementation)
    library = _dispatch.choose(op, name)
    if library is None:
        return None
    try:
        _dispatch.check(library.name, planner)
    except Unsupported as refusal:
        _dispatch.fall_back(op, None, str(refusal))
        return None
    return functools.partial(kernel, implementation=name)


def _require(dtype: DTypeLike, dtypes: tuple[str, ...] = _checks.HALF_DTYPES) -> list[_plan.Launch]:
    _checks.require_dtype("the model", jax.ShapeDtypeStruct((), jnp.dtype(dtype)), dtypes)
    return []


def _require_heads(dtype: DTypeLike, key_dim: int, value_dim: int, sm: int) -> list[_plan.Launch]:
    _require(dtype)
    return _plan.Attention(1, 1, 1, 1, 1, 1, key_dim, value_dim).launches(sm, False)


def _any_width(
    kernel: _Kernel, config: _Config, dtype: DTypeLike, implementation: str | None
) -> _Kernel | None:
    return _select(kernel.__name__, kernel, config, implementation, lambda sm: _require(dtype))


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

    check = functools.partial(_require_heads, dtype, key_dim, value_dim)
    return _select("dot_product_attention", kernel, global_config, implementation, check)


def layer_norm(
    global_config: _Config, dtype: DTypeLike, *, implementation: str | None = None
) -> _Kernel | None:
    """Gives f(x, scale, offset, *, eps), or None."""

    def check(sm: int) -> list[_plan.Launch]:
        return _require(dtype, _checks.KERNEL_FLOATS)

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

    def check(sm: int) -> list[_plan.Launch]:
        launches = _require(dtype)
        if not name:
            raise Unsupported(f"the kernels cannot gate with {activation!r}")
        return launches

    kernel = functools.partial(_projection.gated_dual_proj, activation=name)
    return _select("gated_dual_proj", kernel, global_config, implementation, check)


def packed_attention(
    global_config: _Config,
    dtype: DTypeLike,
    key_dim: int,
    value_dim: int,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(p, bias, kmask, gate_bias, *, sm_scale, column), or None."""
    if key_dim != value_dim:
        return None
    kernel = functools.partial(
        _fused.packed_attention, trim=global_config.get("trim_padding", False)
    )
    check = functools.partial(_require_heads, dtype, key_dim, value_dim)
    return _select("packed_attention", kernel, global_config, implementation, check)


def ln_projection(
    global_config: _Config,
    dtype: DTypeLike,
    num_channel: int,
    num_output: int | None = None,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(x, scale, offset, w, wb, keep=None, *, eps), or None."""
    return _any_width(_fused.ln_projection, global_config, dtype, implementation)


def output_projection(
    global_config: _Config,
    dtype: DTypeLike,
    num_input: int,
    num_output: int,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(o, w, b, residual=None, keep=None), or None."""
    return _any_width(_fused.output_projection, global_config, dtype, implementation)


def transition(
    global_config: _Config,
    dtype: DTypeLike,
    num_channel: int,
    num_intermediate: int,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(x, scale, offset, w1, b1, w2, b2, keep=None, *, eps, add_input), or None."""
    return _any_width(_fused.transition, global_config, dtype, implementation)


def ln_gated_dual_proj(
    global_config: _Config,
    dtype: DTypeLike,
    num_channel: int,
    num_intermediate: int,
    tanh_gate: bool = False,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(x, scale, offset, wp, bp, wg, bg, mask, *, eps), or None."""
    return _any_width(_fused.ln_gated_dual_proj, global_config, dtype, implementation)


def trimul_epilogue_ln(
    global_config: _Config,
    dtype: DTypeLike,
    tanh_gate: bool = False,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(x_cm, x, in_scale, in_offset, scale, offset, wo, bo, wg, bg, keep=None, *, eps,
    add_input), or None."""
    return _any_width(_fused.trimul_epilogue_ln, global_config, dtype, implementation)


def opm_projection(
    global_config: _Config,
    dtype: DTypeLike,
    num_channel: int,
    num_outer: int,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(x, scale, offset, lw, lb, rw, rb, mask, *, eps), or None."""
    return _any_width(_outer_product.opm_projection, global_config, dtype, implementation)


def opm_outer(
    global_config: _Config,
    dtype: DTypeLike,
    rows: int,
    num_inner: int,
    d: int,
    num_output: int,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(left, right, w), or None."""
    return _any_width(_outer_product.opm_outer, global_config, dtype, implementation)


def opm_update(
    global_config: _Config,
    dtype: DTypeLike,
    num_inner: int,
    num_output: int,
    *,
    implementation: str | None = None,
) -> _Kernel | None:
    """Gives f(lhs, t, bias, norm, residual=None, keep=None, *, eps), or None."""
    return _any_width(_outer_product.opm_update, global_config, dtype, implementation)


def install(implementation: str | None = None) -> Installation:
    """Makes AlphaFold2 take voltur's kernels. Call it before the model is traced.

    On a GPU that voltur has no library for, ColabFold keeps its own kernels.
    """
    _dispatch.requested(implementation)
    selectors = {name: globals()[name] for name in _SELECTORS}
    installation = _installation.replace(_colabfold_patches.changes(selectors, implementation))
    installation._add_on_import("colabfold.batch", _colabfold_patches.fast_by_default)
    return installation
