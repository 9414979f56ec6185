#include "client/cpp/call_context.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpcpp/alarm.h"
#include "grpcpp/client_context.h"

namespace attnd {
namespace client_internal {

// gRPC reads a deadline before 1970 as no deadline.
CallContext::CallContext(const CallOptions& options, int attempts)
    : deadline_(absl::Now() + std::max(options.timeout, absl::ZeroDuration())),
      record_(options.record),
      backoff_(attempts) {
  if (record_ != nullptr) *record_ = {};
}

absl::Status CallContext::Check() {
  if (absl::Now() >= deadline_) Expire();
  const std::scoped_lock lock(mutex_);
  return interruption_;
}

grpc::ClientContext& CallContext::NewRpc() {
  const auto rpc = std::make_shared<grpc::ClientContext>();
  rpc->set_deadline(absl::ToChronoTime(deadline_));
  Attach(rpc);
  return *rpc;
}

void CallContext::Attach(const std::shared_ptr<grpc::ClientContext>& rpc) {
  std::unique_lock lock(mutex_);
  const auto previous = std::exchange(rpc_, rpc);
  const bool interrupted = !interruption_.ok();
  lock.unlock();
  if (interrupted) rpc->TryCancel();
}

absl::Status CallContext::Detach() {
  const std::scoped_lock lock(mutex_);
  rpc_ = nullptr;
  return interruption_;
}

void CallContext::Interrupt(const absl::Status& reason) {
  std::unique_lock lock(mutex_);
  interruption_.Update(reason);
  const std::shared_ptr<grpc::ClientContext> rpc = rpc_;
  const std::shared_ptr<grpc::Alarm> pause = std::exchange(pause_, {}).lock();
  lock.unlock();
  if (rpc != nullptr) rpc->TryCancel();
  if (pause != nullptr) pause->Cancel();
}

void CallContext::NoteRequestId(const std::string& id) const {
  if (record_ != nullptr) record_->request_id = id;
}

absl::Status CallContext::Outcome(const grpc::Status& status) {
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  const std::string message = status.error_message();
  // A server that stops cancels what is left, and a proxy whose server has died resets the stream.
  // Only gRPC's wording distinguishes that from the server's own INTERNAL, which is not to be
  // retried.
  const bool cut =
      code == absl::StatusCode::kCancelled ||
      ((code == absl::StatusCode::kInternal || code == absl::StatusCode::kUnknown) &&
       (absl::StrContains(message, "RST_STREAM") || absl::StrContains(message, "Stream removed")));
  // The server ends each of its own messages with " [request ID]".
  const bool own = message.ends_with(']') && absl::StrContains(message, " [request ");
  source_ = own ? Source::kServer : Source::kForeign;
  if (cut) source_ = Source::kNone;
  if (!cut) return {code, message};
  absl::Status failure = Check();
  failure.Update(absl::UnavailableError(absl::StrCat("the call was cut off: ", message)));
  return failure;
}

bool CallContext::RetryLater(const absl::Status& status, Finish resume) {
  if (status.ok()) return false;
  const std::scoped_lock lock(mutex_);
  const std::optional<absl::Duration> pause = backoff_.NextPause(status, deadline_ - absl::Now());
  if (!pause) return false;
  if (absl::IsUnavailable(status)) wants_healthy_ = !wants_healthy_;
  pause_ = RunAfter(interruption_.ok() ? *pause : absl::ZeroDuration(),
                    [self = shared_from_this(), resume = std::move(resume)] {
                      absl::Status ready = self->Check();
                      if (ready.ok() && self->record_ != nullptr) ++self->record_->retries;
                      resume(std::move(ready));
                    });
  return true;
}

std::weak_ptr<grpc::Alarm> RunAfter(absl::Duration delay, std::function<void()> task) {
  const auto alarm = std::make_shared<grpc::Alarm>();
  // An alarm is cancelled when it is destroyed, so this one owns itself until it has fired.
  alarm->Set(absl::ToChronoTime(absl::Now() + delay),
             [self = alarm, task = std::move(task)](bool /*fired*/) mutable {
               std::exchange(task, nullptr)();
               self.reset();
             });
  return alarm;
}

}  // namespace client_internal

void CallHandle::Cancel() const {
  if (const auto context = context_.lock()) context->Cancel();
}

}  // namespace attnd
