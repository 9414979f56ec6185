#ifndef ATTND_SERVER_RPC_NET_ACCEPTOR_H_
#define ATTND_SERVER_RPC_NET_ACCEPTOR_H_

#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "grpc/event_engine/event_engine.h"
#include "net/descriptor.h"

namespace attnd::rpc {

// Listens on the addresses that gRPC gives it, and calls `accept` with each new socket, which does
// not block. TCP gives up on one whose data has gone unacknowledged for `timeout_ms`.
// `on_shutdown` follows its destruction, once its ports are free and `accept` has returned.
std::unique_ptr<grpc_event_engine::experimental::EventEngine::Listener> MakeAcceptor(
    int timeout_ms, absl::AnyInvocable<void(Descriptor)> accept,
    absl::AnyInvocable<void(absl::Status)> on_shutdown);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NET_ACCEPTOR_H_
