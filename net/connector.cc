#include "net/connector.h"

#include <sys/socket.h>

#include <atomic>
#include <cerrno>
#include <utility>

#include "absl/base/no_destructor.h"
#include "grpc/impl/channel_arg_names.h"
#include "net/poller.h"
#include "net/run_next.h"
#include "net/socket_endpoint.h"

namespace attnd::net {
namespace {

using io::EventEngine;

absl::Status CannotConnect(int error) {
  return absl::UnavailableError(absl::ErrnoToStatus(error, "cannot connect").message());
}

// A connect() that is under way. The poller and the timer share it, and the first ends it.
class Attempt : public std::enable_shared_from_this<Attempt> {
 public:
  Attempt(Descriptor socket, const Address& address, EventEngine::OnConnectCallback done)
      : socket_(std::move(socket)), address_(address), done_(std::move(done)) {}

  void Watch() {
    When(socket_.get(), Ready::kToWrite, [self = shared_from_this()] { self->OnWritable(); });
  }

  void TimeOut() {
    if (ended_.exchange(true)) return;
    // This wakes the poller, which lets go of the socket.
    shutdown(socket_.get(), SHUT_RDWR);
    done_(CannotConnect(ETIMEDOUT));
  }

 private:
  void OnWritable() {
    if (ended_) return;
    // A second call says how the first has gone.
    const int error = connect(socket_.get(), address_.address(), address_.size()) == 0 ? 0 : errno;
    if (error == EALREADY) return Watch();
    if (ended_.exchange(true)) return;
    if (error != 0 && error != EISCONN) return done_(CannotConnect(error));
    done_(std::make_unique<SocketEndpoint>(std::move(socket_), address_));
  }

  Descriptor socket_;
  const Address address_;
  EventEngine::OnConnectCallback done_;
  std::atomic<bool> ended_ = false;
};

class Connector final : public RunNextEngine {
 public:
  ConnectionHandle Connect(OnConnectCallback on_connect, const ResolvedAddress& address,
                           const EndpointConfig& config, MemoryAllocator /*allocator*/,
                           Duration timeout) override {
    Descriptor socket(
        ::socket(address.address()->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (socket.ok()) {
      SetTcpOptions(socket.get(), config.GetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS).value_or(0));
    }
    if (!socket.ok() ||
        (connect(socket.get(), address.address(), address.size()) != 0 && errno != EINPROGRESS) ||
        !StartPolling(socket.get())) {
      RunSoon(
          [error = errno, done = std::move(on_connect)]() mutable { done(CannotConnect(error)); });
      return ConnectionHandle::kInvalid;
    }
    const auto attempt =
        std::make_shared<Attempt>(std::move(socket), address, std::move(on_connect));
    attempt->Watch();
    RunAfter(timeout, [weak = std::weak_ptr(attempt)] {
      if (const std::shared_ptr<Attempt> late = weak.lock()) late->TimeOut();
    });
    return ConnectionHandle::kInvalid;
  }

  // gRPC is then called back as usual, and drops the connection.
  bool CancelConnect(ConnectionHandle /*handle*/) override { return false; }
};

}  // namespace

const std::shared_ptr<EventEngine>& ConnectingEngine() {
  static const absl::NoDestructor<std::shared_ptr<EventEngine>> engine(
      std::make_shared<Connector>());
  return *engine;
}

}  // namespace attnd::net
