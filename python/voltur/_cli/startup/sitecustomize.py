"""Python runs this at the start of a program under `voltur run`, and of its child processes.

It waits for the program to import JAX, because JAX reads its settings from the environment then.
"""

import importlib
import importlib.util
import runpy
import sys
from pathlib import Path

_HERE = Path(__file__).parent


def _start() -> None:
    when_imported = runpy.run_path(str(_HERE.parents[1] / "_rewrite/imports.py"))["when_imported"]
    # If the program imports voltur first, JAX arrives while that is under way.
    when_imported("jax", lambda _: importlib.import_module("voltur"))
    when_imported("voltur", lambda _: importlib.import_module("voltur._cli.run").start())


def _run_the_one_that_this_hides() -> None:
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = own
    else:
        importlib.import_module(__name__)


sys.path[:] = [entry for entry in sys.path if Path(entry) != _HERE]
_run_the_one_that_this_hides()
if importlib.util.find_spec("voltur") is not None:  # a child process may be another Python
    _start()
