#include "server/contexts/s3/client.h"

#include <algorithm>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/contexts/s3/failure.h"

namespace attnd::contexts::s3 {

absl::StatusOr<std::unique_ptr<Client>> Client::Create(const Settings& settings,
                                                       absl::Duration timeout) {
  ABSL_ASSIGN_OR_RETURN(auto store,
                        HttpClient::Create(settings.endpoint, settings.ca_bundle, timeout));
  std::unique_ptr<HttpClient> sts;
  if (settings.keys.key_id.empty()) {
    ABSL_ASSIGN_OR_RETURN(
        sts, HttpClient::Create(settings.web_identity.sts, settings.ca_bundle, timeout));
  }
  return std::make_unique<Client>(settings, timeout, std::move(store), std::move(sts));
}

Client::Client(const Settings& settings, absl::Duration timeout, std::unique_ptr<HttpClient> store,
               std::unique_ptr<HttpClient> sts)
    : region_(settings.region),
      timeout_(timeout),
      store_(std::move(store)),
      credentials_(settings, std::move(sts)) {}

absl::StatusOr<HttpReply> Client::Send(const HttpRequest& request) {
  absl::StatusOr<HttpReply> reply = absl::UnavailableError("has stopped answering");
  if (!is_down_) {
    reply = AttemptWithRetries(request);
  } else if (!is_probing_.exchange(true)) {
    reply = Attempt(request);
    is_probing_ = false;
  }
  if (reply.ok()) return reply;
  return absl::Status(
      absl::IsAborted(reply.status()) ? absl::StatusCode::kUnavailable : reply.status().code(),
      absl::StrCat("the server's --data bucket ", reply.status().message()));
}

absl::StatusOr<HttpReply> Client::AttemptWithRetries(const HttpRequest& request) {
  // A store that answers others is only busy, or this connection was bad.
  constexpr int kTimeoutsIfBusy = 3;
  const Clock::time_point start = Clock::now();
  absl::InsecureBitGen random;
  for (absl::Duration pause = absl::Milliseconds(25);; pause = std::min(2 * pause, timeout_ / 5)) {
    absl::StatusOr<HttpReply> reply = Attempt(request);
    // After a conflict S3 has a put sent again, but a multipart upload begun again.
    const bool may_pass = absl::IsUnavailable(reply.status()) ||
                          (absl::IsAborted(reply.status()) && request.method != "POST");
    if (!may_pass) return reply;
    const Clock::time_point now = Clock::now();
    if (absl::FromChrono(now - std::max(start, last_answer_.load())) >= timeout_) is_down_ = true;
    if (is_down_ || absl::FromChrono(now - start) >= kTimeoutsIfBusy * timeout_) return reply;
    // At random, so that servers which were throttled together do not come back together.
    absl::SleepFor(pause * absl::Uniform(random, 0.0, 1.0));
  }
}

absl::StatusOr<HttpReply> Client::Attempt(const HttpRequest& request) {
  ABSL_ASSIGN_OR_RETURN(Credentials credentials, credentials_.Get());
  const Signer signer = {std::move(credentials), region_};
  absl::StatusOr<HttpReply> reply = store_->Send(request, &signer);
  // S3 answers 200 before it knows whether it can complete an upload.
  if (reply.ok() && request.method == "POST" && reply->status == 200 &&
      absl::StrContains(reply->body, "<Error>")) {
    reply->status = absl::StrContains(reply->body, "<Code>PreconditionFailed<") ? 412 : 500;
  }
  absl::Status status = reply.ok() ? FailureOf(*reply) : reply.status();
  if (absl::IsUnauthenticated(status)) {
    status = {credentials_.Forget(signer.credentials) ? absl::StatusCode::kUnavailable
                                                      : absl::StatusCode::kPermissionDenied,
              status.message()};
  }
  const bool is_answer = status.ok() || absl::IsNotFound(status) || absl::IsAlreadyExists(status) ||
                         absl::IsOutOfRange(status) || absl::IsAborted(status);
  ++(is_answer ? counts_.answered : counts_.failed);
  if (!absl::IsUnavailable(status)) {
    last_answer_ = Clock::now();
    is_down_ = false;
  }
  return status.ok() ? std::move(reply) : status;
}

}  // namespace attnd::contexts::s3
