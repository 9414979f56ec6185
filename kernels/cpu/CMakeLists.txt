add_library(attnd_kernels_cpu STATIC
  attention.cc gated_delta.cc kernels.cc softmax.cc softmax_plan.cc thread_pool.cc)
target_link_libraries(attnd_kernels_cpu
  PUBLIC attnd_kernels absl::function_ref Threads::Threads
  PRIVATE hwy::hwy)
# Each instruction set is compiled separately, and those left out would gain nothing on floats.
target_compile_definitions(attnd_kernels_cpu PRIVATE
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_SSE2|HWY_EMU128))")
# For that, Highway has each file include itself.
set_target_properties(attnd_kernels_cpu PROPERTIES UNITY_BUILD OFF)
