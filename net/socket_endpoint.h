// A connected socket, as gRPC reads and writes it. Its callbacks run on the poller's threads.
#ifndef ATTND_NET_SOCKET_ENDPOINT_H_
#define ATTND_NET_SOCKET_ENDPOINT_H_

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "grpc/event_engine/event_engine.h"
#include "net/descriptor.h"

namespace attnd::net {

namespace io = grpc_event_engine::experimental;
using Address = io::EventEngine::ResolvedAddress;

Address PeerAddressOf(int socket);

// Sends small writes at once, and gives up on data that is unacknowledged for `timeout_ms`. Does
// nothing to a Unix socket.
void SetTcpOptions(int socket, int timeout_ms);

// gRPC may destroy it at any time, but keeps a buffer until it is called back.
class SocketEndpoint : public io::EventEngine::Endpoint {
 public:
  using Callback = absl::AnyInvocable<void(absl::Status)>;
  // Memory for one read, or nothing for the heap's.
  using Allocator = std::function<std::optional<io::Slice>(int bytes)>;

  // `socket` does not block, and has had StartPolling. gRPC is told that it leads to `peer`.
  SocketEndpoint(Descriptor socket, const Address& peer, Allocator allocator = nullptr);
  ~SocketEndpoint() override;

  bool Read(Callback on_read, io::SliceBuffer* buffer, ReadArgs args) override {
    ReadAfter(absl::ZeroDuration(), std::move(on_read), buffer, args);
    return false;
  }
  bool Write(Callback on_written, io::SliceBuffer* data, WriteArgs args) override;
  const Address& GetPeerAddress() const override { return peer_; }
  const Address& GetLocalAddress() const override { return local_; }
  std::shared_ptr<TelemetryInfo> GetTelemetryInfo() const override { return nullptr; }

  // A function that breaks the connection. It may be called at any time, and outlive this.
  std::function<void()> Closer() const;

 protected:
  void ReadAfter(absl::Duration delay, Callback on_read, io::SliceBuffer* buffer, ReadArgs args);

 private:
  class Stream;

  const Address peer_;
  const Address local_;
  const std::shared_ptr<Stream> stream_;
};

}  // namespace attnd::net

#endif  // ATTND_NET_SOCKET_ENDPOINT_H_
