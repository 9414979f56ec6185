// What the calls of a Client and of a Cache have in common.
#ifndef ATTND_CALL_H_
#define ATTND_CALL_H_

#include <memory>
#include <string>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace attnd {

namespace client_internal {
class CallContext;
}  // namespace client_internal

// How a call travelled, whether it succeeded or not.
struct CallRecord {
  // Names its last RPC in the server's log. Steps have the id of their stream.
  std::string request_id;
  // How often it was sent again after UNAVAILABLE or RESOURCE_EXHAUSTED.
  int retries = 0;
  // Whether it was sent through ClientOptions::shared_memory. It then has no request_id.
  bool shared_memory = false;
};

struct CallOptions {
  // For the whole call, transfers and retries included. When it is up, the call ends with
  // DEADLINE_EXCEEDED.
  absl::Duration timeout = absl::InfiniteDuration();
  // If set, it is filled in by the time the call ends, and must live until then.
  CallRecord* record = nullptr;
};

// Runs exactly once, on one of gRPC's threads, so it should not block for long.
template <typename Reply>
using Callback = absl::AnyInvocable<void(absl::StatusOr<Reply>)>;

// Names an asynchronous call. Dropping the handle leaves the call running.
class CallHandle {
 public:
  CallHandle() = default;

  // Ends the call with CANCELLED unless it is ending already. Safe at any time, on any thread.
  void Cancel() const;

 private:
  friend class client_internal::CallContext;
  explicit CallHandle(std::weak_ptr<client_internal::CallContext> context)
      : context_(std::move(context)) {}

  std::weak_ptr<client_internal::CallContext> context_;
};

}  // namespace attnd

#endif  // ATTND_CALL_H_
