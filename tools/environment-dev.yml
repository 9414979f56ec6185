# Added to environment.yml for tests, linters and the bundle.
channels:
  - conda-forge
dependencies:
  - clang-format=22
  - clang-tools=22
  - gmock=1.17
  - gtest=1.17
  - shellcheck=0.11
