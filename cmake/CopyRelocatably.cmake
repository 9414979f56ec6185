# Runs while installing. CMake's own INSTALL_RPATH would pad the RPATH of the programs in the build
# folder with empty entries, which make them load libraries from the current folder.
cmake_policy(VERSION 3.25...4.4)

function(attnd_copy source destination strip)
  cmake_path(GET destination PARENT_PATH folder)
  cmake_path(GET destination FILENAME name)
  file(REAL_PATH "${source}" source)
  file(INSTALL "${source}" DESTINATION "${folder}" RENAME "${name}" FILE_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
  if(strip AND CMAKE_INSTALL_DO_STRIP)
    execute_process(COMMAND "${CMAKE_STRIP}" "$ENV{DESTDIR}${destination}"
      COMMAND_ERROR_IS_FATAL ANY)
  endif()
  return(PROPAGATE CMAKE_INSTALL_MANIFEST_FILES)
endfunction()

# Copies the files of `build` that match `globs` to the same places in the prefix, and the libraries
# that they load to `library_folder`. Sets `libraries` to where those came from.
function(attnd_copy_relocatably build globs library_folder)
  find_program(patchelf patchelf REQUIRED)
  list(TRANSFORM globs PREPEND "${build}/")
  set(programs)
  foreach(glob IN LISTS globs)
    file(GLOB matches "${glob}")
    if(NOT matches AND NOT glob MATCHES "\\*")
      message(FATAL_ERROR "${glob} has not been built")
    endif()
    list(APPEND programs ${matches})
  endforeach()

  foreach(program IN LISTS programs)
    cmake_path(RELATIVE_PATH program BASE_DIRECTORY "${build}" OUTPUT_VARIABLE name)
    attnd_copy("${program}" "${CMAKE_INSTALL_PREFIX}/${name}" TRUE)
    # An RPATH, unlike a RUNPATH, outranks LD_LIBRARY_PATH and serves the libraries' own needs too.
    execute_process(COMMAND "${patchelf}" --force-rpath --set-rpath "$ORIGIN/../${library_folder}"
      "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/${name}" COMMAND_ERROR_IS_FATAL ANY)
  endforeach()

  # glibc and the GPU's driver must be the machine's own.
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${programs} RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|util|cuda)\\.so")
  foreach(library IN LISTS libraries)
    cmake_path(GET library FILENAME name)
    # The others come stripped.
    string(REGEX MATCH "^lib(stdc\\+\\+|gcc_s)\\.so" has_symbols "${name}")
    attnd_copy("${library}" "${CMAKE_INSTALL_PREFIX}/${library_folder}/${name}" "${has_symbols}")
  endforeach()
  return(PROPAGATE CMAKE_INSTALL_MANIFEST_FILES libraries)
endfunction()
