# Sourced from the repository's root. Puts .venv, and .toolchain if there is one, first in line.
if [ -x .toolchain/bin/nvcc ]; then
  export PATH="$PWD/.toolchain/bin:$PATH"
  export CXX="$PWD/.toolchain/bin/x86_64-conda-linux-gnu-g++"
  export CUDACXX="$PWD/.toolchain/bin/nvcc"
  export CUDAHOSTCXX="$CXX"
  export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
  export CCACHE_DIR="$PWD/.toolchain/ccache"
fi
export PATH="$PWD/.venv/bin:$PATH"
export PIP_DISABLE_PIP_VERSION_CHECK=1
export VOLTUR_FFI_INCLUDE="$PWD/.venv/aside/ffi-headers/jaxlib/include"
