find_path(ATTND_XXHASH_HEADERS xxhash.h REQUIRED)

add_library(attnd_store STATIC
  cut.cc digest.cc digest_avx2.cc
  host_memory.cc idle_pages.cc layer.cc page_copier.cc page_pool.cc pager.cc
  placement.cc retries.cc spill_file.cc store.cc transaction.cc)
set_source_files_properties(digest_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2)
target_include_directories(attnd_store SYSTEM PRIVATE ${ATTND_XXHASH_HEADERS})
target_link_libraries(attnd_store
  PUBLIC attnd_base attnd_device_memory absl::flat_hash_map absl::flat_hash_set
         absl::inlined_vector Threads::Threads
  PRIVATE attnd_kernels_cpu absl::absl_check absl::absl_log)
