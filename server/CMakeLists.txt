# Each includes only those before it, and the engine neither the store nor contexts.
add_subdirectory(base)
add_subdirectory(device)
add_subdirectory(store)
add_subdirectory(contexts)
add_subdirectory(engine)
add_subdirectory(ops)
add_subdirectory(rpc)

find_library(ATTND_TCMALLOC tcmalloc_minimal REQUIRED)
find_path(ATTND_TCMALLOC_HEADERS gperftools/malloc_extension.h REQUIRED)
add_library(attnd_tcmalloc INTERFACE)
target_include_directories(attnd_tcmalloc SYSTEM INTERFACE ${ATTND_TCMALLOC_HEADERS})
target_link_libraries(attnd_tcmalloc INTERFACE ${ATTND_TCMALLOC})

# CLI11 is slow to optimise. This is linked after attnd_rpc, or its unoptimised copies of the
# standard library's functions would be the ones that requests use.
add_library(attnd_flags STATIC flags.cc)
target_compile_definitions(attnd_flags PRIVATE ATTND_VERSION="${PROJECT_VERSION}")
target_compile_options(attnd_flags PRIVATE -O0)
target_link_libraries(attnd_flags PRIVATE attnd_base CLI11::CLI11)

add_executable(attnd allocator.cc main.cc sizing.cc)
target_link_libraries(attnd PRIVATE attnd_device attnd_rpc attnd_flags attnd_tcmalloc
  absl::absl_log absl::log_globals absl::log_initialize)
