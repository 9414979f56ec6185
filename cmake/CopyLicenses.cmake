# Runs while installing.
cmake_policy(VERSION 3.25...4.4)

# Copies to the prefix the licence texts of the shared `libraries`, and of the packages that are
# `compiled` into the programs, all from the conda `environment`.
function(attnd_copy_licenses build environment libraries compiled)
  if(NOT EXISTS "${environment}/conda-meta")
    message(WARNING "The libraries are not from conda, so their licence texts are not included")
    return()
  endif()
  set(folder "${build}/licenses")
  file(REMOVE_RECURSE "${folder}")
  execute_process(
    COMMAND "${environment}/bin/python" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../tools/collect_licenses.py"
      "${environment}" ship "${folder}" --linked ${libraries} --compiled ${compiled}
    COMMAND_ERROR_IS_FATAL ANY)
  file(INSTALL "${folder}" DESTINATION "${CMAKE_INSTALL_PREFIX}/share/doc/attnd")
  return(PROPAGATE CMAKE_INSTALL_MANIFEST_FILES)
endfunction()
