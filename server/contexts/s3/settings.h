// What --data s3://BUCKET/PREFIX and the AWS_* variables say. No file or host is consulted.
#ifndef ATTND_SERVER_CONTEXTS_S3_SETTINGS_H_
#define ATTND_SERVER_CONTEXTS_S3_SETTINGS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace attnd::contexts::s3 {

inline constexpr std::string_view kScheme = "s3://";
// More than the pager, the saves and the index usually ask for together.
inline constexpr int kMaxConnections = 128;

struct Endpoint {
  bool tls = false;
  std::string host;
  uint32_t port = 0;
  // The Host header.
  std::string authority;
  // Empty, or starts and does not end with a slash.
  std::string path;
};

struct Credentials {
  std::string key_id;
  std::string secret;
  std::string session_token;
};

struct WebIdentity {
  std::string token_file;
  std::string role;
  std::string session_name;
  Endpoint sts;
};

struct Settings {
  std::string bucket;
  // Empty, or ends with a slash.
  std::string prefix;
  std::string region;
  // Of the bucket itself, whose name is in its host or its path.
  Endpoint endpoint;
  // Empty for the system's.
  std::string ca_bundle;
  // One of these two is set.
  Credentials keys;
  WebIdentity web_identity;
};

// `variable` gives an empty text for one that is unset. Errors quote no value, as a URL may hold a
// password.
absl::StatusOr<Settings> ReadSettings(std::string_view data,
                                      absl::FunctionRef<std::string(const char* name)> variable);

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_SETTINGS_H_
