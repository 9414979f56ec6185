// What the rest of the server sees of a socket.
#ifndef ATTND_SERVER_RPC_NET_OBSERVER_H_
#define ATTND_SERVER_RPC_NET_OBSERVER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/time/time.h"

namespace attnd::rpc {

// Never used again in this process.
inline uint64_t NewSocketId() {
  static std::atomic<uint64_t> last_id = 0;
  return ++last_id;
}

struct Socket {
  // From NewSocketId.
  uint64_t id = 0;
  // Such as "ipv4:10.0.0.7:54054", for the log.
  std::string peer;
  // May be called at any time. gRPC sees a broken connection.
  std::function<void()> close;
};

// Called on any thread, even after its server has shut down.
struct SocketObserver {
  // How long the next read waits. Meanwhile TCP holds the peer back.
  std::function<absl::Duration()> read_delay;
  // Before gRPC has looked at the bytes.
  std::function<void(int64_t bytes)> on_read;
  std::function<void()> on_closed;
};

// A socket that gets no observer is closed at once.
using OnAccept = std::function<std::shared_ptr<SocketObserver>(Socket)>;

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NET_OBSERVER_H_
