#ifndef ATTND_CLIENT_CPP_CALL_CONTEXT_H_
#define ATTND_CLIENT_CPP_CALL_CONTEXT_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "attnd/call.h"
#include "client/cpp/backoff.h"

namespace grpc {
class Alarm;
class ClientContext;
class Status;
}  // namespace grpc

namespace attnd::client_internal {

// Receives the status of a call, or of one of its RPCs.
using Finish = std::function<void(absl::Status)>;

// The deadline, cancellation and retries of one call, which may take several RPCs in turn.
// Thread-safe.
class CallContext : public std::enable_shared_from_this<CallContext> {
 public:
  CallContext(const CallOptions& options, int attempts);

  absl::Time deadline() const { return deadline_; }
  CallHandle handle() { return CallHandle(weak_from_this()); }

  // Each cancels the attached RPC and all later ones, and ends a pause.
  void Interrupt(const absl::Status& reason);
  void Cancel() { Interrupt(absl::CancelledError("the call was cancelled")); }
  void Expire() { Interrupt(absl::DeadlineExceededError("the call's timeout ran out")); }
  // Fails if the call has been cancelled or its time is up.
  absl::Status Check();

  // Attaches a new RPC with the call's deadline. It lives until the next one is attached.
  grpc::ClientContext& NewRpc();
  // For an RPC that outlives the call. Detach fails if that RPC was cancelled meanwhile.
  void Attach(const std::shared_ptr<grpc::ClientContext>& rpc);
  absl::Status Detach();
  void NoteRequestId(const std::string& id) const;
  void NoteSharedMemory() const {
    if (record_ != nullptr) record_->shared_memory = true;
  }
  std::string request_id() const { return record_ == nullptr ? "" : record_->request_id; }
  // What an RPC's status means for the call. Any transport failure is UNAVAILABLE.
  absl::Status Outcome(const grpc::Status& status);
  // Who gave the last Outcome's status. One of gRPC or a proxy says nothing of what the server has
  // done. Neither holds of an RPC that was cut off.
  bool outcome_is_servers() const { return source_ == Source::kServer; }
  bool outcome_is_foreign() const { return source_ == Source::kForeign; }

  // If an attempt that ended with `status` calls for another, pauses and then gives `resume` the
  // result of Check, on one of gRPC's threads.
  bool RetryLater(const absl::Status& status, Finish resume);
  // Whether this attempt should go only to a replica that says it is serving. Round robin still
  // picks a draining one, and could do so for every attempt. Alternate attempts skip the health
  // check, since a proxy would report the health of just one of its servers.
  bool wants_healthy() const { return wants_healthy_; }

 private:
  enum class Source : uint8_t { kNone, kServer, kForeign };

  const absl::Time deadline_;
  CallRecord* const record_;
  std::atomic<bool> wants_healthy_ = false;
  std::atomic<Source> source_ = Source::kNone;
  std::mutex mutex_;
  Backoff backoff_;
  std::weak_ptr<grpc::Alarm> pause_;
  absl::Status interruption_;
  std::shared_ptr<grpc::ClientContext> rpc_;
};

// Runs `task` on one of gRPC's threads. Cancelling the alarm makes it run early.
std::weak_ptr<grpc::Alarm> RunAfter(absl::Duration delay, std::function<void()> task);

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_CALL_CONTEXT_H_
