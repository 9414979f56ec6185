#ifndef ATTND_SERVER_CONTEXTS_S3_CLIENT_H_
#define ATTND_SERVER_CONTEXTS_S3_CLIENT_H_

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/contexts/object_store.h"
#include "server/contexts/s3/credentials.h"
#include "server/contexts/s3/http.h"
#include "server/contexts/s3/settings.h"

namespace attnd::contexts::s3 {

// Signs requests to a bucket, and repeats those that may yet work. Thread-safe.
class Client {
 public:
  static absl::StatusOr<std::unique_ptr<Client>> Create(const Settings& settings,
                                                        absl::Duration timeout);
  Client(const Settings& settings, absl::Duration timeout, std::unique_ptr<HttpClient> store,
         std::unique_ptr<HttpClient> sts);

  // The errors are FailureOf's, but never ABORTED or UNAUTHENTICATED. A request whose reply was
  // lost may take effect and then fail its own condition, and after UNAVAILABLE it may yet take
  // effect.
  absl::StatusOr<HttpReply> Send(const HttpRequest& request);

  const RequestCounts& counts() const { return counts_; }

 private:
  using Clock = std::chrono::steady_clock;

  absl::StatusOr<HttpReply> Attempt(const HttpRequest& request);
  absl::StatusOr<HttpReply> AttemptWithRetries(const HttpRequest& request);

  const std::string region_;
  const absl::Duration timeout_;
  const std::unique_ptr<HttpClient> store_;
  CredentialSource credentials_;
  RequestCounts counts_;
  std::atomic<Clock::time_point> last_answer_;
  // Whether no request has got an answer for the time-out, though one was tried. Calls then take
  // turns at a single attempt, so that none waits behind a queue of others' time-outs.
  std::atomic<bool> is_down_ = false;
  std::atomic<bool> is_probing_ = false;
};

}  // namespace attnd::contexts::s3

#endif  // ATTND_SERVER_CONTEXTS_S3_CLIENT_H_
