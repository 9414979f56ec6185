#include "server/rpc/guard/connection.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "net/run_next.h"
#include "server/base/spin_then_lock.h"
#include "server/rpc/net/grpc_support.h"

namespace attnd::rpc {
namespace {

// Bytes are charged in whole units, so that pings, headers and decode steps need no shared lock.
constexpr int64_t kChargeUnit = 32 << 10;
// Fewer pending bytes than this are assumed to be framing.
constexpr int64_t kStalledBytes = 2 * kChargeUnit;
// An upload whose next MiB takes longer has paused.
constexpr absl::Duration kPauseTime = absl::Seconds(1);
// Even on a busy server, gRPC delivers a call this soon after its first bytes.
constexpr absl::Duration kClaimTime = absl::Milliseconds(500);
// A connection that runs out of room with more than this pending is crowded, for so long.
constexpr int64_t kCrowdBytes = 2 << 20;
constexpr absl::Duration kCrowdedTime = absl::Seconds(5);
// A refused call still sends its first window, so a caller that tries again at once would take as
// much of the network and the processors as one that is being served.
constexpr absl::Duration kBackOffTime = absl::Milliseconds(250);
// How long a peer goes on sending a call that has ended.
constexpr absl::Duration kDiscardTime = absl::Seconds(2);

// HTTP/2 adds 9 bytes to every 16 KiB and TLS up to 29, and each message brings a few small frames.
int64_t WithFraming(int64_t bytes) { return bytes + bytes / 256 + 128; }

}  // namespace

Connection::Connection(Socket socket, engine::Admission& admission, Metrics& metrics,
                       Timeouts timeouts)
    : socket_(std::move(socket)), metrics_(&metrics), timeouts_(timeouts), admission_(&admission) {}

void Connection::Add(OpenCall& call) {
  const auto lock = SpinThenLock(mutex_);
  calls_.insert(&call);
  call.number_ = ++last_number_;
  // Its first bytes are read just before gRPC delivers it.
  if (period_ == absl::ZeroDuration()) call.old_wait_ = 1;
}

void Connection::Remove(OpenCall& call) {
  const auto lock = SpinThenLock(mutex_);
  calls_.erase(&call);
  Assure(call, false);
  if (!calls_.empty()) return;
  quiet_ = absl::ZeroDuration();
  SetPending(0);
}

int64_t Connection::calls() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(calls_);
}

void Connection::CountRead(int64_t bytes) {
  const auto lock = SpinThenLock(mutex_);
  pending_ += bytes;
  if (discarding()) return;
  if (const absl::Status charged = Charge(); !charged.ok()) Refuse(charged);
}

absl::Duration Connection::TakeReadDelay() {
  return backs_off_.exchange(false) ? kBackOffTime : absl::ZeroDuration();
}

absl::Status Connection::BeginRequest(OpenCall& call, Wait wait) {
  const auto lock = SpinThenLock(mutex_);
  if (wait == Wait::kRequest && crowded_for_ > absl::ZeroDuration()) {
    // What refused calls have sent would else fill the budget.
    const int64_t receivers = std::ranges::count_if(
        calls_, [&](const OpenCall* other) { return other != &call && other->receives(); });
    pending_ = std::min(pending_, reserved_ + receivers * kMessageBytes);
    Assure(call, true);
    const bool fits = Charge().ok();
    Assure(call, fits);
    SetPending(pending_);
    call.refused_ = !fits;
    backs_off_ = std::ranges::all_of(calls_, [](const OpenCall* each) { return each->refused_; });
    if (!fits) {
      return absl::ResourceExhaustedError(
          "there is no room for another upload (--max-in-flight-bytes); try again later");
    }
  }
  call.Await(wait);
  return absl::OkStatus();
}

void Connection::CountMessage(OpenCall& call, int64_t bytes) {
  const auto lock = SpinThenLock(mutex_);
  if (call.wait() != Wait::kPayload) call.Await(Wait::kNothing);
  Assure(call, false);
  SetPending(std::max<int64_t>(0, pending_ - WithFraming(bytes)));
}

void Connection::NoteAbort() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(aborted_, true)) BeginPeriod();
}

bool Connection::StopWaiting(OpenCall& call) {
  const auto lock = SpinThenLock(mutex_);
  call.Await(Wait::kNothing);
  return !call.ended_;
}

void Connection::BeginUpload(OpenCall& call, engine::Admission::Ticket& ticket, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  call.upload_ = {.ticket = &ticket, .admitted_bytes = ticket.bytes()};
  Reserve(call, bytes);
  SetPending(pending_);
}

