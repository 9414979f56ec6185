#include "server/rpc/net/address.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "server/base/errors.h"

namespace attnd::rpc {

absl::StatusOr<std::string> HostOf(std::string_view address, std::string_view flag, int min_port) {
  const size_t colon = address.rfind(':');
  int port = 0;
  if (colon == std::string::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port < min_port || port > 65535) {
    return Invalid(flag, " is \"", absl::CEscape(address),
                   "\", but must be HOST:PORT with a port from ", min_port, " to 65535");
  }
  return std::string(address.substr(0, colon));
}

absl::StatusOr<std::string> ListeningHostOf(std::string_view address, std::string_view flag) {
  const std::optional<std::string_view> path = UnixPathOf(address);
  if (!path) return HostOf(address, flag);
  if (path->empty() || path->size() >= sizeof(sockaddr_un::sun_path)) {
    return Invalid(flag, " has a path of ", path->size(), " bytes, but a socket's needs 1 to ",
                   sizeof(sockaddr_un::sun_path) - 1);
  }
  return std::string(address);
}

std::optional<std::string_view> UnixPathOf(std::string_view address) {
  return absl::ConsumePrefix(&address, "unix:") ? std::optional(address) : std::nullopt;
}

bool IsListenedOn(std::string_view path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  // A live socket of another type gives an error of its own.
  const bool live =
      connect(probe, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 ||
      (errno != ECONNREFUSED && errno != ENOENT);
  close(probe);
  return live;
}

bool IsLoopback(std::string_view host) {
  return UnixPathOf(host) || host == "localhost" || host == "[::1]" ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == std::string::npos);
}

absl::Status CannotListen(std::string_view address, std::string_view flag) {
  return absl::UnavailableError(
      absl::StrCat("cannot listen on ", absl::CEscape(address), " (", flag,
                   UnixPathOf(address) ? "); is the socket in use, or its folder not writable?"
                                       : "); is the port in use, or the host not this machine?"));
}

}  // namespace attnd::rpc
