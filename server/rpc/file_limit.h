#ifndef ATTND_SERVER_RPC_FILE_LIMIT_H_
#define ATTND_SERVER_RPC_FILE_LIMIT_H_

#include "absl/status/statusor.h"

namespace attnd::rpc {

// How many sockets each port may have open.
struct SocketLimits {
  int connections = 0;
  int health = 0;
  int regions = 0;
  // To a bucket. These are never cut down.
  int store = 0;
};

// Raises the process's limit on open files as far as it goes, and cuts `wanted` down to fit, so
// that no port can leave another, or the metrics, without a descriptor.
absl::StatusOr<SocketLimits> FitFileLimit(SocketLimits wanted);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_FILE_LIMIT_H_
