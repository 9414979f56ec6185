#include "server/rpc/net/acceptor.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "net/poller.h"
#include "net/run_next.h"
#include "net/socket_endpoint.h"

namespace attnd::rpc {
namespace {

using grpc_event_engine::experimental::EventEngine;

// A connection that cannot be accepted stays in the queue, and so would be tried without a pause.
constexpr absl::Duration kAcceptPause = absl::Milliseconds(100);

union AnyAddress {
  sockaddr_storage storage;
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
  sockaddr_un local;
};

void RemoveSocketFile(const char* path) {
  if (struct stat file = {}; stat(path, &file) == 0 && S_ISSOCK(file.st_mode)) unlink(path);
}

// Kept alive by the Acceptor, and by whatever is accepting.
struct Ports {
  ~Ports() {
    for (const std::string& path : paths) RemoveSocketFile(path.c_str());
    sockets.clear();
    on_shutdown(absl::OkStatus());
  }

  absl::AnyInvocable<void(Descriptor)> accept;
  absl::AnyInvocable<void(absl::Status)> on_shutdown;
  std::vector<Descriptor> sockets;
  std::vector<std::string> paths;
  std::atomic<bool> closed = false;
};

void AcceptNext(const std::shared_ptr<Ports>& ports, int listening) {
  net::When(listening, net::Ready::kToRead, [ports, listening] {
    if (ports->closed) return;
    Descriptor socket(accept4(listening, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket.ok()) {
      ports->accept(std::move(socket));
    } else if (errno != EAGAIN && errno != ECONNABORTED && !ports->closed) {
      ABSL_PLOG_EVERY_N_SEC(ERROR, 1) << "cannot accept a connection";
      return net::RunAfter(kAcceptPause, [ports, listening] { AcceptNext(ports, listening); });
    }
    AcceptNext(ports, listening);
  });
}

class Acceptor final : public EventEngine::Listener {
 public:
  Acceptor(int timeout_ms, std::shared_ptr<Ports> ports)
      : timeout_ms_(timeout_ms), ports_(std::move(ports)) {}
  ~Acceptor() override {
    ports_->closed = true;
    for (const Descriptor& socket : ports_->sockets) shutdown(socket.get(), SHUT_RDWR);
  }

  absl::StatusOr<int> Bind(const EventEngine::ResolvedAddress& resolved) override {
    AnyAddress address = {};
    std::memcpy(&address, resolved.address(), resolved.size());
    if (address.any.sa_family == AF_UNIX) {
      RemoveSocketFile(address.local.sun_path);
      ABSL_RETURN_IF_ERROR(Listen(address));
      ports_->paths.emplace_back(address.local.sun_path);
      // gRPC takes 0 for a failure.
      return 1;
    }
    // The addresses of one name share a port, which both families keep in the same place.
    const in_port_t port = address.v4.sin_port != 0 ? address.v4.sin_port : port_;
    address.v4.sin_port = port;
    // Either wildcard means both families, where the machine has both.
    const bool is_wildcard = address.any.sa_family == AF_INET
                                 ? address.v4.sin_addr.s_addr == INADDR_ANY
                                 : IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr);
    if (!is_wildcard) {
      ABSL_RETURN_IF_ERROR(Listen(address));
    } else if (!Listen({.v6 = {.sin6_family = AF_INET6, .sin6_port = port}}).ok()) {
      ABSL_RETURN_IF_ERROR(Listen({.v4 = {.sin_family = AF_INET, .sin_port = port}}));
    }
    socklen_t size = sizeof(address);
    getsockname(ports_->sockets.back().get(), &address.any, &size);
    port_ = address.v4.sin_port;
    return ntohs(port_);
  }

  absl::Status Start() override {
    for (const Descriptor& socket : ports_->sockets) AcceptNext(ports_, socket.get());
    return absl::OkStatus();
  }

 private:
  absl::Status Listen(const AnyAddress& address) {
    const int family = address.any.sa_family;
    Descriptor socket(::socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (!socket.ok()) return absl::ErrnoToStatus(errno, "socket");
    // Accepted sockets inherit these. One that the family lacks is refused, and does not matter.
    const auto set = [&](int level, int option, int value) {
      setsockopt(socket.get(), level, option, &value, sizeof(value));
    };
    set(SOL_SOCKET, SO_REUSEADDR, 1);
    set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
    net::SetTcpOptions(socket.get(), timeout_ms_);
    const socklen_t size = family == AF_UNIX ? sizeof(address.local) : sizeof(address.v6);
    // The kernel cuts the backlog down to its own limit.
    if (bind(socket.get(), &address.any, size) != 0 || listen(socket.get(), INT_MAX) != 0 ||
        !net::StartPolling(socket.get())) {
      return absl::ErrnoToStatus(errno, "listen");
    }
    ports_->sockets.push_back(std::move(socket));
    return absl::OkStatus();
  }

  const int timeout_ms_;
  const std::shared_ptr<Ports> ports_;
  in_port_t port_ = 0;
};

}  // namespace

std::unique_ptr<EventEngine::Listener> MakeAcceptor(
    int timeout_ms, absl::AnyInvocable<void(Descriptor)> accept,
    absl::AnyInvocable<void(absl::Status)> on_shutdown) {
  auto ports = std::make_shared<Ports>();
  ports->accept = std::move(accept);
  ports->on_shutdown = std::move(on_shutdown);
  return std::make_unique<Acceptor>(timeout_ms, std::move(ports));
}

}  // namespace attnd::rpc
