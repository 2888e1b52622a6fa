# Sourced from the repository's root. Puts .venv, and .toolchain if there is one, first in line.
if [ -x .toolchain/bin/nvcc ]; then
  export PATH="$PWD/.toolchain/bin:$PATH"
  export CXX="$PWD/.toolchain/bin/x86_64-conda-linux-gnu-g++"
  export CUDACXX="$PWD/.toolchain/bin/nvcc"
  export CUDAHOSTCXX="$CXX"
fi
export PATH="$PWD/.venv/bin:$PATH"
export PIP_DISABLE_PIP_VERSION_CHECK=1
