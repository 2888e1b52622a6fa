# The build toolchain. CUDA 13 cannot build sm_70, and the old sysroot keeps the libraries
# loadable on the clusters that own V100s (glibc 2.17).
name: voltur
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cuobjdump
  - cuda-nvdisasm
  - gxx_linux-64=13
  - sysroot_linux-64=2.17
  - ccache # so that the wheels reuse what `make build` compiled
  - patchelf # for auditwheel
  - 7zip # for the wheels
  - actionlint
