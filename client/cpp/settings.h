#ifndef ATTND_CLIENT_CPP_SETTINGS_H_
#define ATTND_CLIENT_CPP_SETTINGS_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "attnd/options.h"
#include "client/cpp/address.h"
#include "client/cpp/credentials.h"

namespace attnd::client_internal {

// A client's options, completed from the environment and checked, with their files read.
struct Settings {
  explicit Settings(const ClientOptions& options);

  // If this is not OK, no call may be sent.
  absl::Status status;
  std::string address;
  Destination destination;
  int connections;
  int attempts = 1;
  // Between pings during a call. A server has twice as long to answer one.
  int ping_milliseconds = 10'000;
  std::shared_ptr<grpc::ChannelCredentials> credentials;
  // Each may be empty.
  std::string server_name;
  std::string authorization;
  std::string shared_memory;
};

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_SETTINGS_H_
