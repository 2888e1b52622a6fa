"""voltur's whole modules in the AlphaFold2 that ColabDesign, and so BindCraft, carries."""

import importlib

from voltur._clients import loading as _loading
from voltur._rewrite import installation as _installation
from voltur._runtime import dispatch as _dispatch

__all__ = ["install"]

_PACKAGE = "colabdesign.af.alphafold.model"
_CURE = (
    "Run `pip install git+https://github.com/sokrypton/ColabDesign.git`; "
    "voltur is tested with 1.1.1."
)


def install(implementation: str | None = None) -> _installation.Installation:
    """Makes ColabDesign's Evoformer take voltur's kernels. Call it before the model is traced.

    The parameters keep their names. A model in float32 keeps its own code.
    """
    _dispatch.requested(implementation)
    files = {n: _loading.load(f"{_PACKAGE}.{n}", _CURE) for n in ("modules", "common_modules")}
    haiku_modules, layers = (  # which need Haiku
        importlib.import_module(f"voltur._clients.{x}")
        for x in ("haiku_modules", "alphafold2_layers")
    )
    changes = []
    for (file, name), layer in layers.LAYERS.items():
        module = files[file]
        if not haiku_modules.fits(module, name, layer):
            expected = haiku_modules.arguments(layer)
            raise _loading.unknown_version(module, f"{name}.__call__", expected, _CURE)
        base = _installation.original(module, name)
        ours = haiku_modules.with_layer("ColabDesign", base, layer, implementation, ["bfloat16"])
        changes.append((module, name, ours))
    return _installation.replace(changes)
