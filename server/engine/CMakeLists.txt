add_library(attnd_engine STATIC
  admission.cc
  arena.cc
  attention_operation.cc
  attention_plan.cc
  attention_problem.cc
  attention_validation.cc
  attention_verification.cc
  batcher.cc
  byte_source.cc
  engine.cc
  mask_tensor.cc
  regions.cc
  run_batch.cc
  task_queue.cc
  tensor.cc
  token_tensor.cc
  verification.cc)
target_link_libraries(attnd_engine
  PUBLIC attnd_kernels absl::any_invocable absl::cord absl::function_ref absl::status_macros
         absl::statusor absl::strings absl::time Threads::Threads
  PRIVATE attnd_kernels_reference absl::absl_check absl::absl_log)
