add_library(attnd_client STATIC client.cc payload.cc tensor.cc transport.cc)
target_include_directories(attnd_client PUBLIC include PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(attnd_client
  PUBLIC attnd_proto absl::any_invocable absl::cord absl::span absl::statusor absl::time
  PRIVATE absl::strings Threads::Threads)
