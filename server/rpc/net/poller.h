// Waits for sockets. The thread that the kernel wakes runs the task itself, where gRPC's poller
// would wake two more.
#ifndef ATTND_SERVER_RPC_NET_POLLER_H_
#define ATTND_SERVER_RPC_NET_POLLER_H_

#include <cstdint>

#include "absl/functional/any_invocable.h"

namespace attnd::rpc {

enum class Ready : uint8_t { kToRead, kToWrite };

// Comes first, and lasts until the socket is closed. False if the kernel has no room for it.
bool StartPolling(int socket);

// Runs `task` once on a poller's thread, when the socket is ready, broken or shut down, and now and
// then when it is none of these. A socket has one task of each kind at most, and must stay open
// until they have begun.
void When(int socket, Ready ready, absl::AnyInvocable<void()> task);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NET_POLLER_H_