absl::Status Connection::CountChunk(OpenCall& call, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  OpenCall::Upload& upload = call.upload_;
  upload.received_bytes += bytes;
  Reserve(call, std::max<int64_t>(0, upload.reserved_bytes - bytes));
  return upload.paused ? upload.ticket->Resize(upload.received_bytes) : absl::OkStatus();
}

absl::Status Connection::EndUpload(OpenCall& call, bool complete) {
  const std::scoped_lock lock(mutex_);
  Reserve(call, 0);
  const OpenCall::Upload upload = std::exchange(call.upload_, {});
  return complete && upload.paused ? upload.ticket->Resize(upload.admitted_bytes)
                                   : absl::OkStatus();
}

void Connection::Sweep(absl::Duration elapsed) {
  const std::scoped_lock lock(mutex_);
  crowded_for_ -= elapsed;
  for (OpenCall* call : calls_) {
    CheckWait(*call, elapsed);
    // Or slow uploads would lock others out with room that they do not use.
    if (crowded_for_ <= absl::ZeroDuration()) Assure(*call, false);
  }
  if (discarding()) SetPending(0);
  if (quiet_) *quiet_ += elapsed;
  unclaimed_ =
      calls_.empty() && pending_ >= kChargeUnit ? unclaimed_ + elapsed : absl::ZeroDuration();
  period_ += elapsed;
  CheckPending(elapsed);
  if (const absl::Status charged = Charge(); !charged.ok()) Refuse(charged);
}

void Connection::Interrupt(OpenCall& call, const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  End(call, status);
}

void Connection::EndAll(const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  for (OpenCall* call : calls_) End(*call, status);
}

void Connection::EndIdleStreams(const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  for (OpenCall* call : calls_) {
    if (call->wait() == Wait::kNextStep) End(*call, status);
  }
}

void Connection::Detach() {
  const std::scoped_lock lock(mutex_);
  SetPending(0);
  admission_ = nullptr;
}

absl::Status Connection::Charge() {
  min_pending_ = std::min(min_pending_, pending_);
  const auto units = [&](int64_t bytes) {
    return std::max<int64_t>(0, bytes - reserved_) / kChargeUnit * kChargeUnit;
  };
  // After a failure, only bytes that stay pending for kPauseTime are assumed to be still buffered.
  const int64_t lasting = period_ >= kPauseTime ? min_pending_ : 0;
  const int64_t bytes = std::max(units(pending_), assured_ * kMessageBytes);
  const engine::Arriving now = {bytes, bytes - units(aborted_ ? lasting : pending_)};
  if (now == charged_ || admission_ == nullptr) return absl::OkStatus();
  absl::Status status = admission_->SetArriving(quota_, now, kMessageBytes);
  if (status.ok()) charged_ = now;
  return status;
}

void Connection::SetPending(int64_t bytes) {
  pending_ = bytes;
  // What cannot be charged is refused at the next read or sweep.
  Charge().IgnoreError();
}

void Connection::Reserve(OpenCall& call, int64_t bytes) {
  reserved_ += bytes - std::exchange(call.upload_.reserved_bytes, bytes);
}

void Connection::Assure(OpenCall& call, bool assured) {
  assured_ += int{assured} - int{std::exchange(call.assured_, assured)};
}

bool Connection::discarding() const { return calls_.empty() && quiet_ && *quiet_ < kDiscardTime; }

void Connection::End(OpenCall& call, const absl::Status& status) {
  if (call.ended_) return;
  call.ending_ = status;
  call.ended_ = true;
  call.Interrupt(status);
}

// The bytes cannot be attributed to one call. Admitted calls that are making progress continue.
void Connection::Refuse(const absl::Status& status) {
  if (calls_.empty()) {
    // Bytes that no call claims in time are for health checks or reflection, which are gRPC's own.
    if (unclaimed_ < kClaimTime) return;
    net::RunSoon(socket_.close);
  }
  AssureOldest();
  for (OpenCall* call : calls_) {
    if (call->assured_) continue;
    const Wait wait = call->wait();
    const bool stuck = call->wait_ == call->wait_at_last_sweep_ && call->waited_ >= kPauseTime;
    if (wait == Wait::kRequest || wait == Wait::kSmallRequest || wait == Wait::kNextStep ||
        (wait == Wait::kPayload && stuck)) {
      End(*call, status);
    } else if (call->is_stream_ && wait == Wait::kReader && stuck) {
      // Its last step has been made, so this must not look like a refusal.
      End(*call, absl::UnavailableError(status.message()));
    }
  }
}

