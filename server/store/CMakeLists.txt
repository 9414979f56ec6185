find_path(ATTND_XXHASH_HEADERS xxhash.h REQUIRED)

add_library(attnd_store STATIC digest.cc layer.cc page_pool.cc retries.cc store.cc transaction.cc)
target_include_directories(attnd_store SYSTEM PRIVATE ${ATTND_XXHASH_HEADERS})
target_link_libraries(attnd_store
  PUBLIC attnd_base attnd_device_memory absl::flat_hash_map Threads::Threads
  PRIVATE absl::absl_check absl::flat_hash_set)
