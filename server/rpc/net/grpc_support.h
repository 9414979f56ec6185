#ifndef ATTND_SERVER_RPC_NET_GRPC_SUPPORT_H_
#define ATTND_SERVER_RPC_NET_GRPC_SUPPORT_H_

#include <string>

#include "absl/status/status.h"
#include "grpcpp/support/status.h"

namespace attnd::rpc {

// One gRPC message, either way. gRPC holds a whole message before anything can refuse it.
inline constexpr int kMessageBytes = 64 << 20;

// The two libraries number their codes alike.
inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NET_GRPC_SUPPORT_H_
