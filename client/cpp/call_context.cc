#include "client/cpp/call_context.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "grpcpp/alarm.h"
#include "grpcpp/client_context.h"

namespace attnd {
namespace client_internal {

// gRPC reads a deadline before 1970 as no deadline.
CallContext::CallContext(const CallOptions& options)
    : deadline_(absl::Now() + std::max(options.timeout, absl::ZeroDuration())) {}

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
  lock.unlock();
  if (rpc != nullptr) rpc->TryCancel();
}

absl::Status ToStatus(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

void RunAfter(absl::Duration delay, std::function<void()> task) {
  const auto alarm = std::make_shared<grpc::Alarm>();
  // An alarm is cancelled when it is destroyed, so this one owns itself until it has rung.
  alarm->Set(absl::ToChronoTime(absl::Now() + delay),
             [self = alarm, task = std::move(task)](bool /*rang*/) mutable {
               std::exchange(task, nullptr)();
               self.reset();
             });
}

}  // namespace client_internal

void CallHandle::Cancel() const {
  if (const auto context = context_.lock()) context->Cancel();
}

}  // namespace attnd
