add_library(attnd_rpc STATIC chunked_call.cc operations.cc server.cc)
target_compile_definitions(attnd_rpc PRIVATE ATTND_VERSION="${PROJECT_VERSION}")
target_link_libraries(attnd_rpc
  PUBLIC attnd_engine
  PRIVATE attnd_proto gRPC::grpc++_reflection)
