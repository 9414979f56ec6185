// Lets the server observe its sockets, which gRPC hides: who connects, and how much they send.
#ifndef ATTND_SERVER_RPC_NET_SOCKETS_H_
#define ATTND_SERVER_RPC_NET_SOCKETS_H_

#include <cstdint>

#include "grpcpp/server_builder.h"
#include "grpcpp/server_context.h"
#include "server/engine/pinned_pool.h"
#include "server/rpc/net/observer.h"

namespace attnd::rpc {

// What sockets send is read into `pool` while that has room, so a GPU can fetch it with no copy.
void ObserveSockets(grpc::ServerBuilder& builder, engine::PinnedPool pool, OnAccept on_accept);

// Of the socket on which a call came to such a server.
uint64_t SocketIdOf(const grpc::CallbackServerContext& context);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NET_SOCKETS_H_
