#include "server/rpc/net/endpoint.h"

#include <netdb.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "grpc/slice_buffer.h"
#include "server/base/deferral.h"
#include "server/rpc/net/poller.h"
#include "server/rpc/net/run_next.h"

namespace attnd::rpc {
namespace {

namespace io = grpc_event_engine::experimental;
using Address = io::EventEngine::ResolvedAddress;
using Endpoint = io::EventEngine::Endpoint;

// After so much, other sockets get their turn.
constexpr int kMaxReadBytes = 2 << 20;
// The heap is not bounded as the pool is, so a few bytes must not keep a large buffer alive.
constexpr int kHeapSliceBytes = 64 << 10;
// In a large frame, a thread is woken only for so much of it. That also keeps its pieces large.
constexpr int64_t kMaxLowWaterBytes = 256 << 10;
constexpr int kMinLowWaterBytes = 32 << 10;
// Beside copying more than this, a system call of its own costs little.
constexpr size_t kMaxDeferredBytes = 256 << 10;
constexpr size_t kMaxPieces = 256;

using Pieces = absl::InlinedVector<iovec, kMaxPieces>;

Address AddressOf(int socket, int (*get)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage address = {};
  socklen_t size = sizeof(address);
  get(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return {reinterpret_cast<const sockaddr*>(&address), size};
}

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

Pieces FirstPieces(io::SliceBuffer& buffer) {
  Pieces pieces;
  for (size_t i = 0; i < std::min(buffer.Count(), kMaxPieces); ++i) {
    pieces.push_back({const_cast<uint8_t*>(buffer[i].data()), buffer[i].size()});
  }
  return pieces;
}

void DropFront(io::SliceBuffer& buffer, size_t bytes) {
  io::SliceBuffer dropped;
  buffer.MoveFirstNBytesIntoSliceBuffer(bytes, dropped);
}

// The socket itself, which lasts until its read and its write have ended.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  using Callback = absl::AnyInvocable<void(absl::Status)>;

  Stream(Descriptor socket, engine::PinnedPool pool)
      : socket_(std::move(socket)), pool_(std::move(pool)) {}

  // Fails what is under way, and all that follows.
  void Close() {
    SendDeferred();
    closed_ = true;
    shutdown(socket_.get(), SHUT_RDWR);
  }

  // gRPC can do nothing before `wanted` bytes have come. It may get fewer all the same.
  void Read(io::SliceBuffer& buffer, int64_t wanted, Callback done) {
    const auto low_water =
        static_cast<int>(wanted < kMinLowWaterBytes ? 1 : std::min(wanted, kMaxLowWaterBytes));
    if (std::exchange(low_water_, low_water) != low_water) {
      setsockopt(socket_.get(), SOL_SOCKET, SO_RCVLOWAT, &low_water, sizeof(low_water));
    }
    When(socket_.get(), Ready::kToRead,
         [self = shared_from_this(), &buffer, wanted, done = std::move(done)]() mutable {
           std::optional<absl::Status> status = self->Receive(buffer);
           status ? done(*std::move(status)) : self->Read(buffer, wanted, std::move(done));
         });
  }

  // True if it is as good as sent, and `done` will not be called.
  bool Write(io::SliceBuffer& data, Callback& done) {
    const std::scoped_lock lock(write_mutex_);
    Deferral* deferral = Deferral::Current();
    const bool is_first = unsent_.Length() == 0;
    grpc_slice_buffer_move_into(data.c_slice_buffer(), unsent_.c_slice_buffer());
    if (deferral != nullptr && !blocked_ && unsent_.Length() <= kMaxDeferredBytes) {
      if (is_first) deferral->Add([self = shared_from_this()] { self->SendDeferred(); });
      return true;
    }
    if (SendOrWait()) return true;
    on_written_ = std::move(done);
    return false;
  }

 private:
  // This, Receive and Send give nothing if the socket is not ready.
  std::optional<absl::Status> Failure() const {
    if (closed_) return absl::UnavailableError("the server has closed the connection");
    if (errno == EAGAIN || errno == EINTR) return std::nullopt;
    return absl::UnavailableError(absl::ErrnoToStatus(errno, "the connection broke").message());
  }

  // Allocates only what has come, so an idle socket holds no memory.
  std::optional<absl::Status> Receive(io::SliceBuffer& buffer) const {
    buffer.Clear();
    if (closed_) return Failure();
    int bytes = 0;
    ioctl(socket_.get(), FIONREAD, &bytes);
    Allocate(std::clamp(bytes, 1, kMaxReadBytes), buffer);
    Pieces pieces = FirstPieces(buffer);
    msghdr message = {.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
    const ssize_t received = recvmsg(socket_.get(), &message, 0);
    std::optional status = absl::OkStatus();
    if (received < 0) status = Failure();
    if (received == 0) status = absl::UnavailableError("the peer has closed the connection");
    buffer.RemoveLastNBytes(buffer.Length() - std::max<ssize_t>(received, 0));
    return status;
  }

  // Needs write_mutex_, as does the next.
  std::optional<absl::Status> Send() {
    while (unsent_.Length() > 0) {
      Pieces pieces = FirstPieces(unsent_);
      const msghdr message = {.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
      const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
      if (sent < 0) return Failure();
      DropFront(unsent_, sent);
    }
    return absl::OkStatus();
  }

  // Whether all has gone. Otherwise OnWritable follows, and finds any error again.
  bool SendOrWait() {
    if (blocked_) return false;
    blocked_ = Send() != absl::OkStatus();
    if (blocked_) WaitUntilWritable();
    return !blocked_;
  }

  void SendDeferred() {
    const std::scoped_lock lock(write_mutex_);
    SendOrWait();
  }

  void WaitUntilWritable() {
    When(socket_.get(), Ready::kToWrite, [self = shared_from_this()] { self->OnWritable(); });
  }

  void OnWritable() {
    std::unique_lock lock(write_mutex_);
    const std::optional<absl::Status> status = Send();
    if (!status) return WaitUntilWritable();
    // No later write may follow bytes that were lost.
    if (!status->ok()) shutdown(socket_.get(), SHUT_RDWR);
    blocked_ = false;
    unsent_.Clear();
    Callback done = std::exchange(on_written_, nullptr);
    lock.unlock();
    if (done) done(*status);
  }

  void Allocate(int bytes, io::SliceBuffer& buffer) const {
    if (std::optional<engine::PinnedPool::Buffer> pinned = pool_.Take(bytes)) {
      buffer.AppendIndexed(io::Slice(grpc_slice_new_with_user_data(
          pinned->bytes.data(), bytes, [](void* owner) { delete static_cast<absl::Cord*>(owner); },
          new absl::Cord(std::move(pinned->cord)))));
      return;
    }
    for (; bytes > 0; bytes -= kHeapSliceBytes) {
      buffer.AppendIndexed(io::Slice(grpc_slice_malloc_large(std::min(bytes, kHeapSliceBytes))));
    }
  }

  const Descriptor socket_;
  const engine::PinnedPool pool_;
  std::atomic<bool> closed_ = false;
  int low_water_ = 1;

  std::mutex write_mutex_;
  io::SliceBuffer unsent_;
  // It waits for OnWritable, and so may gRPC.
  bool blocked_ = false;
  Callback on_written_;
};

// gRPC may destroy it at any time, but keeps a buffer until it is called back.
class ObservedEndpoint final : public Endpoint {
 public:
  ObservedEndpoint(std::shared_ptr<Stream> stream, std::shared_ptr<SocketObserver> observer,
                   const Address& peer, const Address& local)
      : stream_(std::move(stream)), observer_(std::move(observer)), peer_(peer), local_(local) {}
  ~ObservedEndpoint() override {
    stream_->Close();
    observer_->on_closed();
  }

  bool Read(Stream::Callback on_read, io::SliceBuffer* buffer, ReadArgs args) override {
    auto read = [stream = stream_, buffer, args, observer = observer_,
                 on_read = std::move(on_read)]() mutable {
      stream->Read(*buffer, args.read_hint_bytes(),
                   [buffer, observer = std::move(observer),
                    on_read = std::move(on_read)](const absl::Status& status) mutable {
                     if (status.ok()) observer->on_read(static_cast<int64_t>(buffer->Length()));
                     on_read(status);
                   });
    };
    const absl::Duration delay = observer_->read_delay();
    delay == absl::ZeroDuration() ? read() : RunAfter(delay, std::move(read));
    return false;
  }

  bool Write(Stream::Callback on_written, io::SliceBuffer* data, WriteArgs /*args*/) override {
    return stream_->Write(*data, on_written);
  }

  const Address& GetPeerAddress() const override { return peer_; }
  const Address& GetLocalAddress() const override { return local_; }
  std::shared_ptr<TelemetryInfo> GetTelemetryInfo() const override { return nullptr; }

 private:
  const std::shared_ptr<Stream> stream_;
  const std::shared_ptr<SocketObserver> observer_;
  const Address peer_;
  const Address local_;
};

}  // namespace

std::unique_ptr<Endpoint> MakeEndpoint(Descriptor socket, const OnAccept& on_accept,
                                       engine::PinnedPool pool) {
  if (!StartPolling(socket.get())) return nullptr;
  const uint64_t id = NewSocketId();
  const Address local = AddressOf(socket.get(), getsockname);
  std::string peer = PeerText(AddressOf(socket.get(), getpeername));
  auto stream = std::make_shared<Stream>(std::move(socket), std::move(pool));
  const auto close = [weak = std::weak_ptr(stream)] {
    if (const std::shared_ptr<Stream> open = weak.lock()) open->Close();
  };
  auto observer = on_accept({.id = id, .peer = std::move(peer), .close = close});
  if (observer == nullptr) return nullptr;
  return std::make_unique<ObservedEndpoint>(std::move(stream), std::move(observer), AddressOfId(id),
                                            local);
}

}  // namespace attnd::rpc
