# What the server needs to build and run on a CPU. `./run` installs it, and adds
# tools/environment-cuda.yml and tools/environment-dev.yml for the commands that need them.
name: attnd
channels:
  - conda-forge
dependencies:
  - aws-c-auth=0.10
  - ccache
  - cli11=2
  - cmake=4
  - gperftools=2
  - gxx_linux-64=14
  - libabseil=20260526
  - libgrpc=1.83
  - libhwy=1.4
  - libprotobuf=7.35
  - ninja
  - pip
  - prometheus-cpp=1.3
  - python=3.12
  - sysroot_linux-64=2.28
  - xxhash=0.8
  - zlib
