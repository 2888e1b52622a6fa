#!/usr/bin/env bash
# Writes the sdist and all the wheels to dist/.
set -euo pipefail
if [ ! -d .toolchain ]; then
  echo "Portable wheels need the conda-forge toolchain: install micromamba, then run 'make clean'." >&2
  exit 1
fi
. scripts/toolchain.sh
raw=build/wheels
rm -rf dist "$raw"

python -m build --quiet --no-isolation --skip-dependency-check --sdist --outdir dist .
for project in wheels/*; do
  pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$raw" "./$project"
done

# The planner has Python's stable ABI from 3.12 on. The two versions before need a wheel each.
export VOLTUR_ARCHITECTURES=none
pip wheel --quiet --no-build-isolation --no-deps --wheel-dir "$raw" .
for version in 3.10 3.11; do
  pip --python "$(bash scripts/python.sh $version)" wheel --quiet --no-deps --wheel-dir "$raw" .
done

# This fails if a wheel needs more than glibc 2.17 offers, and otherwise only renames it.
auditwheel repair --plat manylinux_2_17_x86_64 --only-plat --wheel-dir dist "$raw"/*.whl \
  2>"$raw/log" || { cat "$raw/log" >&2; exit 1; }

# 7-Zip's deflate is a tenth smaller than zlib's, which keeps each library's wheel under 15 MB.
for wheel in "$PWD"/dist/voltur_sm*.whl; do
  folder=$raw/$(basename "$wheel" .whl)
  7zz x -bso0 -bsp0 -o"$folder" "$wheel"
  rm "$wheel"
  (cd "$folder" && 7zz a -bso0 -bsp0 -tzip "$wheel" .)
done
ls -sh1 dist
