// Waits for sockets, on a few threads that each have sockets of their own. The thread that finds a
// socket ready runs its task, where gRPC's poller would wake two more. And a connection's state
// stays in one core's caches, which saves as much again.
#ifndef ATTND_NET_POLLER_H_
#define ATTND_NET_POLLER_H_

#include <chrono>
#include <cstdint>

#include "absl/functional/any_invocable.h"
#include "net/run_next.h"

namespace attnd::net {

// For the whole process, and only before its first socket. So many threads take short tasks, and if
// they are several, each polls for `spin_time` after one. As many again help with long tasks. By
// default they are a third of the processors, and poll for a millisecond.
void ConfigurePoller(int threads, std::chrono::microseconds spin_time);

enum class Ready : uint8_t { kToRead, kToWrite };

// Comes first, and lasts until the socket is closed. False if the kernel has no room for it.
bool StartPolling(int socket);

// Runs `task` once on another thread, when the socket is ready, broken or shut down, and now and
// then when it is none of these. A socket has one task of each kind at most, and must stay open
// until they have begun. A task that takes long delays the others by a millisecond or two.
void When(int socket, Ready ready, Task task);

// Runs a task on the poller's thread that made this call, if that thread is awake, and else at
// once. Null on any other thread.
absl::AnyInvocable<void(Task)> BackToThisThread();

}  // namespace attnd::net

#endif  // ATTND_NET_POLLER_H_
