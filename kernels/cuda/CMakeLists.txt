# attnd_add_cuda(NAME ARCHITECTURES list OPTIONS flags... SOURCES files...) adds kernels that need
# options of their own.
function(attnd_add_cuda name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "ARCHITECTURES;OPTIONS;SOURCES")
  add_library(attnd_cuda_${name} OBJECT ${arg_SOURCES})
  set_target_properties(attnd_cuda_${name} PROPERTIES
    CUDA_ARCHITECTURES "${arg_ARCHITECTURES}" CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  target_compile_options(attnd_cuda_${name} PRIVATE ${arg_OPTIONS})
  target_link_libraries(attnd_cuda_${name} PRIVATE attnd_kernels)
  target_sources(attnd_kernels_cuda PRIVATE $<TARGET_OBJECTS:attnd_cuda_${name}>)
endfunction()

add_library(attnd_kernels_cuda STATIC
  attention.cc attention_choice.cc attention_traits.cc gated_delta.cc gpu.cc hopper/tensor_map.cc kernels.cc
  softmax.cc softmax/plan.cc)
target_link_libraries(attnd_kernels_cuda
  PUBLIC attnd_kernels absl::statusor CUDA::cudart_static PRIVATE absl::status_macros absl::strings)

# Code for sm_80 runs on sm_86 and sm_89 too, and likewise within each later generation. For any
# other GPU the driver compiles the PTX, at every start if it has nowhere to keep the result.
set(every_gpu 80-real 90-real 100-real 100-virtual 120-real)
# wgmma and setmaxnreg exist on sm_90a alone.
set(hopper 90a-real)
# Division to 2 ulp. The exact form is a subroutine call, which costs registers, and across which
# ptxas keeps no wgmma under way.
set(quick_division --prec-div=false)
if(ATTND_TESTS)
  # The GPUs that the kernels are tuned for. On the others, a few spill some bytes.
  set(every_gpu 80-real 90)
  set(no_spills -Xptxas=--warn-on-spills,--warning-as-error)
else()
  add_compile_options($<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
endif()

attnd_add_cuda(general ARCHITECTURES ${every_gpu}
  SOURCES attention/general.cu copy/mapped.cu copy/small.cu copy/store.cu)
attnd_add_cuda(ampere ARCHITECTURES ${every_gpu} OPTIONS ${quick_division} ${no_spills}
  SOURCES attention/ampere.cu attention/bound.cu attention/classify.cu attention/decode.cu
    attention/merge.cu)
attnd_add_cuda(softmax ARCHITECTURES ${every_gpu} OPTIONS ${quick_division}
  SOURCES softmax/long_rows.cu softmax/registers.cu softmax/short_rows.cu softmax/strided.cu)
attnd_add_cuda(attention ARCHITECTURES ${hopper} OPTIONS ${quick_division} ${no_spills}
  SOURCES attention/few_keys.cu attention/hopper.cu)
add_subdirectory(gated_delta)
