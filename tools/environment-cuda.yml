# Added to environment.yml to compile the CUDA kernels.
channels:
  - conda-forge
dependencies:
  - cuda-cudart-dev=13.0
  - cuda-cudart-static=13.0
  - cuda-nvcc=13.0
