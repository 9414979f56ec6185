attnd_add_test(kernel_test
  SOURCES attention_kernel_test.cc attention_schedule_test.cc random_batch.cc
  LIBRARIES attnd_kernels_cpu attnd_kernels_reference)
if(ATTND_CUDA)
  target_sources(kernel_test PRIVATE cuda_attention_test.cc)
  target_link_libraries(kernel_test PRIVATE attnd_kernels_cuda)
endif()

attnd_add_test(thread_pool_test SOURCES thread_pool_test.cc LIBRARIES attnd_kernels_cpu)
