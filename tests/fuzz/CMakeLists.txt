# libFuzzer comes with Clang. Under other compilers only its parts are built, to keep them compiling.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})
protobuf_generate(OUT_VAR script PROTOS script.proto PROTOC_OUT_DIR ${generated}
  IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/proto)
add_library(attnd_fuzz_proto STATIC ${script})
target_include_directories(attnd_fuzz_proto SYSTEM PUBLIC ${generated})
target_link_libraries(attnd_fuzz_proto PUBLIC attnd_proto)

add_library(attnd_fuzz OBJECT fields.cc fuzzer.cc mutate.cc payload.cc player.cc)
target_link_libraries(attnd_fuzz
  PUBLIC attnd_client attnd_device attnd_fuzz_proto attnd_rpc absl::absl_check)

if(NOT (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND ATTND_SANITIZE MATCHES address))
  return()
endif()

# The other tests link these same objects, for which the counters are harmless.
foreach(target attnd_device_memory attnd_engine attnd_kernels attnd_kernels_cpu attnd_ops attnd_rpc
               attnd_store)
  target_compile_options(${target} PRIVATE -fsanitize=fuzzer-no-link)
endforeach()
# A call at every comparison would slow the kernels' loops, and teach the fuzzer nothing.
foreach(target attnd_kernels attnd_kernels_cpu)
  target_compile_options(${target} PRIVATE -fno-sanitize-coverage=trace-cmp,stack-depth)
endforeach()

add_executable(fuzz_test)
target_link_libraries(fuzz_test PRIVATE attnd_fuzz)
target_link_options(fuzz_test PRIVATE -fsanitize=fuzzer)
file(GLOB seeds CONFIGURE_DEPENDS seeds/*.txtpb)
list(JOIN seeds "," seeds)
add_test(NAME fuzz_test
  COMMAND fuzz_test -seed=1 -runs=3000 -max_total_time=10 -timeout=120
    -verbosity=0 -seed_inputs=${seeds})
