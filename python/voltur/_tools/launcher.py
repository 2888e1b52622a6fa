"""`voltur colabfold`: ColabFold's batch command, on our kernels."""

import sys
from collections.abc import Sequence
from typing import Any

from voltur import _clients, _installation, colabfold

_CURE = 'Run `pip install "colabfold[alphafold]==1.6.3"`.'


def main(arguments: Sequence[str]) -> int:
    # First, because it sets the memory options that JAX reads as its backend starts.
    batch = _clients.load("colabfold.batch", _CURE)
    models = _clients.load("colabfold.alphafold.models", _CURE)
    if "use_fast_kernels" not in _clients.parameters(models, "load_models_and_params"):
        raise _clients.unknown_version(
            models, "load_models_and_params", ["use_fast_kernels"], _CURE
        )

    # The user's arguments come last, so that --no-use-fast-kernels wins.
    changes: list[tuple[Any, str, Any]] = [
        (sys, "argv", ["voltur colabfold", "--use-fast-kernels", *arguments])
    ]
    # It looks only for ColabFold's own kernels, and would announce XLA while ours run.
    if hasattr(models, "_warn_if_kernels_missing"):
        changes.append((models, "_warn_if_kernels_missing", lambda *args, **options: None))
    with colabfold.install(), _installation.replace(changes):
        batch.main()
    return 0
