add_library(attnd_engine STATIC
  attention/freed_keys.cc
  attention/operation.cc
  attention/plan.cc
  attention/problem.cc
  attention/validation.cc
  attention/verification.cc
  batch/byte_source.cc
  batch/parcels.cc
  batch/plan_builder.cc
  batch/reply_pool.cc
  batch/run_batch.cc
  batch/streaming_copy.cc
  batch/transfer.cc
  cache/copy_list.cc
  cache/digest.cc
  cache/host_operations.cc
  cache/layer.cc
  cache/page_pool.cc
  cache/read.cc
  cache/store.cc
  cache/transaction.cc
  cache/write.cc
  engine.cc
  gated_delta/decay_check.cc
  gated_delta/operation.cc
  gated_delta/plan.cc
  gated_delta/problem.cc
  gated_delta/validation.cc
  gated_delta/verification.cc
  queue/admission.cc
  queue/arena.cc
  queue/batcher.cc
  queue/task_queue.cc
  request/header_checks.cc
  request/mask_tensor.cc
  request/score_rounding.cc
  request/tensor.cc
  request/token_tensor.cc
  request/verification.cc
  self_test.cc
  softmax/operation.cc
  softmax/problem.cc
  softmax/verification.cc)
target_link_libraries(attnd_engine
  PUBLIC attnd_kernels absl::any_invocable absl::cord absl::flat_hash_map absl::function_ref
         absl::status_macros absl::statusor absl::strings absl::time Threads::Threads
  PRIVATE attnd_kernels_reference absl::absl_check absl::absl_log absl::flat_hash_set
          hwy::hwy)
find_path(ATTND_XXHASH_HEADERS xxhash.h REQUIRED)
target_include_directories(attnd_engine SYSTEM PRIVATE ${ATTND_XXHASH_HEADERS})
# Its private names mirror those of attention's.
set_source_files_properties(gated_delta/validation.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Highway has it include itself.
set_source_files_properties(batch/streaming_copy.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
