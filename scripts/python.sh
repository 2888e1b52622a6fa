#!/usr/bin/env bash
# Prints the path of a Python of the given version, such as 3.10, from conda-forge.
# The system's will not do: Debian's headers lie where the toolchain's compiler does not look.
set -euo pipefail
version=$1
prefix=$PWD/.toolchain/python-$version
[ ! -x ".toolchain/bin/python$version" ] || prefix=$PWD/.toolchain
if [ ! -x "$prefix/bin/python" ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda)
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    "python=$version" pip >&2
fi
echo "$prefix/bin/python"
