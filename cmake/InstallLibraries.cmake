# Installs the static libraries and headers that find_package(attnd) offers.
include(CMakePackageConfigHelpers)

set(package_folder lib/cmake/attnd)
# Apart from include/, where a folder named kernels could be anyone's.
set(kernel_headers include/attnd-kernels)

# attnd_export(NAME INCLUDE_FOLDER TARGET...) makes NAME a component of find_package(attnd). Each
# has a file of its own, so that a project needs the dependencies only of those that it asks for.
function(attnd_export name include_folder)
  foreach(target IN LISTS ARGN)
    get_target_property(export_name ${target} EXPORT_NAME)
    if(NOT export_name)
      string(REGEX REPLACE "^attnd_" "" export_name ${target})
      set_target_properties(${target} PROPERTIES EXPORT_NAME ${export_name})
    endif()
    foreach(property INTERFACE_INCLUDE_DIRECTORIES INTERFACE_SYSTEM_INCLUDE_DIRECTORIES)
      get_target_property(folders ${target} ${property})
      if(folders)
        list(TRANSFORM folders REPLACE ".+" "$<BUILD_INTERFACE:\\0>")
        set_target_properties(${target} PROPERTIES ${property} "${folders}")
      endif()
    endforeach()
    target_compile_features(${target} INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)
  endforeach()
  install(TARGETS ${ARGN} EXPORT attnd-${name}
    ARCHIVE DESTINATION lib COMPONENT development INCLUDES DESTINATION ${include_folder})
  install(EXPORT attnd-${name} NAMESPACE attnd:: DESTINATION ${package_folder}
    COMPONENT development)
endfunction()

attnd_export(client include attnd_client attnd_net attnd_proto)
install(DIRECTORY client/cpp/include/attnd ${PROJECT_BINARY_DIR}/proto/attnd
  DESTINATION include COMPONENT development FILES_MATCHING PATTERN *.h)
install(DIRECTORY proto/attnd DESTINATION include COMPONENT development
  FILES_MATCHING PATTERN *.proto)

# To a user, attnd::kernels is all that runs on the host, and not only what the back ends share.
add_library(attnd_host_kernels INTERFACE)
target_link_libraries(attnd_host_kernels INTERFACE attnd_kernels_cpu attnd_kernels_reference)
set_target_properties(attnd_host_kernels PROPERTIES EXPORT_NAME kernels)
set_target_properties(attnd_kernels PROPERTIES EXPORT_NAME kernels_common)
attnd_export(kernels ${kernel_headers}
  attnd_host_kernels attnd_kernels attnd_kernels_cpu attnd_kernels_reference)

# attnd_install_kernel_headers(FOLDER NAME...) installs FOLDER/NAME.h. Other headers are private.
function(attnd_install_kernel_headers folder)
  list(TRANSFORM ARGN REPLACE ".+" "${folder}/\\0.h")
  install(FILES ${ARGN} DESTINATION ${kernel_headers}/${folder} COMPONENT development)
endfunction()

attnd_install_kernel_headers(kernels attention coding dtype gated_delta host_device
  integer_math kernels mask pages problem softmax store stream_handle)
attnd_install_kernel_headers(kernels/cpu kernels thread_pool)
attnd_install_kernel_headers(kernels/reference attention gated_delta score softmax)

if(ATTND_CUDA)
  attnd_export(kernels_cuda ${kernel_headers} attnd_kernels_cuda)
  attnd_install_kernel_headers(kernels/cuda gpu kernels)
endif()

configure_file(cmake/attndConfig.cmake.in package/attndConfig.cmake @ONLY)
write_basic_package_version_file(package/attndConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder}
  COMPONENT development)
