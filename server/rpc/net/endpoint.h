// An accepted socket, as gRPC reads and writes it. gRPC's own would hide who has connected and how
// much they send, and would read into small buffers that a GPU cannot reach.
#ifndef ATTND_SERVER_RPC_NET_ENDPOINT_H_
#define ATTND_SERVER_RPC_NET_ENDPOINT_H_

#include <memory>

#include "grpc/event_engine/event_engine.h"
#include "net/descriptor.h"
#include "server/engine/pinned_pool.h"
#include "server/rpc/net/observer.h"

namespace attnd::rpc {

// `socket` does not block. It is read into `pool` while that has room. Null if it is refused.
std::unique_ptr<grpc_event_engine::experimental::EventEngine::Endpoint> MakeEndpoint(
    Descriptor socket, const OnAccept& on_accept, engine::PinnedPool pool);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NET_ENDPOINT_H_
