#include "server/rpc/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <cstring>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/string_view.h"
#include "grpcpp/security/tls_certificate_provider.h"
#include "grpcpp/security/tls_credentials_options.h"
#include "server/base/errors.h"

namespace attnd::rpc {
namespace {

constexpr unsigned kReloadSeconds = 1;

absl::Status Unusable(std::string_view flag, const std::string& path, std::string_view needed) {
  const auto error = ERR_peek_error();
  const char* reason = ERR_SYSTEM_ERROR(error) ? std::strerror(ERR_GET_REASON(error))
                                               : ERR_reason_error_string(error);
  ERR_clear_error();
  return Invalid(flag, " \"", absl::CEscape(path), "\" must be a PEM file of ", needed, " (",
                 absl::NullSafeStringView(reason), ")");
}

// gRPC would start with bad files, and fail each handshake.
absl::Status CheckFiles(const TlsFiles& files) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_server_method()),
                                                                  SSL_CTX_free);
  // Or an encrypted key would ask for its password on the terminal.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return -1; });
  if (SSL_CTX_use_certificate_chain_file(context.get(), files.cert.c_str()) != 1) {
    return Unusable("--tls-cert", files.cert, "the server's certificate and its chain");
  }
  if (SSL_CTX_use_PrivateKey_file(context.get(), files.key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1) {
    return Unusable("--tls-key", files.key, "the unencrypted key of --tls-cert");
  }
  if (!files.client_ca.empty() &&
      SSL_CTX_load_verify_file(context.get(), files.client_ca.c_str()) != 1) {
    return Unusable("--tls-client-ca", files.client_ca, "certificates");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(const TlsFiles& files) {
  using grpc::experimental::FileWatcherCertificateProvider;
  using grpc::experimental::TlsServerCredentialsOptions;
  if (files.cert.empty() && files.key.empty() && files.client_ca.empty()) {
    return grpc::InsecureServerCredentials();
  }
  if (files.cert.empty() || files.key.empty()) {
    return Invalid("TLS needs both --tls-cert and --tls-key");
  }
  ABSL_RETURN_IF_ERROR(CheckFiles(files));
  const auto provider = std::make_shared<FileWatcherCertificateProvider>(
      files.key, files.cert, files.client_ca, kReloadSeconds);
  absl::StatusOr<TlsServerCredentialsOptions> options =
      TlsServerCredentialsOptions::Create(provider);
  ABSL_RETURN_IF_ERROR(options.status());
  if (!files.client_ca.empty()) {
    options->set_root_certificate_provider(provider);
    options->set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(*options);
}

}  // namespace attnd::rpc
