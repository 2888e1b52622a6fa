#!/usr/bin/env bash
# Replays the kernel calls of `voltur check` under compute-sanitizer, and from CUDA graphs.
# Run `make replay` first.
# usage: scripts/sanitize.sh [FOLDER], which holds what that made and may come from another machine.
set -u
folder=${1:-build/replay}
logs=$(mktemp -d)
for calls in "$folder"/sm*.gz; do
  library=$(basename "$calls" .gz)
  gzip -dc "$calls" | "$folder/replay_$library" --graph >"$logs/$library-graph" 2>&1 ||
    touch "$logs/.failed" &
  for tool in memcheck racecheck initcheck synccheck; do
    gzip -dc "$calls" | compute-sanitizer --tool "$tool" --error-exitcode 1 "$folder/replay_$library" \
      >"$logs/$library-$tool" 2>&1 || touch "$logs/.failed" &
  done
done
wait
tail -n "$([ -e "$logs/.failed" ] && echo 25 || echo 2)" "$logs"/*
[ ! -e "$logs/.failed" ]
