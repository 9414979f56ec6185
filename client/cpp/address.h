// What callers write as an address, in gRPC's terms.
#ifndef ATTND_CLIENT_CPP_ADDRESS_H_
#define ATTND_CLIENT_CPP_ADDRESS_H_

#include <string>

#include "absl/status/statusor.h"

namespace attnd::client_internal {

struct Destination {
  std::string target;
  // The HTTP/2 authority, where gRPC's default would be wrong.
  std::string authority;
  // Whether each of its addresses may be a different server.
  bool balanced = false;
};

// gRPC takes only IP addresses in a list, so this looks a list's names up.
absl::StatusOr<Destination> ParseAddress(const std::string& address);

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_ADDRESS_H_
