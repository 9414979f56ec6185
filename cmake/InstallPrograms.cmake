# Installs programs with the libraries that they load, so that they run from any folder.

# The conda packages of header-only and static libraries, whose licence texts go with the programs.
set(compiled_packages cli11 xxhash)
if(ATTND_CUDA)
  list(APPEND compiled_packages cuda-cccl_linux-64 cuda-crt-dev_linux-64 cuda-cudart-static_linux-64)
endif()
cmake_path(SET environment NORMALIZE ${absl_DIR}/../../..)

# attnd_install_programs(COMPONENT LIBRARY_FOLDER GLOBS [install() options...])
function(attnd_install_programs component library_folder globs)
  install(CODE "
    set(CMAKE_STRIP [[${CMAKE_STRIP}]])
    include([[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CopyRelocatably.cmake]])
    attnd_copy_relocatably([[${PROJECT_BINARY_DIR}]] [[${globs}]] ${library_folder})
    include([[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CopyLicenses.cmake]])
    attnd_copy_licenses([[${PROJECT_BINARY_DIR}]] [[${environment}]] \"\${libraries}\"
      [[${compiled_packages}]])"
    COMPONENT ${component} ${ARGN})
endfunction()

# In a folder of their own, the libraries replace none that the prefix already has.
attnd_install_programs(server lib/attnd "bin/attnd;bin/attnd-load")
# For tools/bundle.sh: whatever has been built, tests and benchmarks too.
attnd_install_programs(bundle lib "bin/*;lib/*.so" EXCLUDE_FROM_ALL)
