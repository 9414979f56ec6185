add_library(attnd_base INTERFACE)
target_link_libraries(attnd_base INTERFACE attnd_kernels absl::any_invocable absl::cord
  absl::function_ref absl::status_macros absl::statusor absl::strings absl::time)
