#ifndef ATTND_CLIENT_CPP_CHUNKED_CALL_H_
#define ATTND_CLIENT_CPP_CHUNKED_CALL_H_

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "attnd/v1/attnd.pb.h"
#include "client/cpp/call_context.h"

namespace grpc {
class Channel;
}  // namespace grpc

namespace attnd::client_internal {

// Where one stream of a call goes.
struct Route {
  std::shared_ptr<grpc::Channel> channel;
  std::shared_ptr<grpc::ClientContext> rpc;
};

// What keeps a call from going by Split. Such a call has had no effect.
enum class Obstacle : uint8_t {
  kNone,
  kOldServer,
  // Its streams reached different servers.
  kBalancer,
};

// Sends `request` by Split, a stream on each route, or by Chunked on the only one. The first
// route's RPC is the one that `context` has attached. Fills `reply`, and then runs `finish` on one
// of gRPC's threads.
void StartChunkedCall(bool split, std::vector<Route> routes, v1::Call request, v1::Result& reply,
                      CallContext& context, std::function<void(absl::Status, Obstacle)> finish);

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_CHUNKED_CALL_H_
