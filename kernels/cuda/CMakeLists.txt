# wgmma and setmaxnreg exist on sm_90a alone. Division is approximate (2 ulp) because the exact
# form is a subroutine call, across which ptxas keeps no wgmma under way.
add_library(attnd_kernels_hopper OBJECT attention/hopper.cu)
set_target_properties(attnd_kernels_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_compile_options(attnd_kernels_hopper PRIVATE
  --prec-div=false -Xptxas=--warn-on-spills,--warning-as-error)
target_link_libraries(attnd_kernels_hopper PRIVATE attnd_kernels)

add_library(attnd_kernels_cuda STATIC
  attention.cc attention/general.cu gpu.cc hopper/tensor_map.cc
  $<TARGET_OBJECTS:attnd_kernels_hopper>)
# sm_80 code runs on sm_86 and sm_89 too, and the driver compiles its PTX for GPUs after sm_90.
set_target_properties(attnd_kernels_cuda PROPERTIES CUDA_ARCHITECTURES "80;90-real")
target_link_libraries(attnd_kernels_cuda
  PUBLIC attnd_kernels absl::statusor CUDA::cudart_static PRIVATE absl::strings)

set_target_properties(attnd_kernels_hopper attnd_kernels_cuda PROPERTIES
  CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
