#!/usr/bin/env bash
# Runs the GPU kernel tests under compute-sanitizer, a process for each tool and library.
# usage: scripts/sanitize.sh [LIBRARY...]
set -u
# Each buffer gets an allocation of its own, so that memcheck sees where it ends.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
too_large="32_bits or grid_limit or every_run or too_large or several_row_tiles"
logs=$(mktemp -d)
for library in ${@:-sm70 sm75 sm80}; do
  for tool in memcheck racecheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=voltur \
      --report-api-errors no python -m pytest -q -p no:cacheprovider \
      tests/test_{attention,norm,projection}.py -k "$library and not host and not ($too_large)" \
      >"$logs/$library-$tool" 2>&1 || touch "$logs/.failed" &
  done
done
wait
tail -n "$([ -e "$logs/.failed" ] && echo 25 || echo 2)" "$logs"/*
[ ! -e "$logs/.failed" ]
