#!/usr/bin/env bash
# Tests each client in an environment of its own, under build/clients/. Run `make build` first.
# usage: scripts/clients.sh [CLIENT...]
set -euo pipefail
. scripts/toolchain.sh
[ $# -gt 0 ] || set -- colabfold alphafold3 deepmind colabdesign gamma smollm frameworks

package='import os, voltur._plan as plan; print(os.path.dirname(plan.__file__))'
libraries=$(python -c "$package")/lib
failed=()

# usage: checkout FOLDER OWNER/NAME REF PATH...
checkout() {
  [ -d "$1" ] || git clone --quiet --no-checkout --branch "$3" "${GITHUB:-https://github.com}/$2" "$1"
  git -C "$1" checkout --quiet HEAD -- "${@:4}"
}

for client in "$@"; do
  folder=$PWD/build/clients/$client
  pins=requirements/clients/$client.txt
  version=$(sed -n 's/^# Python //p' "$pins")
  install() { python -m pip --python "$folder/bin/python" install --quiet --no-compile "$@"; }

  if ! cmp -s "$pins" "$folder/pins.txt"; then
    echo "Installing $client into $folder"
    "$(bash scripts/python.sh "$version")" -m venv --clear --without-pip "$folder"
    install -r "$pins" pytest pytest-xdist
    cp "$pins" "$folder/pins.txt"
  fi
  tests=$client
  source=$folder/source
  case $client in
  colabfold) # a newer model than it pins
    install --no-deps --upgrade --target "$folder/aside" -r requirements/clients.txt ;;
  frameworks) install --no-deps keras-hub==0.32.0 ;;
  alphafold3) checkout "$source" google-deepmind/alphafold3 v3.0.4 run_alphafold.py ;;
  deepmind)
    tests=alphafold3
    checkout "$source" google-deepmind/alphafold3 v3.0.4 run_alphafold.py src ':!*.pkl'
    ln -sf "$folder"/lib/*/site-packages/alphafold3/{cpp.*.so,*.md} "$source/src/alphafold3"
    ;;
  gamma)
    tests=colabdesign
    checkout "$source" sokrypton/ColabDesign gamma colabdesign ':!*.pkl'
    ;;
  esac

  # This builds only the planner, which each Python needs for itself.
  VOLTUR_ARCHITECTURES=none install --no-deps --force-reinstall .
  ln -sfn "$libraries" "$("$folder/bin/python" -c "$package")/lib"

  JAX_PLATFORMS=cpu CLIENT_SOURCE=$source PYTHONPATH=$source:$source/src \
    "$folder/bin/python" -m pytest "tests/clients/real/test_$tests.py" || failed+=("$client")
done

[ ${#failed[@]} = 0 ] || { echo "Failed: ${failed[*]}" >&2; exit 1; }
