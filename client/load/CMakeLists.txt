set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
add_library(attnd_load_proto STATIC report.proto workload.proto)
# Generated files share their private names.
set_target_properties(attnd_load_proto PROPERTIES UNITY_BUILD OFF)
protobuf_generate(TARGET attnd_load_proto IMPORT_DIRS ${PROJECT_SOURCE_DIR}
  PROTOC_OUT_DIR ${generated})
target_include_directories(attnd_load_proto SYSTEM PUBLIC ${generated})
target_link_libraries(attnd_load_proto PUBLIC protobuf::libprotobuf)

add_library(attnd_load STATIC
  decode_source.cc driver.cc expected.cc html_report.cc noise.cc plot.cc prompts.cc requests.cc
  sequence.cc stateless_source.cc tables.cc tally.cc workload.cc)
target_link_libraries(attnd_load
  PUBLIC attnd_client attnd_kernels attnd_load_proto absl::status_macros
  PRIVATE attnd_base attnd_kernels_cpu attnd_kernels_reference absl::strings
          absl::synchronization)

add_executable(attnd-load flags.cc main.cc)
target_compile_definitions(attnd-load PRIVATE ATTND_VERSION="${PROJECT_VERSION}")
# Nothing here is hot, and CLI11 is slow to optimise.
target_compile_options(attnd-load PRIVATE -O0)
target_link_libraries(attnd-load PRIVATE attnd_load CLI11::CLI11)