// Of as many as there is room for. All other pending bytes stop counting.
void Connection::AssureOldest() {
  std::vector<OpenCall*> uploads;
  for (OpenCall* call : calls_) {
    const Wait wait = call->wait();
    Assure(*call, false);
    if (!call->ended_ && (wait == Wait::kRequest || wait == Wait::kNextStep))
      uploads.push_back(call);
  }
  if (crowded_for_ <= absl::ZeroDuration()) {
    if (pending_ - reserved_ <= kCrowdBytes) uploads.clear();
    if (!uploads.empty()) crowded_for_ = kCrowdedTime;
  }
  std::ranges::sort(uploads, {}, [](const OpenCall* call) {
    return std::pair(call->is_stream_.load(), call->number_);
  });
  // A stream may well be idle, so one is kept only if nothing else is.
  while (uploads.size() > 1 && uploads.back()->is_stream_) uploads.pop_back();
  for (OpenCall* call : uploads) Assure(*call, true);
  for (;; uploads.pop_back()) {
    pending_ = std::min(pending_, reserved_ + assured_ * kMessageBytes);
    if (uploads.empty() || Charge().ok()) break;
    Assure(*uploads.back(), false);
  }
  SetPending(pending_);
}

void Connection::CheckWait(OpenCall& call, absl::Duration elapsed) {
  const uint64_t state = call.wait_;
  if (std::exchange(call.wait_at_last_sweep_, state) != state) {
    call.waited_ = absl::ZeroDuration();
    return;
  }
  call.waited_ += elapsed;
  const auto wait = static_cast<Wait>(state & 0xff);
  if (wait == Wait::kNothing || call.ended_) return;
  if (wait == Wait::kNextStep) {
    if (call.waited_ < timeouts_.idle_stream) return;
    End(call,
        absl::UnavailableError(
            "the stream has been idle for longer than a cache may be (--cache-idle-seconds)"));
  } else if (call.waited_ >= timeouts_.stall) {
    ++metrics_->stalled_calls;
    End(call, absl::DeadlineExceededError(absl::StrCat(
                  wait == Wait::kReader ? "the reply went unread" : "the upload stalled", " for ",
                  absl::ToDoubleSeconds(timeouts_.stall), " s (--stall-seconds)")));
  } else if (OpenCall::Upload& upload = call.upload_;
             upload.ticket != nullptr && !upload.paused && call.waited_ >= kPauseTime) {
    upload.paused = true;
    Reserve(call, 0);
    upload.ticket->Resize(upload.received_bytes).IgnoreError();
  }
}

// Bytes that have been pending all period were discarded, unless a call from before it is still
// waiting for the same message. An idle stream looks the same as one of those, and is ended to
// find out: after a time-out, or soon if a call has failed and no more is coming.
void Connection::CheckPending(absl::Duration elapsed) {
  int owners = 0;
  bool only_streams = true;
  for (OpenCall* call : calls_) {
    const bool moved = call->old_wait_ < call->waits();
    if (moved && (!call->is_stream_ || call->wait() == Wait::kNextStep)) call->old_wait_.reset();
    if (!call->old_wait_) continue;
    ++owners;
    only_streams &= call->is_stream_;
  }
  const bool unowned = owners == 0 && !calls_.empty() && period_ >= 2 * elapsed;
  const bool suspect = aborted_ && only_streams && !calls_.empty() && period_ >= kDiscardTime;
  if (period_ < timeouts_.stall && !unowned) {
    if (!suspect) return;
    if (pending_ - min_pending_ >= kStalledBytes) return BeginPeriod();
  }
  if (min_pending_ >= kStalledBytes && !unowned) EndStalledMessages();
  SetPending(pending_ - min_pending_);
  aborted_ &= pending_ >= kStalledBytes;
  BeginPeriod();
}

void Connection::EndStalledMessages() {
  if (calls_.empty()) net::RunSoon(socket_.close);
  for (OpenCall* call : calls_) {
    if (call->old_wait_ != call->waits() || call->wait() != Wait::kNextStep || call->ended_)
      continue;
    ++metrics_->stalled_calls;
    End(*call, absl::UnavailableError(
                   "a message on this connection was left unfinished (--stall-seconds)"));
  }
}

void Connection::BeginPeriod() {
  min_pending_ = pending_;
  period_ = absl::ZeroDuration();
  for (OpenCall* call : calls_) {
    call->old_wait_ =
        call->receives() ? std::optional(std::max<uint64_t>(call->waits(), 1)) : std::nullopt;
  }
}

}  // namespace attnd::rpc
