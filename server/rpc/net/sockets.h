// Lets the server observe its sockets, which gRPC hides: who connects, and how much they send.
#ifndef ATTND_SERVER_RPC_NET_SOCKETS_H_
#define ATTND_SERVER_RPC_NET_SOCKETS_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/time/time.h"
#include "grpcpp/server_builder.h"
#include "grpcpp/server_context.h"

namespace attnd::rpc {

struct Socket {
  // From NewSocketId.
  uint64_t id = 0;
  // Such as "ipv4:10.0.0.7:54054", for the log.
  std::string peer;
  // May be called at any time. gRPC sees a broken connection.
  std::function<void()> close;
};

// Called on gRPC's threads, even after its server has shut down.
struct SocketObserver {
  // How long the next read waits. Meanwhile TCP holds the peer back.
  std::function<absl::Duration()> read_delay;
  // Before gRPC has looked at the bytes.
  std::function<void(int64_t bytes)> on_read;
  std::function<void()> on_closed;
};

// A socket that gets no observer is closed at once.
using OnAccept = std::function<std::shared_ptr<SocketObserver>(Socket)>;

// A socket keeps a read buffer as large as its last burst, which can be several MiB. Once those and
// what has been read into them pass `buffer_bytes`, idle sockets give theirs back.
void ObserveSockets(grpc::ServerBuilder& builder, int64_t buffer_bytes, OnAccept on_accept);

// Never used again in this process.
uint64_t NewSocketId();
// Of the socket on which a call came to such a server.
uint64_t SocketIdOf(const grpc::CallbackServerContext& context);

// Runs `task` soon, on a thread of gRPC's.
void RunSoon(absl::AnyInvocable<void()> task);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NET_SOCKETS_H_
