add_library(attnd_net STATIC connector.cc poller.cc run_next.cc socket_endpoint.cc)
target_include_directories(attnd_net PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(attnd_net
  PUBLIC absl::any_invocable absl::function_ref absl::statusor absl::time gRPC::grpc
  PRIVATE absl::absl_check absl::flat_hash_map absl::strings OpenSSL::Crypto Threads::Threads)
