add_library(attnd_engine STATIC
  admission.cc batcher.cc engine.cc pinned_pool.cc plan_builder.cc run_batch.cc task_queue.cc
  transfer.cc)
target_link_libraries(attnd_engine
  PUBLIC attnd_base attnd_device_memory absl::flat_hash_map Threads::Threads
  PRIVATE absl::absl_check absl::absl_log)
