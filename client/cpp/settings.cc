#include "client/cpp/settings.h"

#include <algorithm>
#include <cstdlib>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace attnd::client_internal {
namespace {

constexpr int kDefaultAttempts = 12;

// Empty if it is unset.
std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

absl::Status Refusal(std::string_view name, std::string_view value, std::string_view need) {
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is \"", absl::CHexEscape(value), "\", but must be ", need));
}

absl::StatusOr<TlsOptions> ChooseTls(const ClientOptions& options) {
  if (options.tls) return *options.tls;
  TlsOptions tls = {.ca_file = Variable("ATTND_CLIENT_TLS_CA"),
                    .cert_file = Variable("ATTND_CLIENT_TLS_CERT"),
                    .key_file = Variable("ATTND_CLIENT_TLS_KEY"),
                    .server_name = Variable("ATTND_CLIENT_TLS_SERVER_NAME")};
  const std::string wanted = Variable("ATTND_CLIENT_TLS");
  if (wanted.empty()) {
    tls.enabled = !absl::StrCat(tls.ca_file, tls.cert_file, tls.key_file, tls.server_name).empty();
  } else if (wanted == "0" || wanted == "1") {
    tls.enabled = wanted == "1";
  } else {
    return Refusal("ATTND_CLIENT_TLS", wanted, "0 or 1");
  }
  return tls;
}

absl::StatusOr<std::string> ChooseAuthorization(const ClientOptions& options) {
  const bool given = options.token || !options.token_file.empty();
  const std::string token = given ? options.token.value_or("") : Variable("ATTND_CLIENT_TOKEN");
  const std::string file = given ? options.token_file : Variable("ATTND_CLIENT_TOKEN_FILE");
  if (file.empty()) return Authorization(token);
  if (token.empty()) return AuthorizationFromFile(file);
  return absl::InvalidArgumentError("there is both a token and a token file; give one of them");
}

absl::StatusOr<int> ChooseAttempts(const ClientOptions& options) {
  const char* name = options.attempts ? "attempts" : "ATTND_CLIENT_ATTEMPTS";
  const std::string text = options.attempts ? absl::StrCat(*options.attempts) : Variable(name);
  if (text.empty()) return kDefaultAttempts;
  if (int attempts = 0; absl::SimpleAtoi(text, &attempts) && attempts >= 1) return attempts;
  return Refusal(name, text, "a whole number from 1");
}

absl::Status Complete(const ClientOptions& options, Settings& settings) {
  if (settings.address.empty()) settings.address = Variable("ATTND_ADDRESS");
  if (settings.address.empty()) settings.address = "127.0.0.1:50051";
  ABSL_ASSIGN_OR_RETURN(settings.destination, ParseAddress(settings.address));
  settings.shared_memory = options.shared_memory.value_or(Variable("ATTND_CLIENT_SHARED_MEMORY"));
  ABSL_ASSIGN_OR_RETURN(settings.attempts, ChooseAttempts(options));
  ABSL_ASSIGN_OR_RETURN(settings.authorization, ChooseAuthorization(options));
  ABSL_ASSIGN_OR_RETURN(const TlsOptions tls, ChooseTls(options));
  ABSL_ASSIGN_OR_RETURN(settings.credentials, ChannelCredentials(tls));
  if (tls.enabled) settings.server_name = tls.server_name;
  if (!std::ranges::all_of(settings.server_name, absl::ascii_isgraph)) {
    return Refusal("the server name", settings.server_name, "a host's name or address");
  }
  return absl::OkStatus();
}

}  // namespace

Settings::Settings(const ClientOptions& options)
    : address(options.address), connections(std::clamp(options.connections, 1, 256)) {
  status = Complete(options, *this);
}

}  // namespace attnd::client_internal
