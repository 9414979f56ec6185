add_library(attnd_kernels STATIC attention_schedule.cc dtype.cc gated_delta_schedule.cc
  softmax_kernel.cc)
target_include_directories(attnd_kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(attnd_kernels PUBLIC absl::status PRIVATE absl::strings hwy::hwy)

add_subdirectory(reference)
add_subdirectory(cpu)
if(ATTND_CUDA)
  add_subdirectory(cuda)
endif()
