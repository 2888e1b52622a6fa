#!/usr/bin/env bash
# Prints the path of a Python of the given version, such as 3.10: one on PATH, else conda-forge's.
set -euo pipefail
version=$1
prefix=$PWD/.toolchain/python-$version
if "python$version" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null; then
  exit
fi
if [ ! -x "$prefix/bin/python" ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda)
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "python=$version" pip >&2
fi
echo "$prefix/bin/python"
