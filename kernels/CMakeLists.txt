add_library(attnd_kernels STATIC attention_plan.cc attention_schedule.cc attention_splits.cc
  attention_time.cc coding.cc dtype.cc expander.cc gated_delta_plan.cc gated_delta_schedule.cc
  kernels.cc launch_hints.cc shared_keys.cc softmax_plan.cc store_plan.cc)
target_include_directories(attnd_kernels PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(attnd_kernels
  PUBLIC absl::function_ref absl::statusor PRIVATE absl::status_macros absl::strings hwy::hwy)

add_subdirectory(reference)
add_subdirectory(cpu)
if(ATTND_CUDA)
  add_subdirectory(cuda)
endif()
