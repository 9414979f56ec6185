#include "server/engine/admission.h"

#include <algorithm>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "server/base/errors.h"
#include "server/base/spin_then_lock.h"

namespace attnd::engine {
namespace {

// A connection holds little while it is within one such part of a limit.
constexpr int64_t kLittleParts = 64;

template <typename... Parts>
absl::Status Full(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts..., "; try again later"));
}

int64_t ThreeQuarters(int64_t limit) { return limit - limit / 4; }

}  // namespace

Admission::Ticket::~Ticket() {
  const auto lock = SpinThenLock(admission_->mutex_);
  admission_->Count(claim_, -1, quota());
  if (--admission_->tickets_ == 0) admission_->empty_.notify_all();
}

void Admission::Ticket::LeaveQueue() {
  if (claim_.places == 0) return;
  const auto lock = SpinThenLock(admission_->mutex_);
  admission_->Count({.places = std::exchange(claim_.places, 0),
                     .microseconds = std::exchange(claim_.microseconds, 0)},
                    -1, quota());
}

absl::Status Admission::Ticket::Resize(int64_t bytes) {
  const std::scoped_lock lock(admission_->mutex_);
  admission_->Count({.bytes = claim_.bytes}, -1, quota());
  absl::Status status;
  if (bytes > claim_.bytes) {
    status = admission_->CheckRoom({.bytes = bytes});
    status.Update(admission_->CheckQuota({.bytes = bytes}, quota_ ? quota_->held : Claim()));
  }
  if (status.ok()) claim_.bytes = bytes;
  admission_->Count({.bytes = claim_.bytes}, 1, quota());
  return status;
}

absl::Status Admission::SetArriving(ConnectionQuota& quota, Arriving arriving,
                                    int64_t max_message_bytes) {
  const auto lock = SpinThenLock(mutex_);
  const int64_t limit = limits_.in_flight_bytes;
  const int64_t taken = taken_.bytes + arriving_.doubtful;
  const int64_t more = arriving.bytes - quota.arriving.bytes;
  const bool exempt = limit < 2 * max_message_bytes && arriving_.bytes + more <= max_message_bytes;
  const bool holds_little = quota.held.bytes + arriving.bytes <= limit / kLittleParts;
  if (more > 0 && !exempt && taken + more > (holds_little ? limit : ThreeQuarters(limit))) {
    return Full("this connection has sent ", arriving.bytes, " bytes of unfinished messages, and ",
                "requests hold ", taken, " of the limit of ", limit, " (--max-in-flight-bytes)",
                holds_little ? "" : ", whose last quarter is kept for others");
  }
  const int64_t more_doubtful = arriving.doubtful - quota.arriving.doubtful;
  quota.arriving = arriving;
  arriving_ = {arriving_.bytes + more, arriving_.doubtful + more_doubtful};
  taken_.bytes += more - more_doubtful;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Admission::Ticket>> Admission::Admit(
    const Claim& claim, std::shared_ptr<ConnectionQuota> quota) {
  if (claim.bytes > limits_.in_flight_bytes) {
    return Invalid("the request and its reply take ", claim.bytes, " bytes, past the limit of ",
                   limits_.in_flight_bytes, " for all requests together (--max-in-flight-bytes)");
  }
  const auto lock = SpinThenLock(mutex_);
  ABSL_RETURN_IF_ERROR(refusal_);
  ABSL_RETURN_IF_ERROR(CheckRoom(claim));
  ABSL_RETURN_IF_ERROR(CheckQuota(claim, quota != nullptr ? quota->held : Claim()));
  ++tickets_;
  Count(claim, 1, quota.get());
  return absl::WrapUnique(new Ticket(*this, claim, std::move(quota)));
}

absl::Status Admission::CheckRoom(const Claim& claim) const {
  if (taken_.places + claim.places > limits_.queued_requests) {
    return Full("the queue is at its limit of ", limits_.queued_requests,
                " requests (--max-queued-requests)");
  }
  if (claim.bytes > limits_.in_flight_bytes - taken_.bytes) {
    return Full("the request and its reply take ", claim.bytes, " bytes, and others hold ",
                taken_.bytes, " of the limit of ", limits_.in_flight_bytes,
                " (--max-in-flight-bytes)");
  }
  return absl::OkStatus();
}

absl::Status Admission::CheckQuota(const Claim& claim, const Claim& held) const {
  const auto is_greedy = [&](int64_t Claim::* amount, int64_t limit, int64_t open_to_all) {
    return claim.*amount > 0 && held.*amount > 0 &&
           held.*amount + claim.*amount > limit / kLittleParts &&
           taken_.*amount + claim.*amount > open_to_all;
  };
  if (is_greedy(&Claim::places, limits_.queued_requests, ThreeQuarters(limits_.queued_requests))) {
    return Full("this connection has ", held.places, " requests waiting, and the last quarter of ",
                "the queue's ", limits_.queued_requests,
                " places (--max-queued-requests) is kept for others");
  }
  if (is_greedy(&Claim::bytes, limits_.in_flight_bytes, ThreeQuarters(limits_.in_flight_bytes))) {
    return Full("this connection holds ", held.bytes, " bytes, and the last quarter of the limit ",
                "of ", limits_.in_flight_bytes, " (--max-in-flight-bytes) is kept for others");
  }
  // One long request may be past this limit by itself, and must not shut everyone else out.
  const auto microseconds = static_cast<int64_t>(std::min(limits_.queue_seconds, 1e9) * 1e6);
  if (is_greedy(&Claim::microseconds, microseconds, microseconds)) {
    return Full("an estimated ", static_cast<double>(taken_.microseconds) / 1e6,
                " s of arithmetic is waiting, some of it this connection's, and the limit is ",
                limits_.queue_seconds, " s (--max-queue-seconds)");
  }
  return absl::OkStatus();
}

void Admission::Count(const Claim& claim, int sign, ConnectionQuota* quota) {
  const auto add_to = [&](Claim& sum) {
    sum.bytes += sign * claim.bytes;
    sum.places += sign * claim.places;
    sum.microseconds += sign * claim.microseconds;
  };
  add_to(taken_);
  if (quota != nullptr) add_to(quota->held);
}

void Admission::Close(const absl::Status& refusal) {
  const std::scoped_lock lock(mutex_);
  refusal_.Update(refusal);
}

bool Admission::WaitUntilEmpty(absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  return empty_.wait_until(lock, absl::ToChronoTime(absl::Now() + timeout),
                           [&] { return tickets_ == 0; });
}

Claim Admission::taken() const {
  const std::scoped_lock lock(mutex_);
  return {taken_.bytes + arriving_.doubtful, taken_.places, taken_.microseconds};
}

}  // namespace attnd::engine
