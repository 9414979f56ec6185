# Each includes only those before it, and the engine not the store.
add_subdirectory(base)
add_subdirectory(device)
add_subdirectory(store)
add_subdirectory(engine)
add_subdirectory(ops)
add_subdirectory(rpc)

find_library(ATTND_TCMALLOC tcmalloc_minimal REQUIRED)
find_path(ATTND_TCMALLOC_HEADERS gperftools/malloc_extension.h REQUIRED)
add_library(attnd_tcmalloc INTERFACE)
target_include_directories(attnd_tcmalloc SYSTEM INTERFACE ${ATTND_TCMALLOC_HEADERS})
target_link_libraries(attnd_tcmalloc INTERFACE ${ATTND_TCMALLOC})

add_executable(attnd allocator.cc flags.cc main.cc sizing.cc)
target_compile_definitions(attnd PRIVATE ATTND_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and CLI11 is slow to optimise.
target_compile_options(attnd PRIVATE -O0)
target_link_libraries(attnd PRIVATE attnd_device attnd_rpc attnd_tcmalloc
  absl::absl_log absl::log_globals absl::log_initialize CLI11::CLI11)
