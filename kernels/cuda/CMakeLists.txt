# wgmma and setmaxnreg exist on sm_90a alone. Division is approximate (2 ulp) because the exact
# form is a subroutine call, across which ptxas keeps no wgmma under way.
add_library(attnd_kernels_hopper OBJECT attention/hopper.cu)
set_target_properties(attnd_kernels_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
target_compile_options(attnd_kernels_hopper PRIVATE
  --prec-div=false -Xptxas=--warn-on-spills,--warning-as-error)
target_link_libraries(attnd_kernels_hopper PRIVATE attnd_kernels)

add_library(attnd_kernels_softmax OBJECT
  softmax/long_rows.cu softmax/registers.cu softmax/short_rows.cu softmax/strided.cu)
target_compile_options(attnd_kernels_softmax PRIVATE --prec-div=false)
target_link_libraries(attnd_kernels_softmax PRIVATE attnd_kernels)

add_library(attnd_kernels_cuda STATIC
  attention.cc attention/general.cu gpu.cc hopper/tensor_map.cc
  softmax.cc softmax/plan.cc
  $<TARGET_OBJECTS:attnd_kernels_hopper> $<TARGET_OBJECTS:attnd_kernels_softmax>)
# sm_80 code runs on sm_86 and sm_89 too, and the driver compiles sm_90's PTX for later GPUs.
set_target_properties(attnd_kernels_cuda attnd_kernels_softmax PROPERTIES
  CUDA_ARCHITECTURES "80-real;90")
target_link_libraries(attnd_kernels_cuda
  PUBLIC attnd_kernels absl::statusor CUDA::cudart_static PRIVATE absl::strings)

set_target_properties(attnd_kernels_cuda attnd_kernels_hopper attnd_kernels_softmax PROPERTIES
  CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
