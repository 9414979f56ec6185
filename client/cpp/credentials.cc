#include "client/cpp/credentials.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "grpcpp/security/credentials.h"

namespace attnd::client_internal {
namespace {

constexpr std::streamsize kMaxFileBytes = 1 << 20;
// gRPC starts to refuse calls at 8 KiB of metadata.
constexpr size_t kMaxTokenBytes = 4096;

std::string Named(std::string_view role, const std::string& path) {
  return absl::StrCat("the ", role, " file \"", absl::CHexEscape(path), "\"");
}

// ASCII, however an editor or PowerShell has saved it.
absl::StatusOr<std::string> ReadText(const std::string& name, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxFileBytes + 1, '\0');
  if (file) text.resize(file.read(text.data(), std::ssize(text)).gcount());
  if (!file.is_open() || file.bad()) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " cannot be read: ", std::strerror(errno)));
  }
  if (std::ssize(text) > kMaxFileBytes) return absl::InvalidArgumentError(name + " is over 1 MiB");
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    std::erase(text, '\0');
    return text.substr(2);
  }
  return std::string(absl::StripPrefix(text, "\xef\xbb\xbf"));
}

absl::StatusOr<std::string> Bearer(const std::string& name, std::string_view text) {
  const std::string_view token = absl::StripAsciiWhitespace(text);
  if (token.empty() || token.size() > kMaxTokenBytes ||
      !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError(absl::StrCat(name, " must be one word of 1 to ",
                                                   kMaxTokenBytes, " printable ASCII characters"));
  }
  return absl::StrCat("Bearer ", token);
}

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// The first of its kind in `pem`, or null. It never asks for a passphrase.
template <typename T>
Owned<T> Parse(const std::string& pem, T* (*read)(BIO*, T**, pem_password_cb*, void*),
               void (*release)(T*)) {
  const Owned<BIO> source(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free_all);
  T* parsed = read(source.get(), nullptr, [](char*, int, int, void*) { return -1; }, nullptr);
  ERR_clear_error();
  return {parsed, release};
}

absl::StatusOr<Owned<X509>> ReadCertificate(std::string_view role, const std::string& path,
                                            std::string& pem) {
  const std::string name = Named(role, path);
  ABSL_ASSIGN_OR_RETURN(pem, ReadText(name, path));
  if (Owned<X509> first = Parse(pem, PEM_read_bio_X509, X509_free)) return first;
  return absl::InvalidArgumentError(name + " holds no CERTIFICATE in PEM form");
}

absl::Status ReadIdentity(const TlsOptions& tls, grpc::SslCredentialsOptions& pem) {
  if (tls.cert_file.empty() || tls.key_file.empty()) {
    return absl::InvalidArgumentError("mutual TLS needs both a certificate file and a key file");
  }
  ABSL_ASSIGN_OR_RETURN(const Owned<X509> certificate,
                        ReadCertificate("certificate", tls.cert_file, pem.pem_cert_chain));
  const std::string name = Named("key", tls.key_file);
  ABSL_ASSIGN_OR_RETURN(pem.pem_private_key, ReadText(name, tls.key_file));
  const Owned<EVP_PKEY> key = Parse(pem.pem_private_key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (key == nullptr) {
    return absl::InvalidArgumentError(name + (absl::StrContains(pem.pem_private_key, "ENCRYPTED")
                                                  ? " has a passphrase, which gRPC cannot take"
                                                  : " holds no PRIVATE KEY in PEM form"));
  }
  if (X509_check_private_key(certificate.get(), key.get()) == 1) return absl::OkStatus();
  ERR_clear_error();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " does not belong to ", Named("certificate", tls.cert_file)));
}

}  // namespace

absl::StatusOr<std::string> Authorization(std::string_view token) {
  return token.empty() ? "" : Bearer("the token", token);
}

absl::StatusOr<std::string> AuthorizationFromFile(const std::string& path) {
  const std::string name = Named("token", path);
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadText(name, path));
  return Bearer(name, text);
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ChannelCredentials(
    const TlsOptions& tls) {
  if (!tls.enabled) return grpc::InsecureChannelCredentials();
  // Given files that it cannot use, gRPC only logs, and leaves calls waiting to connect.
  grpc::SslCredentialsOptions pem;
  if (!tls.ca_file.empty()) {
    ABSL_RETURN_IF_ERROR(ReadCertificate("CA", tls.ca_file, pem.pem_root_certs).status());
  }
  if (!tls.cert_file.empty() || !tls.key_file.empty()) {
    ABSL_RETURN_IF_ERROR(ReadIdentity(tls, pem));
  }
  return grpc::SslCredentials(pem);
}

}  // namespace attnd::client_internal
