set(ATTND_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined or thread")

# -O3 takes longer to compile and gains nothing: the hot loops are vectorised and unrolled in source.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
# From version 18 Clang names some templates differently from the GCC that built Abseil.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-fclang-abi-compat=17>")
# gRPC brings some ninety libraries, and a program should load only those that it uses.
add_link_options(LINKER:--as-needed)

# Most of a file's time goes in its headers, so sanitized builds, and the CPU build for which a new
# user waits, compile several files as one unit.
if(ATTND_SANITIZE OR NOT (ATTND_TESTS OR ATTND_CUDA))
  set(CMAKE_UNITY_BUILD ON)
  # With absolute paths in those units, ccache could not share them between clones.
  set(CMAKE_UNITY_BUILD_RELOCATABLE ON)
endif()

if(ATTND_SANITIZE)
  if(ATTND_CUDA)
    message(FATAL_ERROR "ATTND_SANITIZE is for host code; check CUDA code with compute-sanitizer")
  endif()
  # Whole targets, which also shows that no two files' private names clash in any smaller unit.
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  add_compile_options(-O1 -g1 -fno-omit-frame-pointer -fsanitize=${ATTND_SANITIZE}
    -fno-sanitize-recover=all)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # With its null checks on, GCC cannot compile Abseil's hash maps; using a null pointer still
    # crashes. And instrumented code sets off a false warning in protobuf's headers.
    add_compile_options(-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute
      -Wno-maybe-uninitialized)
  endif()
  add_link_options(-fsanitize=${ATTND_SANITIZE})
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_compile_options("SHELL:-include ${CMAKE_CURRENT_LIST_DIR}/hide_sanitizers.h")
endif()
