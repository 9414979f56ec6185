#include "server/rpc/guard/connection.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/rpc/net/grpc_support.h"

namespace attnd::rpc {
namespace {

// Bytes are charged in whole units, so that pings, headers and decode steps need no shared lock.
constexpr int64_t kChargeUnit = 32 << 10;
// An upload whose next MiB takes longer has paused.
constexpr absl::Duration kPause = absl::Seconds(1);
// How long a peer goes on sending a call that has ended.
constexpr absl::Duration kDiscardTime = absl::Seconds(2);

// HTTP/2 adds 9 bytes to every 16 KiB and TLS up to 29, and each message brings a few small frames.
int64_t WithFraming(int64_t bytes) { return bytes + bytes / 256 + 128; }

}  // namespace

Connection::Connection(Socket socket, engine::Admission& admission, Metrics& metrics,
                       Timeouts timeouts)
    : socket_(std::move(socket)), metrics_(&metrics), timeouts_(timeouts), admission_(&admission) {}

void Connection::Add(OpenCall& call) {
  const std::scoped_lock lock(mutex_);
  calls_.insert(&call);
}

void Connection::Remove(OpenCall& call) {
  const std::scoped_lock lock(mutex_);
  calls_.erase(&call);
  if (!calls_.empty()) return;
  quiet_ = absl::ZeroDuration();
  SetPending(0);
}

int64_t Connection::calls() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(calls_);
}

void Connection::CountRead(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  pending_ += bytes;
  if (discarding()) return;
  if (const absl::Status charged = Charge(); !charged.ok()) Refuse(charged);
}

void Connection::CountMessage(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  SetPending(std::max<int64_t>(0, pending_ - WithFraming(bytes)));
}

bool Connection::StopWaiting(OpenCall& call) {
  const std::scoped_lock lock(mutex_);
  call.Await(Wait::kNothing);
  return call.ended_with_ == absl::StatusCode::kOk;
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
  for (OpenCall* call : calls_) CheckWait(*call, elapsed);
  if (discarding()) SetPending(0);
  if (quiet_) *quiet_ += elapsed;
  period_ += elapsed;
  if (period_ >= timeouts_.stall) CheckPending(elapsed);
  if (const absl::Status charged = Charge(); !charged.ok()) Refuse(charged);
}

void Connection::EndAll(const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  for (OpenCall* call : calls_) End(*call, status);
}

void Connection::Detach() {
  const std::scoped_lock lock(mutex_);
  SetPending(0);
  admission_ = nullptr;
}

absl::Status Connection::Charge() {
  const int64_t bytes = std::max<int64_t>(0, pending_ - reserved_) / kChargeUnit * kChargeUnit;
  if (bytes == charged_ || admission_ == nullptr) return absl::OkStatus();
  absl::Status status = admission_->SetArriving(quota_, bytes, kMessageBytes);
  if (status.ok()) charged_ = bytes;
  return status;
}

void Connection::SetPending(int64_t bytes) {
  pending_ = bytes;
  min_pending_ = std::min(min_pending_, bytes);
  // What cannot be charged is refused at the next read or sweep.
  Charge().IgnoreError();
}

void Connection::Reserve(OpenCall& call, int64_t bytes) {
  reserved_ += bytes - std::exchange(call.upload_.reserved_bytes, bytes);
}

bool Connection::discarding() const { return calls_.empty() && quiet_ && *quiet_ < kDiscardTime; }

void Connection::End(OpenCall& call, const absl::Status& status) {
  if (call.ended_with_ != absl::StatusCode::kOk) return;
  call.ended_with_ = status.code();
  call.Interrupt(status);
}

// Nothing says whose the bytes are. Calls that have been admitted and are moving go on.
void Connection::Refuse(const absl::Status& status) {
  // Then they are for health checks or reflection, whose calls are gRPC's own.
  if (calls_.empty()) RunSoon(socket_.close);
  for (OpenCall* call : calls_) {
    const Wait wait = call->wait();
    const bool sends_unread = call->is_stream_ && wait == Wait::kReader &&
                              call->wait_ == call->wait_at_last_sweep_ && call->waited_ >= kPause;
    if (wait == Wait::kRequest || wait == Wait::kNextStep || call->upload_.paused) {
      End(*call, status);
    } else if (sends_unread) {
      // Its last step has been made, so this must not pass for a refusal.
      End(*call, absl::UnavailableError(status.message()));
    }
  }
  SetPending(std::min(pending_, reserved_));
}

void Connection::CheckWait(OpenCall& call, absl::Duration elapsed) {
  const uint64_t state = call.wait_;
  if (std::exchange(call.wait_at_last_sweep_, state) != state) {
    call.waited_ = absl::ZeroDuration();
    return;
  }
  call.waited_ += elapsed;
  const auto wait = static_cast<Wait>(state & 0xff);
  if (wait == Wait::kNothing || call.ended_with_ != absl::StatusCode::kOk) return;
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
             upload.ticket != nullptr && !upload.paused && call.waited_ >= kPause) {
    upload.paused = true;
    Reserve(call, 0);
    upload.ticket->Resize(upload.received_bytes).IgnoreError();
  }
}

// Bytes that were pending for a whole period were thrown away, or are part of a message on a
// stream that has waited as long. Any other call that they belong to has timed out by itself.
void Connection::CheckPending(absl::Duration elapsed) {
  if (min_pending_ >= 2 * kChargeUnit) {
    if (calls_.empty()) RunSoon(socket_.close);
    for (OpenCall* call : calls_) {
      if (call->wait() != Wait::kNextStep || call->ended_with_ != absl::StatusCode::kOk ||
          call->waited_ < timeouts_.stall - 2 * elapsed) {
        continue;
      }
      ++metrics_->stalled_calls;
      End(*call, absl::UnavailableError(
                     absl::StrCat("a message on this connection has been unfinished for ",
                                  absl::ToDoubleSeconds(timeouts_.stall), " s (--stall-seconds)")));
    }
  }
  SetPending(pending_ - min_pending_);
  min_pending_ = pending_;
  period_ = absl::ZeroDuration();
}

}  // namespace attnd::rpc
