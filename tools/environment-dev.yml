# Added to environment.yml for tests, linters, benchmarks and the bundle.
channels:
  - conda-forge
dependencies:
  - clang-22  # for the built-in headers that clang-tidy needs
  - clang-format=22
  - clang-tools=22
  - gmock=1.17
  - gtest=1.17
  - numpy
  - patchelf
  - pytorch-cpu=2.13
  - shellcheck=0.11
