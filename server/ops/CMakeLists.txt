add_library(attnd_ops STATIC
  attention/freed_keys.cc
  attention/left_padding.cc
  attention/operation.cc
  attention/options.cc
  attention/plan.cc
  attention/request.cc
  attention/validation.cc
  attention/verification.cc
  cache/cut.cc
  cache/read.cc
  cache/write.cc
  common/mask_tensor.cc
  common/score_rounding.cc
  common/tensor.cc
  common/token_tensor.cc
  gated_delta/decay_check.cc
  gated_delta/operation.cc
  gated_delta/plan.cc
  gated_delta/request.cc
  gated_delta/validation.cc
  gated_delta/verification.cc
  self_test.cc
  softmax/operation.cc
  softmax/request.cc
  softmax/verification.cc)
target_link_libraries(attnd_ops PUBLIC attnd_engine attnd_kernels_reference attnd_store)
# Their private names mirror those of attention's files.
set_source_files_properties(gated_delta/plan.cc gated_delta/validation.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
