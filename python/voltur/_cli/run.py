"""`voltur run`: Python runs the program, and startup/sitecustomize.py installs the rewrites."""

import argparse
import atexit
import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from voltur._rewrite import explain, install, internals
from voltur._rewrite.installation import replace
from voltur._rewrite.target import Target
from voltur._rewrite.verify import Verification
from voltur._runtime import dispatch

SUMMARY = "Run a JAX program as python does, with its matmuls and attention on the tensor cores."
_OPTIONS = "_VOLTUR_RUN"


def main(arguments: Sequence[str]) -> NoReturn:
    parser = argparse.ArgumentParser("voltur run", description=SUMMARY, allow_abbrev=False)
    parser.add_argument(
        "--explain", action="store_true", help="at the end, show where each site ran"
    )
    parser.add_argument(
        "--verify", action="store_true", help="compute each replaced site both ways"
    )
    parser.add_argument(
        "-i",
        "--implementation",
        choices=list(dispatch.LIBRARIES),
        help="a library to run instead of the GPU's own",
    )
    parser.add_argument("-m", action="store_true", help="the program is a module")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="a script or a module, and its arguments"
    )
    args = parser.parse_args(arguments)
    if not args.program:
        parser.error("expected a script, or -m and a module")
    try:
        name = dispatch.requested(args.implementation)
    except ValueError as error:
        parser.error(str(error))
    paths = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        _OPTIONS: json.dumps([name, args.explain, args.verify]),
    }
    os.execve(sys.executable, [sys.executable, *["-m"] * args.m, *args.program], environment)


def _at_exit(title: str, report: Callable[[], object]) -> None:
    atexit.register(lambda: print(f"\nvoltur {title}\n{report()}", file=sys.stderr))


def start() -> None:
    """In the program's process, once it has imported JAX."""
    name, explains, verifies = json.loads(os.environ.get(_OPTIONS, "[null, false, false]"))
    if name == "xla":
        return
    verification = Verification()
    to = Target(name, verification.compare if verifies else None)
    install.installed(to)
    if verifies:
        _at_exit(
            "--verify: the relative L2 distance from the program's own result", verification.report
        )
    if explains:
        # The card is known only once the program has started JAX's backend.
        found = functools.cache(lambda: explain.Explanation(explain.architecture(name)))
        watch = functools.partial(internals.watching_programs, lambda x: found()._add(x))
        replace(install.recognised("--explain", watch))
        _at_exit(
            "--explain: each compiled function counts once",
            lambda: found() if to.library else "Nothing was replaced.",
        )
