foreach(name attention cache)
  add_executable(${name}_example ${name}.cc)
  target_link_libraries(${name}_example PRIVATE attnd_client absl::status_macros)
endforeach()
