#ifndef ATTND_SERVER_CONTEXTS_S3_CREDENTIALS_H_
#define ATTND_SERVER_CONTEXTS_S3_CREDENTIALS_H_

#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/contexts/s3/http.h"
#include "server/contexts/s3/settings.h"

namespace attnd::contexts::s3 {

// The keys in the settings, or else those that STS gives for a web identity's token. Thread-safe.
class CredentialSource {
 public:
  // `sts` is null if there are keys.
  CredentialSource(const Settings& settings, std::unique_ptr<HttpClient> sts)
      : identity_(settings.web_identity), sts_(std::move(sts)), current_(settings.keys) {}

  absl::StatusOr<Credentials> Get();
  // After the store has called those expired. False if no others can be had.
  bool Forget(const Credentials& expired);

 private:
  absl::Status AssumeRole();

  const WebIdentity identity_;
  const std::unique_ptr<HttpClient> sts_;
  std::mutex mutex_;
  Credentials current_;
  absl::Time renew_at_ = absl::InfinitePast();
  absl::Time expires_at_ = absl::InfinitePast();
};

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_CREDENTIALS_H_
