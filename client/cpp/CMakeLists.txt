add_library(attnd_client STATIC
  address.cc cache.cc cache_call.cc cache_export.cc cache_state.cc call_context.cc chunked_call.cc
  client.cc connection.cc contexts.cc credentials.cc mailbox.cc merge.cc operations.cc payload.cc
  region.cc region_state.cc resumer.cc settings.cc step_stream.cc tensor.cc tensor_form.cc
  transport.cc)
target_include_directories(attnd_client PUBLIC include PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(attnd_client
  PUBLIC attnd_proto absl::any_invocable absl::cord absl::span absl::statusor absl::time
  PRIVATE attnd_net absl::status_macros absl::strings absl::synchronization OpenSSL::Crypto
          Threads::Threads)
