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

add_library(attnd_manifest_fuzz OBJECT manifest_fuzzer.cc)
target_link_libraries(attnd_manifest_fuzz PUBLIC attnd_contexts absl::absl_check)

if(NOT (CMAKE_CXX_COMPILER_ID STREQUAL Clang AND ATTND_SANITIZE MATCHES address))
  return()
endif()

# The other tests link these same objects, for which the counters are harmless.
foreach(target attnd_contexts attnd_device_memory attnd_engine attnd_kernels attnd_kernels_cpu
               attnd_ops attnd_rpc attnd_store)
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

add_executable(manifest_fuzz_test)
target_link_libraries(manifest_fuzz_test PRIVATE attnd_manifest_fuzz)
target_link_options(manifest_fuzz_test PRIVATE -fsanitize=fuzzer)
file(GLOB manifests CONFIGURE_DEPENDS ../python/contexts-version-*/contexts/*)
list(JOIN manifests "," manifests)
add_test(NAME manifest_fuzz_test
  COMMAND manifest_fuzz_test -seed=1 -runs=100000 -max_total_time=3 -verbosity=0
    -seed_inputs=${manifests})
