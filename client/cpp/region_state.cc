#include "client/cpp/region_state.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "attnd/v1/shared_memory.pb.h"

namespace attnd::client_internal {
namespace {

absl::Status Failure(const std::string& path) {
  if (errno == EAGAIN) return absl::DeadlineExceededError("the timeout has passed");
  return absl::UnavailableError(
      absl::StrCat("cannot get shared memory from ", absl::CEscape(path), ": ",
                   absl::ErrnoToStatus(errno, "the socket failed").message(),
                   "; is that the server's --shared-memory-socket?"));
}

absl::Status Connect(int socket, const std::string& path, absl::Duration timeout) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof(address.sun_path)) {
    return absl::InvalidArgumentError(absl::StrCat("the socket's path has ", path.size(),
                                                   " bytes, but needs 1 to ",
                                                   sizeof(address.sun_path) - 1));
  }
  path.copy(address.sun_path, path.size());
  // To a socket, 0 means no limit.
  const timeval limit =
      absl::ToTimeval(std::clamp(timeout, absl::Microseconds(1), absl::Hours(24)));
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    setsockopt(socket, SOL_SOCKET, option, &limit, sizeof(limit));
  }
  const auto* name = reinterpret_cast<const sockaddr*>(&address);
  return TEMP_FAILURE_RETRY(connect(socket, name, sizeof(address))) == 0 ? absl::OkStatus()
                                                                         : Failure(path);
}

// Sets `file` if a descriptor came.
absl::StatusOr<v1::OpenRegionReply> Receive(int socket, const std::string& path, int& file) {
  std::array<char, 4096> bytes{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(file))> control{};
  iovec data = {bytes.data(), bytes.size()};
  msghdr message = {.msg_iov = &data,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = control.size()};
  const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
  if (size < 0) return Failure(path);
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message);
      header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&file, CMSG_DATA(header), sizeof(file));
  }
  v1::OpenRegionReply reply;
  if (reply.ParseFromString({bytes.data(), static_cast<size_t>(size)}) && reply.code() != 0) {
    return absl::Status(static_cast<absl::StatusCode>(reply.code()), reply.message());
  }
  if (file < 0) return absl::UnavailableError(absl::StrCat(absl::CEscape(path), " gave no region"));
  return reply;
}

}  // namespace

absl::StatusOr<std::shared_ptr<RegionState>> RegionState::Open(const std::string& path,
                                                               const std::string& authorization,
                                                               size_t bytes, bool mailbox,
                                                               absl::Duration timeout) {
  auto state = std::make_shared<RegionState>();
  state->socket = ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (state->socket < 0) return Failure(path);
  ABSL_RETURN_IF_ERROR(Connect(state->socket, path, timeout));

  v1::OpenRegionRequest request;
  request.set_bytes(bytes);
  request.set_authorization(authorization);
  request.set_mailbox(mailbox);
  const std::string sent = request.SerializeAsString();
  if (TEMP_FAILURE_RETRY(send(state->socket, sent.data(), sent.size(), MSG_NOSIGNAL)) < 0)
    return Failure(path);
  int file = -1;
  const absl::Cleanup close_file = [&file] {
    if (file >= 0) close(file);
  };
  ABSL_ASSIGN_OR_RETURN(const v1::OpenRegionReply reply, Receive(state->socket, path, file));

  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
  if (start == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map the region");
  state->memory = {static_cast<std::byte*>(start), bytes};
  state->id = reply.id();
  state->server = reply.server();
  return state;
}

absl::Status RegionState::CheckFree(std::span<const std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  return CheckFreeLocked(bytes);
}

absl::Status RegionState::Reserve(std::span<const std::byte> room) {
  const std::scoped_lock lock(mutex_);
  ABSL_RETURN_IF_ERROR(CheckFreeLocked(room));
  if (!room.empty()) reserved_.push_back(room);
  return absl::OkStatus();
}

void RegionState::Release(std::span<const std::byte> room) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(reserved_, [&](std::span<const std::byte> each) {
    return each.data() == room.data() && each.size() == room.size();
  });
}

absl::Status RegionState::CheckFreeLocked(std::span<const std::byte> bytes) const {
  for (const std::span<const std::byte> room : reserved_) {
    if (!bytes.empty() && bytes.data() < room.data() + room.size() &&
        room.data() < bytes.data() + bytes.size()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "the ", room.size(), " bytes at offset ", room.data() - memory.data(),
          " are for the reply of a call that is under way or got no answer, so the server may "
          "still write there; use another part of the region, or open a new one"));
    }
  }
  return absl::OkStatus();
}

RegionState::~RegionState() {
  if (!memory.empty()) munmap(memory.data(), memory.size());
  if (socket >= 0) close(socket);
}

}  // namespace attnd::client_internal
