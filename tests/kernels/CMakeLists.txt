# A program for each operation. The CUDA kernels join the suite that the CPU's is in.
function(attnd_add_kernel_test name operation)
  attnd_add_test(${name} SOURCES ${operation}_kernel_test.cc ${ARGN}
    LIBRARIES attnd_kernels_cpu attnd_kernels_reference absl::statusor)
  if(ATTND_CUDA)
    target_sources(${name} PRIVATE cuda_${operation}_test.cc)
    target_link_libraries(${name} PRIVATE attnd_kernels_cuda)
  endif()
endfunction()

attnd_add_kernel_test(kernel_test attention attention_schedule_test.cc attention_splits_test.cc
  launch_hints_test.cc plan_test.cc random_batch.cc shared_keys_test.cc store_kernel_test.cc)
if(ATTND_CUDA)
  target_sources(kernel_test PRIVATE cuda_copy_test.cc)
endif()
attnd_add_kernel_test(softmax_kernel_test softmax softmax_case.cc)
attnd_add_kernel_test(gated_delta_kernel_test gated_delta
  delta_launch.cc delta_sequence.cc gated_delta_schedule_test.cc)

attnd_add_test(thread_pool_test SOURCES thread_pool_test.cc LIBRARIES attnd_kernels_cpu)
