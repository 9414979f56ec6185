# What needs no particular device.
add_library(attnd_device_memory STATIC
  byte_source.cc extent_allocator.cc strided_copy.cc)
target_link_libraries(attnd_device_memory
  PUBLIC attnd_kernels absl::cord absl::function_ref absl::inlined_vector absl::statusor
  PRIVATE absl::absl_check hwy::hwy)
# Highway has it include itself.
set_source_files_properties(byte_source.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(attnd_device STATIC cpu_device.cc machine.cc open_devices.cc)
target_link_libraries(attnd_device
  PUBLIC attnd_kernels absl::function_ref absl::statusor
  PRIVATE attnd_kernels_cpu absl::absl_log absl::status_macros absl::strings)
if(ATTND_CUDA)
  target_sources(attnd_device PRIVATE cuda_device.cc)
  target_link_libraries(attnd_device PRIVATE attnd_kernels_cuda absl::cleanup CUDA::cudart_static)
else()
  target_sources(attnd_device PRIVATE no_cuda_device.cc)
endif()

if(ATTND_TESTS)
  add_library(attnd_fake_device STATIC fake_device.cc fake_kernels.cc)
  target_link_libraries(attnd_fake_device
    PUBLIC attnd_kernels absl::function_ref absl::statusor
    PRIVATE attnd_kernels_reference absl::status_macros Threads::Threads)
endif()
