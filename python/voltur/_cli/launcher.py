"""`voltur colabfold` and `voltur alphafold3`: the clients' own commands, on our kernels."""

import importlib.util
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from voltur import alphafold3, colabfold
from voltur._clients import loading
from voltur._rewrite import installation
from voltur._runtime.errors import Unsupported

_CURE = 'Run `pip install "voltur[colabfold]"`.'
_SCRIPT = "run_alphafold.py"
_DISABLED_PASSES = "--xla_disable_hlo_passes="
# AlphaFold3 refuses a V100 or a T4 unless XLA_FLAGS holds exactly this.
_REQUIRED_FLAG = f"{_DISABLED_PASSES}custom-kernel-fusion-rewriter"


def run_colabfold(arguments: Sequence[str]) -> int:
    # First, because it sets the memory options that JAX reads as its backend starts.
    batch = loading.load("colabfold.batch", _CURE)
    models = loading.load("colabfold.alphafold.models", _CURE)
    if "use_fast_kernels" not in loading.parameters(models, "load_models_and_params"):
        raise loading.unknown_version(models, "load_models_and_params", ["use_fast_kernels"], _CURE)

    # The user's arguments come last, so that --no-use-fast-kernels wins.
    command = ["voltur colabfold", "--use-fast-kernels", *arguments]
    with colabfold.install(), installation.replace([(sys, "argv", command)]):
        batch.main()
    return 0


def _script() -> Path:
    """No wheel holds it. It lies in the repository, from which AlphaFold3 is often installed."""
    package = importlib.util.find_spec("alphafold3")
    folders = [
        Path.cwd(),
        *(Path(package.origin).parents[:3] if package and package.origin else ()),
    ]
    for folder in folders:
        if (folder / _SCRIPT).is_file():
            return folder / _SCRIPT
    raise Unsupported(
        f"found no {_SCRIPT}. Run this in AlphaFold3's folder, or give the script's path first."
    )


def _with_required_flag(flags: str) -> str:
    """XLA takes only the last list of passes, so one that is there grows."""
    if _REQUIRED_FLAG in flags:
        return flags
    if _DISABLED_PASSES in flags:
        return flags.replace(_DISABLED_PASSES, f"{_REQUIRED_FLAG},")
    return f"{flags} {_REQUIRED_FLAG}".strip()


def run_alphafold3(arguments: Sequence[str]) -> int:
    is_given = bool(arguments) and arguments[0].endswith(".py") and arguments[0][0] != "-"
    script = Path(arguments[0]).resolve() if is_given else _script()
    if not script.is_file():
        raise Unsupported(f"there is no file {script}.")
    os.environ["XLA_FLAGS"] = _with_required_flag(os.environ.get("XLA_FLAGS", ""))
    # AlphaFold3 asks for this on the old cards too. Its attention is ours with any of tokamax's.
    command = [str(script), "--flash_attention_implementation=xla", *arguments[is_given:]]
    changes = [(sys, "argv", command), (sys, "path", [str(script.parent), *sys.path])]
    with alphafold3.install(), installation.replace(changes):
        runpy.run_path(str(script), run_name="__main__")
    return 0
