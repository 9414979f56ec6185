#include "server/rpc/shared/region_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "attnd/v1/shared_memory.pb.h"
#include "proto/attnd/v1/mailbox.h"
#include "server/base/errors.h"
#include "server/rpc/net/address.h"

namespace attnd::rpc {
namespace {

constexpr size_t kMaxRequestBytes = 16 << 10;
// For a caller to send its request.
constexpr absl::Duration kRequestTimeout = absl::Seconds(5);
constexpr int kPollMilliseconds = 1000;

absl::StatusOr<Descriptor> Listen(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) {
    return Invalid("--shared-memory-socket has ", path.size(), " bytes, but a socket's ",
                   "path may have ", sizeof(address.sun_path) - 1);
  }
  path.copy(address.sun_path, path.size());
  const auto* name = reinterpret_cast<const sockaddr*>(&address);
  // A server that was killed leaves its socket behind.
  if (struct stat file{};
      lstat(path.c_str(), &file) == 0 && S_ISSOCK(file.st_mode) && !IsListenedOn(path)) {
    unlink(path.c_str());
  }
  Descriptor listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (bind(listener.get(), name, sizeof(address)) != 0 || listen(listener.get(), SOMAXCONN) != 0) {
    return absl::ErrnoToStatus(
        errno, absl::StrCat("cannot listen on ", absl::CEscape(path), " (--shared-memory-socket)"));
  }
  return listener;
}

// `file` may be -1.
bool Send(const Descriptor& socket, const v1::OpenRegionReply& reply, int file) {
  std::string bytes = reply.SerializeAsString();
  iovec data = {bytes.data(), bytes.size()};
  msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(file))> control{};
  if (file >= 0) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof(file));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &file, sizeof(file));
  }
  return sendmsg(socket.get(), &message, MSG_NOSIGNAL) >= 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<RegionSocket>> RegionSocket::Start(const std::string& path,
                                                                  int sockets, Guard& guard,
                                                                  RegionTable& regions) {
  ABSL_ASSIGN_OR_RETURN(Descriptor listener, Listen(path));
  return std::unique_ptr<RegionSocket>(
      new RegionSocket(path, std::move(listener), sockets, guard, regions));
}

RegionSocket::RegionSocket(std::string path, Descriptor listener, int sockets, Guard& guard,
                           RegionTable& regions)
    : path_(std::move(path)),
      listener_(std::move(listener)),
      max_regions_(sockets / 2),
      guard_(guard),
      regions_(regions),
      thread_(&RegionSocket::Serve, this) {}

RegionSocket::~RegionSocket() {
  unlink(path_.c_str());
  shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

void RegionSocket::Serve() {
  std::vector<pollfd> watched;
  while (true) {
    watched.clear();
    for (const Caller& caller : callers_) {
      watched.push_back(
          {caller.socket->get(), caller.mailbox ? int16_t{POLLRDHUP} : int16_t{POLLIN}});
    }
    watched.push_back({listener_.get(), POLLIN});
    if (poll(watched.data(), watched.size(), kPollMilliseconds) < 0) continue;
    if ((watched.back().revents & POLLHUP) != 0) return;

    const absl::Time now = absl::Now();
    for (size_t i = 0; i < callers_.size(); ++i) {
      Caller& caller = callers_[i];
      // Once a caller has a region, any event means that it is disconnecting.
      const bool stays = watched[i].revents != 0
                             ? caller.region.empty() && Answer(caller)
                             : !caller.region.empty() || now - caller.arrived < kRequestTimeout;
      if (!stays) Drop(caller);
    }
    std::erase_if(callers_, [](const Caller& caller) { return caller.socket == nullptr; });
    std::erase_if(ending_, [](const auto& mailbox) { return mailbox->ended(); });

    if (watched.back().revents == 0) continue;
    Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.ok()) {
      // Out of descriptors, the listener would stay readable and this loop spin.
      absl::SleepFor(absl::Milliseconds(10));
    } else if (callers_.size() + ending_.size() < 2 * max_regions_) {
      callers_.push_back({std::make_shared<Descriptor>(std::move(socket)), now});
    }
  }
}

bool RegionSocket::Answer(Caller& caller) {
  std::string request(kMaxRequestBytes, 0);
  const ssize_t bytes = recv(caller.socket->get(), request.data(), request.size(), 0);
  if (bytes < 0) return false;
  request.resize(bytes);
  const absl::StatusOr<RegionTable::Opened> opened = Open(caller, request);
  v1::OpenRegionReply reply;
  reply.set_code(static_cast<uint32_t>(opened.status().code()));
  reply.set_message(opened.status().message());
  if (opened.ok()) {
    reply.set_id(opened->id);
    reply.set_server(guard_.backend().caches.instance());
  }
  return Send(*caller.socket, reply, opened.ok() ? opened->file.get() : -1) && opened.ok();
}

void RegionSocket::Drop(Caller& caller) {
  regions_.Close(caller.region);
  // A mailbox shares the socket, and ends when it sees this.
  shutdown(caller.socket->get(), SHUT_RDWR);
  caller.socket = nullptr;
  if (caller.mailbox != nullptr) ending_.push_back(std::move(caller.mailbox));
}

absl::StatusOr<RegionTable::Opened> RegionSocket::Open(Caller& caller, std::string_view request) {
  v1::OpenRegionRequest parsed;
  if (!parsed.ParseFromString(request)) {
    return Invalid("the message cannot be parsed as ", parsed.GetTypeName());
  }
  ABSL_ASSIGN_OR_RETURN(const uint64_t token, guard_.tokens().Identify(parsed.authorization()));
  // A mailbox can still carry calls on caches.
  if (guard_.engine().draining() && !parsed.mailbox()) return Stopping();
  if (callers_.size() > max_regions_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the shared memory socket has ", max_regions_,
                     " connections, one for each region, which is the limit"));
  }
  if (parsed.mailbox() && parsed.bytes() < v1::Mailbox::kMinRegionBytes) {
    return Invalid("a region of ", parsed.bytes(), " bytes was asked for, but one with a mailbox ",
                   "needs at least ", v1::Mailbox::kMinRegionBytes);
  }
  ABSL_ASSIGN_OR_RETURN(RegionTable::Opened opened, regions_.Open(parsed.bytes(), token));
  caller.region = opened.id;
  if (parsed.mailbox()) {
    ABSL_ASSIGN_OR_RETURN(auto region, regions_.Find(opened.id, token));
    ABSL_ASSIGN_OR_RETURN(caller.mailbox, Mailbox::Start(guard_, std::move(region), caller.socket));
  }
  return opened;
}

}  // namespace attnd::rpc
