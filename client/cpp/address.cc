#include "client/cpp/address.h"

#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace attnd::client_internal {
namespace {

struct Replica {
  bool is_ipv4;
  std::string ip;
  int port;
};

absl::StatusOr<Replica> LookUp(std::string_view entry) {
  const size_t colon = entry.rfind(':');
  int port = 0;
  if (colon == std::string_view::npos || colon == 0 ||
      !absl::SimpleAtoi(entry.substr(colon + 1), &port) || port < 1 || port > 65535) {
    return absl::InvalidArgumentError(absl::StrCat("the address lists \"", absl::CHexEscape(entry),
                                                   "\", but each entry must be HOST:PORT"));
  }
  const std::string host(absl::StripSuffix(absl::StripPrefix(entry.substr(0, colon), "["), "]"));
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &first); error != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the address lists \"", absl::CHexEscape(entry),
                     "\", whose host cannot be looked up: ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  // One address an entry balances the load evenly. Servers listen on IPv4 more often than on IPv6.
  const addrinfo* chosen = first;
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = first;
  std::array<char, NI_MAXHOST> ip{};
  getnameinfo(chosen->ai_addr, chosen->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
              NI_NUMERICHOST);
  return Replica{chosen->ai_family == AF_INET, ip.data(), port};
}

}  // namespace

absl::StatusOr<Destination> ParseAddress(const std::string& address) {
  if (address.starts_with("unix:") || address.starts_with("unix-abstract:")) {
    return Destination{.target = address};
  }
  std::vector<std::string_view> entries = absl::StrSplit(address, ',');
  if (entries.size() == 1) return Destination{.target = address, .balanced = true};

  std::vector<Replica> replicas;
  for (std::string_view& entry : entries) {
    entry = absl::StripAsciiWhitespace(entry);
    ABSL_ASSIGN_OR_RETURN(replicas.emplace_back(), LookUp(entry));
  }
  const bool all_ipv4 = std::ranges::all_of(replicas, &Replica::is_ipv4);
  std::string target = all_ipv4 ? "ipv4:" : "ipv6:";
  for (const Replica& replica : replicas) {
    const std::string host =
        all_ipv4 ? replica.ip : absl::StrCat(replica.is_ipv4 ? "[::ffff:" : "[", replica.ip, "]");
    absl::StrAppend(&target, host, ":", replica.port, ",");
  }
  target.pop_back();
  return Destination{.target = target, .authority = std::string(entries[0]), .balanced = true};
}

}  // namespace attnd::client_internal
