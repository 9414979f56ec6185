#include "server/engine/admission.h"

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/engine/errors.h"

namespace attnd::engine {

Admission::Ticket::~Ticket() {
  LeaveQueue();
  const std::scoped_lock lock(admission_->mutex_);
  admission_->bytes_ -= bytes_;
  if (--admission_->tickets_ == 0) admission_->empty_.notify_all();
}

void Admission::Ticket::LeaveQueue() {
  const std::scoped_lock lock(admission_->mutex_);
  if (waiting_) --admission_->waiting_;
  waiting_ = false;
}

absl::StatusOr<std::unique_ptr<Admission::Ticket>> Admission::Admit(int64_t bytes) {
  if (bytes > limits_.in_flight_bytes) {
    return Invalid("the request and its reply take ", bytes, " bytes, past the limit of ",
                   limits_.in_flight_bytes, " for all requests together (--max-in-flight-bytes)");
  }
  const std::scoped_lock lock(mutex_);
  if (closed_) return absl::UnavailableError("the server is stopping");
  if (waiting_ >= limits_.queued_requests) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue is at its limit of ", limits_.queued_requests,
                     " requests (--max-queued-requests); try again later"));
  }
  if (bytes > limits_.in_flight_bytes - bytes_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the request and its reply take ", bytes, " bytes, and others hold ", bytes_,
        " of the limit of ", limits_.in_flight_bytes, " (--max-in-flight-bytes); try again later"));
  }
  ++tickets_;
  ++waiting_;
  bytes_ += bytes;
  return absl::WrapUnique(new Ticket(*this, bytes));
}

void Admission::Close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
}

bool Admission::WaitUntilEmpty(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  return empty_.wait_until(lock, absl::ToChronoTime(absl::Now() + timeout),
                           [&] { return tickets_ == 0; });
}

int64_t Admission::in_flight_bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

}  // namespace attnd::engine
