"""What `voltur.colabfold.install()` replaces in ColabFold, and when the replacements stand aside.

Each looks at the GPU only as it is called. Looking sooner would start JAX's backend before
ColabFold has set its memory options.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, Protocol

import jax

from voltur._clients import loading
from voltur._rewrite import installation
from voltur._runtime import devices, dispatch
from voltur._runtime.errors import Unsupported

Function = Callable[..., Any]

# Selectors that we lack. Left alone, they would run another library's kernels between ours.
_LACKING = (
    *("fp8_attention_slots", "attention_bias_stride", "gated_values", "output_projection_ln"),
    *("transition_ln", "split_transition", "glu_transition", "trimul_epilogue"),
    *("fp8_contraction", "live_contraction"),
)


class Config(Protocol):
    def get(self, key: str, default: Any, /) -> Any: ...


def implementation_for(config: Config, implementation: str | None) -> str | None:
    """The caller's choice, else an older library than the GPU's if the config asks for one."""
    if not config.get("use_pallas", False):
        return "xla"
    name = dispatch.requested(implementation)
    asked, actual = config.get("compute_capability", None), devices.compute_capability()
    if name is None and asked and actual and devices.ARCHITECTURES[0] <= asked < actual:
        sm = devices.architecture_for(asked)
        if sm != devices.architecture_for(actual):
            return f"sm{sm}"
    return name


def _stands_aside(name: str | None) -> bool:
    """Whether there is a GPU that we have no library for, where ColabFold may have kernels."""
    if name is not None or not (devices.gpus() or jax.default_backend() == "gpu"):  # AMD's too
        return False
    return dispatch.choose("ColabFold", None, instead="its own code") is None


def _prefer(ours: Function, theirs: Function, implementation: str | None) -> Function:
    @functools.wraps(theirs)
    def select(global_config: Config, *args: Any, **options: Any) -> Any:
        if _stands_aside(implementation_for(global_config, implementation)):
            return theirs(global_config, *args, **options)
        return ours(global_config, *args, **{"implementation": implementation, **options})

    return select


def _decline(*args: Any, **options: Any) -> None:
    return None


def _register_ffi_targets(global_config: Config, *, implementation: str | None) -> None:
    dispatch.choose("ColabFold", implementation_for(global_config, implementation))


def _whole_modules(
    model: ModuleType, selector: Function, implementation: str | None
) -> Iterator[installation.Change]:
    """`selector` is one that takes any width, so it answers for them all."""
    from voltur._clients import colabfold_modules  # which needs the client's packages

    select = _prefer(selector, _decline, implementation)

    def choose(config: Config, dtype: Any) -> dict[str, str | None] | None:
        if not select(config, dtype, 0, 0):
            return None
        return {"implementation": implementation_for(config, implementation)}

    return colabfold_modules.changes(model, choose)


def _warn_if_kernels_missing(theirs: Function, implementation: str | None) -> Function:
    """ColabFold looks only for its own kernels, and would announce XLA while ours run."""

    @functools.wraps(theirs)
    def warn(*args: Any, **options: Any) -> None:
        name = dispatch.requested(implementation)
        if dispatch.choose("ColabFold", name, instead="its own code") is None:
            theirs(*args, **options)

    return warn


def _model() -> ModuleType:
    model = loading.load("alphafold.model.modules", "It needs alphafold-colabfold 2.3.20 or later.")
    if not hasattr(model, "fused_ops"):
        raise Unsupported(
            f"{model.__file__} has no dispatch layer; install alphafold-colabfold 2.3.20 or later"
        )
    return model


def changes(
    selectors: Mapping[str, Function], implementation: str | None
) -> Iterator[tuple[Any, str, Any]]:
    """Each (owner, attribute, value) that puts these selectors in the installed ColabFold."""
    model = _model()
    replacements = {
        **selectors,
        **dict.fromkeys(_LACKING, _decline),
        "register_ffi_targets": _register_ffi_targets,
        # The model asks this only to make a bias of zeros, which our attention does without.
        "_legacy_cc": _decline,
    }
    for module in (model.fused_ops, sys.modules.get("colabfold_kernels")):  # which holds copies
        for name, ours in replacements.items():
            if hasattr(module, name):
                theirs = installation.original(module, name)
                yield module, name, _prefer(ours, theirs, implementation)

    yield from _whole_modules(model, selectors["opm_update"], implementation)

    # The model also runs without the colabfold package, or with one that has no such warning.
    with contextlib.suppress(ImportError, AttributeError):
        models, name = loading.load("colabfold.alphafold.models", ""), "_warn_if_kernels_missing"
        theirs = installation.original(models, name)
        yield models, name, _warn_if_kernels_missing(theirs, implementation)


def fast_by_default(batch: ModuleType) -> list[installation.Change]:
    """`colabfold.batch.run` then takes the fast kernels, unless its caller says otherwise."""
    if not hasattr(batch, "run"):
        return []
    theirs = installation.original(batch, "run")

    @functools.wraps(theirs)
    def run(*args: Any, **options: Any) -> Any:
        if options.get("use_bfloat16", True) and "use_pallas" not in options:  # the former name
            options.setdefault("use_fast_kernels", True)
        return theirs(*args, **options)

    # A notebook has often done `from colabfold.batch import run` by now.
    holders = [x for x in (batch, sys.modules["__main__"]) if hasattr(x, "run")]
    return [(x, "run", run) for x in holders if installation.original(x, "run") is theirs]
