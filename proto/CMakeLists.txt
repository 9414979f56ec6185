set(generated ${CMAKE_CURRENT_BINARY_DIR})

add_library(attnd_proto STATIC
  attnd/v1/attention.proto attnd/v1/attnd.proto attnd/v1/report.proto attnd/v1/tensor.proto)
protobuf_generate(TARGET attnd_proto IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR}
  PROTOC_OUT_DIR ${generated})
protobuf_generate(TARGET attnd_proto PROTOS attnd/v1/attnd.proto
  LANGUAGE grpc GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>"
  IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR} PROTOC_OUT_DIR ${generated})
target_include_directories(attnd_proto SYSTEM PUBLIC ${generated})
target_link_libraries(attnd_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
