#include "net/socket_endpoint.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "absl/container/inlined_vector.h"
#include "net/poller.h"
#include "net/run_next.h"

namespace attnd::net {
namespace {

// After so much, other sockets get their turn.
constexpr int kMaxReadBytes = 2 << 20;
// The heap is not bounded as the pool is, so a few bytes must not keep a large buffer alive.
constexpr int kHeapSliceBytes = 64 << 10;
// In a large frame, a thread is woken only for so much of it. That also keeps its pieces large.
constexpr int64_t kMaxLowWaterBytes = 256 << 10;
constexpr int kMinLowWaterBytes = 32 << 10;
constexpr size_t kMaxPieces = 256;

using Pieces = absl::InlinedVector<iovec, kMaxPieces>;

Address AddressOf(int socket, int (*get)(int, sockaddr*, socklen_t*)) {
  sockaddr_storage address = {};
  socklen_t size = sizeof(address);
  get(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return {reinterpret_cast<const sockaddr*>(&address), size};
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

}  // namespace

Address PeerAddressOf(int socket) { return AddressOf(socket, getpeername); }

void SetTcpOptions(int socket, int timeout_ms) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout_ms, sizeof(timeout_ms));
}

// The socket itself, which lasts until its read and its write have ended.
class SocketEndpoint::Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(Descriptor socket, Allocator allocator)
      : socket_(std::move(socket)), allocator_(std::move(allocator)) {}

  // Fails what is under way, and all that follows.
  void Close() {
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

  // True if it has all gone, and `done` will not be called. gRPC makes one write at a time.
  bool Write(io::SliceBuffer& data, Callback& done) {
    if (Send(data) == absl::OkStatus()) return true;
    // That also finds any error again.
    WriteLater(data, std::move(done));
    return false;
  }

 private:
  // This, Receive and Send give nothing if the socket is not ready.
  std::optional<absl::Status> Failure() const {
    if (closed_) return absl::UnavailableError("the connection was closed from this side");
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

  std::optional<absl::Status> Send(io::SliceBuffer& data) const {
    while (data.Length() > 0) {
      Pieces pieces = FirstPieces(data);
      const msghdr message = {.msg_iov = pieces.data(), .msg_iovlen = pieces.size()};
      const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
      if (sent < 0) return Failure();
      DropFront(data, sent);
    }
    return absl::OkStatus();
  }

  void WriteLater(io::SliceBuffer& data, Callback done) {
    When(socket_.get(), Ready::kToWrite,
         [self = shared_from_this(), &data, done = std::move(done)]() mutable {
           std::optional<absl::Status> status = self->Send(data);
           if (!status) return self->WriteLater(data, std::move(done));
           // No later write may follow bytes that were lost.
           if (!status->ok()) shutdown(self->socket_.get(), SHUT_RDWR);
           done(*std::move(status));
         });
  }

  void Allocate(int bytes, io::SliceBuffer& buffer) const {
    if (std::optional<io::Slice> slice = allocator_ ? allocator_(bytes) : std::nullopt) {
      buffer.AppendIndexed(*std::move(slice));
      return;
    }
    for (; bytes > 0; bytes -= kHeapSliceBytes) {
      buffer.AppendIndexed(io::Slice(grpc_slice_malloc_large(std::min(bytes, kHeapSliceBytes))));
    }
  }

  const Descriptor socket_;
  const Allocator allocator_;
  std::atomic<bool> closed_ = false;
  int low_water_ = 1;
};

SocketEndpoint::SocketEndpoint(Descriptor socket, const Address& peer, Allocator allocator)
    : peer_(peer),
      local_(AddressOf(socket.get(), getsockname)),
      stream_(std::make_shared<Stream>(std::move(socket), std::move(allocator))) {}

SocketEndpoint::~SocketEndpoint() { stream_->Close(); }

void SocketEndpoint::ReadAfter(absl::Duration delay, Callback on_read, io::SliceBuffer* buffer,
                               ReadArgs args) {
  auto read = [stream = stream_, buffer, args, on_read = std::move(on_read)]() mutable {
    stream->Read(*buffer, args.read_hint_bytes(), std::move(on_read));
  };
  delay == absl::ZeroDuration() ? read() : RunAfter(delay, std::move(read));
}

bool SocketEndpoint::Write(Callback on_written, io::SliceBuffer* data, WriteArgs /*args*/) {
  return stream_->Write(*data, on_written);
}

std::function<void()> SocketEndpoint::Closer() const {
  return [weak = std::weak_ptr(stream_)] {
    if (const std::shared_ptr<Stream> open = weak.lock()) open->Close();
  };
}

}  // namespace attnd::net
