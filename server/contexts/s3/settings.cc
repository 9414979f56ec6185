#include "server/contexts/s3/settings.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "server/base/errors.h"

namespace attnd::contexts::s3 {
namespace {

using Variable = absl::FunctionRef<std::string(const char* name)>;

// Such a word means the same in a host's name, a path and XML.
bool IsPlain(std::string_view word, std::string_view others = "-_.") {
  return !word.empty() && word != "." && word != ".." && std::ranges::all_of(word, [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(others, c);
  });
}

bool IsPlainPath(std::string_view path) {
  const std::vector<std::string_view> parts = absl::StrSplit(path, '/');
  return std::ranges::all_of(parts, [](std::string_view part) { return IsPlain(part); });
}

std::optional<Endpoint> ParseEndpoint(std::string_view url) {
  Endpoint endpoint;
  endpoint.tls = absl::ConsumePrefix(&url, "https://");
  if (!endpoint.tls && !absl::ConsumePrefix(&url, "http://")) return std::nullopt;
  absl::ConsumeSuffix(&url, "/");
  std::string_view host = url.substr(0, url.find('/'));
  endpoint.authority = host;
  endpoint.path = url.substr(host.size());
  if (!endpoint.path.empty() && !IsPlainPath(endpoint.path.substr(1))) return std::nullopt;

  endpoint.port = endpoint.tls ? 443 : 80;
  if (const size_t colon = host.rfind(':');
      colon != std::string_view::npos && !host.ends_with(']')) {
    const std::string_view port = host.substr(colon + 1);
    if (!IsPlain(port, "") || !absl::SimpleAtoi(port, &endpoint.port) || endpoint.port == 0 ||
        endpoint.port > UINT16_MAX) {
      return std::nullopt;
    }
    host = host.substr(0, colon);
  }
  const bool is_ipv6 = host.starts_with('[') && host.ends_with(']');
  endpoint.host = is_ipv6 ? host.substr(1, host.size() - 2) : host;
  return IsPlain(endpoint.host, is_ipv6 ? ":." : "-_.") ? std::optional(endpoint) : std::nullopt;
}

// Unset if neither the service's own variable nor the general one is.
absl::StatusOr<std::optional<Endpoint>> NamedEndpoint(Variable variable, const char* own) {
  for (const char* name : {own, "AWS_ENDPOINT_URL"}) {
    const std::string url = variable(name);
    if (url.empty()) continue;
    if (std::optional<Endpoint> endpoint = ParseEndpoint(url)) return endpoint;
    return Invalid(name, " must be http://HOST[:PORT] or https://HOST[:PORT], with no password");
  }
  return std::nullopt;
}

absl::StatusOr<Endpoint> AmazonsEndpoint(std::string_view service, std::string_view region) {
  if (region.empty()) {
    return Invalid(
        "--data s3:// needs AWS_REGION or, for a store that is not Amazon's, AWS_ENDPOINT_URL");
  }
  const std::string host =
      absl::StrCat(service, ".", region, ".amazonaws.com", region.starts_with("cn-") ? ".cn" : "");
  return Endpoint{.tls = true, .host = host, .port = 443, .authority = host};
}

absl::Status ReadCredentials(Variable variable, std::string_view region, Settings& settings) {
  Credentials& keys = settings.keys;
  keys = {variable("AWS_ACCESS_KEY_ID"), variable("AWS_SECRET_ACCESS_KEY"),
          variable("AWS_SESSION_TOKEN")};
  if (keys.key_id.empty() != keys.secret.empty()) {
    return Invalid("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY must be set together");
  }
  if (!std::ranges::all_of(keys.key_id + keys.session_token, absl::ascii_isgraph)) {
    return Invalid("AWS_ACCESS_KEY_ID or AWS_SESSION_TOKEN has a space or a line break in it");
  }
  if (!keys.key_id.empty()) return absl::OkStatus();

  WebIdentity& identity = settings.web_identity;
  identity = {variable("AWS_WEB_IDENTITY_TOKEN_FILE"), variable("AWS_ROLE_ARN"),
              variable("AWS_ROLE_SESSION_NAME")};
  if (identity.token_file.empty() || identity.role.empty()) {
    return Invalid(
        "--data s3:// needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
        "AWS_WEB_IDENTITY_TOKEN_FILE and AWS_ROLE_ARN; attnd looks for credentials nowhere else");
  }
  if (identity.session_name.empty()) identity.session_name = "attnd";
  ABSL_ASSIGN_OR_RETURN(const auto sts, NamedEndpoint(variable, "AWS_ENDPOINT_URL_STS"));
  ABSL_ASSIGN_OR_RETURN(identity.sts, sts ? *sts : AmazonsEndpoint("sts", region));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Settings> ReadSettings(std::string_view data, Variable variable) {
  // S3's keys have at most 1,024 bytes.
  constexpr size_t kMaxPathBytes = 900;
  absl::ConsumePrefix(&data, kScheme);
  absl::ConsumeSuffix(&data, "/");
  if (!IsPlainPath(data) || data.size() > kMaxPathBytes) {
    return Invalid("--data must be s3://BUCKET or s3://BUCKET/PREFIX, in at most ", kMaxPathBytes,
                   " letters, digits and \"-_./\"");
  }
  Settings settings;
  settings.bucket = data.substr(0, data.find('/'));
  settings.prefix = absl::StrCat(data, "/").substr(settings.bucket.size() + 1);
  settings.ca_bundle = variable("AWS_CA_BUNDLE");

  std::string region = variable("AWS_REGION");
  if (region.empty()) region = variable("AWS_DEFAULT_REGION");
  if (!region.empty() && !IsPlain(region, "-_")) return Invalid("AWS_REGION is no region's name");
  settings.region = region.empty() ? "us-east-1" : region;

  ABSL_ASSIGN_OR_RETURN(const auto named, NamedEndpoint(variable, "AWS_ENDPOINT_URL_S3"));
  // Amazon's certificates cover one more label only.
  const bool in_path = named || absl::StrContains(settings.bucket, '.');
  ABSL_ASSIGN_OR_RETURN(
      settings.endpoint,
      named ? *named : AmazonsEndpoint(in_path ? "s3" : settings.bucket + ".s3", region));
  if (in_path) absl::StrAppend(&settings.endpoint.path, "/", settings.bucket);
  ABSL_RETURN_IF_ERROR(ReadCredentials(variable, region, settings));
  return settings;
}

}  // namespace attnd::contexts::s3
