# Added to environment.yml to compile the CUDA kernels.
channels:
  - conda-forge
dependencies:
  - cuda-cudart-dev=12.9
  - cuda-cudart-static=12.9
  - cuda-nvcc=12.9
