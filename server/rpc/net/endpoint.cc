#include "server/rpc/net/endpoint.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "net/poller.h"
#include "net/socket_endpoint.h"
#include "server/engine/plan_builder.h"

namespace attnd::rpc {
namespace {

namespace io = grpc_event_engine::experimental;
using net::Address;

std::string PeerText(const Address& address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (address.address()->sa_family == AF_UNIX) return "unix:";
  getnameinfo(address.address(), address.size(), host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  const std::string_view name = absl::StripPrefix(host.data(), "::ffff:");
  return name.find(':') == std::string::npos ? absl::StrCat("ipv4:", name, ":", port.data())
                                             : absl::StrCat("ipv6:[", name, "]:", port.data());
}

// A call knows its socket only by the peer's address, which Unix sockets lack and TCP uses again.
// So gRPC is told that the peer is "unix:ID".
Address AddressOfId(uint64_t id) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  std::to_string(id).copy(address.sun_path, sizeof(address.sun_path));
  return {reinterpret_cast<const sockaddr*>(&address), sizeof(address)};
}

std::optional<io::Slice> PinnedSlice(const engine::PinnedPool& pool, int bytes) {
  // Less is packed with others anyway, and the heap needs no lock.
  if (bytes < engine::kMinDirectBytes / 2) return std::nullopt;
  std::optional<engine::PinnedPool::Buffer> pinned = pool.Take(bytes);
  if (!pinned) return std::nullopt;
  return io::Slice(grpc_slice_new_with_user_data(
      pinned->bytes.data(), bytes, [](void* owner) { delete static_cast<absl::Cord*>(owner); },
      new absl::Cord(std::move(pinned->cord))));
}

class ObservedEndpoint final : public net::SocketEndpoint {
 public:
  using SocketEndpoint::SocketEndpoint;
  ~ObservedEndpoint() override {
    if (observer_ != nullptr) observer_->on_closed();
  }

  // Comes before any read. False if there is no observer.
  bool Observe(std::shared_ptr<SocketObserver> observer) {
    observer_ = std::move(observer);
    return observer_ != nullptr;
  }

  bool Read(Callback on_read, io::SliceBuffer* buffer, ReadArgs args) override {
    auto observed = [buffer, observer = observer_,
                     on_read = std::move(on_read)](const absl::Status& status) mutable {
      if (status.ok()) observer->on_read(static_cast<int64_t>(buffer->Length()));
      on_read(status);
    };
    ReadAfter(observer_->read_delay(), std::move(observed), buffer, args);
    return false;
  }

 private:
  std::shared_ptr<SocketObserver> observer_;
};

}  // namespace

std::unique_ptr<io::EventEngine::Endpoint> MakeEndpoint(Descriptor socket,
                                                        const OnAccept& on_accept,
                                                        engine::PinnedPool pool) {
  if (!net::StartPolling(socket.get())) return nullptr;
  const uint64_t id = NewSocketId();
  std::string peer = PeerText(net::PeerAddressOf(socket.get()));
  auto endpoint = std::make_unique<ObservedEndpoint>(std::move(socket), AddressOfId(id),
                                                     std::bind_front(PinnedSlice, std::move(pool)));
  if (!endpoint->Observe(on_accept({id, std::move(peer), endpoint->Closer()}))) return nullptr;
  return endpoint;
}

}  // namespace attnd::rpc
