#ifndef ATTND_SERVER_ENGINE_JOB_H_
#define ATTND_SERVER_ENGINE_JOB_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "server/engine/admission.h"
#include "server/engine/operation.h"
#include "server/engine/verification.h"

namespace attnd::engine {

// Called from any thread.
using Clock = std::function<absl::Time()>;

// As attnd.v1.Stats.
struct Stats {
  std::string device;
  std::string kernel;
  int32_t batch_size = 0;
  double queue_seconds = 0;
  double copy_seconds = 0;
  double compute_seconds = 0;
  int64_t device_bytes = 0;
};

struct Outcome {
  // The operation's outputs, end to end.
  absl::Cord payload;
  Stats stats;
  std::optional<Verification> verification;
};

using Completion = absl::AnyInvocable<void(absl::StatusOr<Outcome>) &&>;

// One admitted request. Its bytes count as in flight until the last owner lets go, so a transport
// keeps it until the reply has been written.
struct Job {
  // Set by Engine::Admit.
  std::unique_ptr<Admission::Ticket> ticket;
  std::unique_ptr<const Operation> operation;
  Cost cost;
  // Operation::KernelOn each device.
  std::vector<const void*> kernels;

  // Set by Engine::Submit.
  absl::Cord payload;
  absl::Time submitted;
  absl::Time deadline = absl::InfiniteFuture();
  Completion completion;

  std::atomic<bool> cancelled = false;

  // An error once nobody waits for the result.
  absl::Status StillWanted(absl::Time now) const {
    if (now >= deadline) return absl::DeadlineExceededError("the deadline has passed");
    return cancelled ? absl::CancelledError("the caller cancelled the request") : absl::OkStatus();
  }
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_JOB_H_
