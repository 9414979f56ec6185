#include "server/contexts/s3/credentials.h"

#include <algorithm>
#include <fstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/contexts/s3/failure.h"
#include "server/contexts/s3/xml.h"

namespace attnd::contexts::s3 {

absl::StatusOr<Credentials> CredentialSource::Get() {
  const std::scoped_lock lock(mutex_);
  if (sts_ == nullptr || absl::Now() < renew_at_) return current_;
  const absl::Status renewed = AssumeRole();
  // Those in hand still serve if that failed.
  const absl::Duration left = expires_at_ - absl::Now();
  renew_at_ = absl::Now() + std::max(left / 2, absl::ZeroDuration());
  if (renewed.ok() || left > absl::ZeroDuration()) return current_;
  return absl::Status(
      absl::IsUnavailable(renewed) ? renewed.code() : absl::StatusCode::kFailedPrecondition,
      absl::StrCat("needs credentials, but ", renewed.message()));
}

bool CredentialSource::Forget(const Credentials& expired) {
  const std::scoped_lock lock(mutex_);
  if (expired.session_token == current_.session_token) {
    renew_at_ = expires_at_ = absl::InfinitePast();
  }
  return sts_ != nullptr;
}

absl::Status CredentialSource::AssumeRole() {
  // Kubernetes replaces the file before the token in it expires.
  std::string token;
  if (!(std::ifstream(identity_.token_file) >> token)) {
    return absl::FailedPreconditionError("no token can be read from AWS_WEB_IDENTITY_TOKEN_FILE");
  }
  const std::string form = EncodeFields({{"Action", "AssumeRoleWithWebIdentity"},
                                         {"Version", "2011-06-15"},
                                         {"RoleArn", identity_.role},
                                         {"RoleSessionName", identity_.session_name},
                                         {"WebIdentityToken", token}});
  const absl::StatusOr<HttpReply> reply =
      sts_->Send({.method = "POST",
                  .path = "/",
                  .headers = {{"Content-Type", "application/x-www-form-urlencoded"}},
                  .body = std::as_bytes(std::span(form))});
  if (const absl::Status failure = reply.ok() ? FailureOf(*reply) : reply.status(); !failure.ok()) {
    return {failure.code(), absl::StrCat("STS ", failure.message())};
  }
  constexpr std::string_view kResult = "AssumeRoleWithWebIdentityResult";
  const Xml root = Xml::Parse(reply->body, {kResult, "Credentials"}).value_or(Xml());
  const Xml& given = root[kResult]["Credentials"];
  const Credentials fresh = {given["AccessKeyId"].text, given["SecretAccessKey"].text,
                             given["SessionToken"].text};
  absl::Time expiry;
  if (fresh.key_id.empty() || fresh.secret.empty() ||
      !absl::ParseTime(absl::RFC3339_full, given["Expiration"].text, &expiry, nullptr)) {
    return absl::FailedPreconditionError("STS gave none");
  }
  current_ = fresh;
  expires_at_ = expiry;
  return absl::OkStatus();
}

}  // namespace attnd::contexts::s3
