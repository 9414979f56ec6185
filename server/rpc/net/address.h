#ifndef ATTND_SERVER_RPC_NET_ADDRESS_H_
#define ATTND_SERVER_RPC_NET_ADDRESS_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace attnd::rpc {

// The host of HOST:PORT. An error names `flag`.
absl::StatusOr<std::string> HostOf(std::string_view address, std::string_view flag,
                                   int min_port = 0);

// The same, or all of unix:PATH.
absl::StatusOr<std::string> ListeningHostOf(std::string_view address, std::string_view flag);

// The path of unix:PATH.
std::optional<std::string_view> UnixPathOf(std::string_view address);
// False if no socket is there, or only one that a killed server has left behind.
bool IsListenedOn(std::string_view path);

bool IsLoopback(std::string_view host);

absl::Status CannotListen(std::string_view address, std::string_view flag);

}  // namespace attnd::rpc

#endif  // ATTND_SERVER_RPC_NET_ADDRESS_H_
