find_package(prometheus-cpp CONFIG REQUIRED)

add_library(attnd_rpc STATIC
  file_limit.cc
  guard/connection.cc
  guard/connection_table.cc
  guard/guard.cc
  guard/guarded_call.cc
  guard/guarded_service.cc
  guard/tokens.cc
  health.cc
  kserve/infer.cc
  kserve/service.cc
  listener.cc
  messages/cache_messages.cc
  messages/operations.cc
  metrics_endpoint.cc
  native/chunked_call.cc
  native/context_calls.cc
  native/service.cc
  native/step_stream.cc
  net/acceptor.cc
  net/address.cc
  net/endpoint.cc
  net/sockets.cc
  open_store.cc
  serve.cc
  server.cc
  shared/mailbox.cc
  shared/region_socket.cc
  shared/region_table.cc
  shared/service.cc
  shared/shared_call.cc
  tls.cc)
set_source_files_properties(native/service.cc kserve/service.cc metrics_endpoint.cc
  PROPERTIES COMPILE_DEFINITIONS ATTND_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnd_rpc
  PUBLIC attnd_contexts attnd_net attnd_ops
  PRIVATE attnd_device attnd_kernels_cpu attnd_kserve_proto attnd_proto absl::absl_check absl::absl_log
          absl::flat_hash_map absl::flat_hash_set
          gRPC::grpc++_reflection OpenSSL::SSL prometheus-cpp::pull)
