#ifndef ATTND_CLIENT_CPP_CALL_CONTEXT_H_
#define ATTND_CLIENT_CPP_CALL_CONTEXT_H_

#include <functional>
#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "attnd/call.h"

namespace grpc {
class ClientContext;
class Status;
}  // namespace grpc

namespace attnd::client_internal {

// Is told how a call, or one RPC of it, has ended.
using Finish = std::function<void(absl::Status)>;

// The deadline and the cancellation of one call, which may take several RPCs in turn. Thread-safe.
class CallContext : public std::enable_shared_from_this<CallContext> {
 public:
  explicit CallContext(const CallOptions& options);

  absl::Time deadline() const { return deadline_; }
  CallHandle handle() { return CallHandle(weak_from_this()); }

  // Each cancels the attached RPC and all later ones.
  void Cancel() { Interrupt(absl::CancelledError("the call was cancelled")); }
  void Expire() { Interrupt(absl::DeadlineExceededError("the call's timeout ran out")); }
  // Fails if the call has been cancelled or its time is up.
  absl::Status Check();

  // Attaches a new RPC with the call's deadline. It lives until the next one is attached.
  grpc::ClientContext& NewRpc();
  // For an RPC that outlives the call. Detach fails if that RPC was cancelled meanwhile.
  void Attach(const std::shared_ptr<grpc::ClientContext>& rpc);
  absl::Status Detach();

 private:
  void Interrupt(const absl::Status& reason);

  const absl::Time deadline_;
  std::mutex mutex_;
  absl::Status interruption_;
  std::shared_ptr<grpc::ClientContext> rpc_;
};

absl::Status ToStatus(const grpc::Status& status);

// Runs `task` on one of gRPC's threads.
void RunAfter(absl::Duration delay, std::function<void()> task);

}  // namespace attnd::client_internal

#endif  // ATTND_CLIENT_CPP_CALL_CONTEXT_H_
