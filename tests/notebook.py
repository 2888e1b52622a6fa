"""Runs cells of examples/colab_fold.ipynb, with stand-ins for the commands that they call."""

import json
import os
import subprocess
import sys

from support import ROOT


def run_cells(folder, names, commands, settings=""):
    """`commands` has a shell script for each name. `settings` follows the cell of that name."""
    cells = json.loads((ROOT / "examples/colab_fold.ipynb").read_text())["cells"]
    code = {cell["id"]: "".join(cell["source"]) for cell in cells}
    parts = [code["settings"], settings, "from pathlib import Path", *map(code.get, names)]
    (folder / "cells.ipy").write_text("\n".join(parts))
    (folder / "bin").mkdir()
    for name, script in commands.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    environment = {"PATH": f"{folder}/bin:{os.defpath}", "MPLBACKEND": "agg", "SHELL": "sh"}
    return subprocess.run(
        [sys.executable, "-m", "IPython", "cells.ipy"],
        cwd=folder,
        env=os.environ | environment | {"IPYTHONDIR": str(folder)},
        capture_output=True,
        text=True,
    )
