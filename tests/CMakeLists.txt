find_package(GTest CONFIG REQUIRED)

add_library(attnd_test_environment OBJECT client/default_environment.cc)

# attnd_add_test(NAME SOURCES files... LIBRARIES targets...) builds bin/NAME and runs it in CTest.
function(attnd_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  # Test bodies are mostly macros, which are slow to optimise and gain nothing from it.
  target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} attnd_test_environment GTest::gmock_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

add_subdirectory(support)
add_subdirectory(kernels)
add_subdirectory(net)
add_subdirectory(engine)
add_subdirectory(contexts)
add_subdirectory(client)
add_subdirectory(load)
add_subdirectory(contract)
add_subdirectory(service)
add_subdirectory(fuzz)

# Most of a sanitized test's time goes to the reference. Its checked indexing is past Clang's usual
# limit for inlining.
if(ATTND_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  target_compile_options(attnd_kernels_reference PRIVATE -O2 -mllvm=-inline-threshold=1000)
endif()
