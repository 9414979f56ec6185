add_library(attnd_rpc STATIC
  cache_messages.cc chunked_call.cc operations.cc server.cc step_stream.cc whole_call.cc)
target_compile_definitions(attnd_rpc PRIVATE ATTND_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnd_rpc
  PUBLIC attnd_engine
  PRIVATE attnd_proto gRPC::grpc++_reflection)
