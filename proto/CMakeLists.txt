set(generated ${CMAKE_CURRENT_BINARY_DIR})

file(GLOB protos CONFIGURE_DEPENDS attnd/v1/*.proto)
protobuf_generate(OUT_VAR messages PROTOS ${protos} DEPENDENCIES ${protos}
  IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR} PROTOC_OUT_DIR ${generated})
protobuf_generate(OUT_VAR service PROTOS attnd/v1/attnd.proto
  LANGUAGE grpc GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>"
  IMPORT_DIRS ${CMAKE_CURRENT_SOURCE_DIR} PROTOC_OUT_DIR ${generated})

add_library(attnd_proto STATIC ${messages} ${service})
target_include_directories(attnd_proto SYSTEM PUBLIC ${generated})
target_link_libraries(attnd_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)

# Most of each file's compile time goes to the same headers, so they are compiled as one. protoc
# gives a few statics the same name in every file; the macros tell them apart.
set_target_properties(attnd_proto PROPERTIES
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0
  UNITY_BUILD_UNIQUE_ID ATTND_FILE_ID
  UNITY_BUILD_CODE_BEFORE_INCLUDE [[
#include <google/protobuf/generated_message_reflection.h>
#define ATTND_PASTE(a, b) a##b
#define ATTND_JOIN(a, b) ATTND_PASTE(a, b)
#define schemas ATTND_JOIN(schemas_, ATTND_FILE_ID)
#define _static_init2_ ATTND_JOIN(init_, ATTND_FILE_ID)
#define file_default_instances ATTND_JOIN(instances_, ATTND_FILE_ID)
#define file_message_globals ATTND_JOIN(globals_, ATTND_FILE_ID)]])
