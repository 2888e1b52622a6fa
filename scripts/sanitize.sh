#!/usr/bin/env bash
# Runs `voltur check` under compute-sanitizer, a process for each tool and library.
# usage: scripts/sanitize.sh [LIBRARY...]
set -u
# Each buffer gets an allocation of its own, so that memcheck sees where it ends.
export XLA_PYTHON_CLIENT_ALLOCATOR=platform
# Tuning the products that stay with XLA would take most of the time.
export XLA_FLAGS="--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer="
logs=$(mktemp -d)
for library in ${@:-sm70 sm75 sm80}; do
  for tool in memcheck racecheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=voltur \
      --report-api-errors no python -m voltur check -i "$library" \
      >"$logs/$library-$tool" 2>&1 || touch "$logs/.failed" &
  done
done
wait
tail -n "$([ -e "$logs/.failed" ] && echo 25 || echo 2)" "$logs"/*
[ ! -e "$logs/.failed" ]
