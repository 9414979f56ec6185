#ifndef ATTND_SERVER_BASE_SIDE_EFFECT_H_
#define ATTND_SERVER_BASE_SIDE_EFFECT_H_

#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/base/outcome.h"
#include "server/base/payload.h"

namespace attnd {

class Device;

// A job's hold on state that outlives it. The engine calls these in order, and may stop after any.
class SideEffect {
 public:
  using Task = absl::AnyInvocable<void() &&>;
  using Pinned = absl::AnyInvocable<void(absl::Status) &&>;

  virtual ~SideEffect() = default;

  // Those that hold the state. The job runs on each in turn.
  virtual std::vector<const Device*> Devices() const = 0;
  // Takes all the memory that it needs, so that End cannot fail.
  virtual absl::Status Reserve(PayloadParts inputs, PayloadParts outputs) = 0;
  // May refuse the payload, or leave a task that reads it while the job runs.
  virtual absl::StatusOr<Task> Accept(const absl::Cord& payload) = 0;

  // For each device, the state must be pinned there while the job is queued and runs. If some of it
  // lies elsewhere, `pinned` is called later on another thread, unless StopWaiting returns true.
  virtual bool TryPin(const Device& device) = 0;
  virtual void WaitToPin(Pinned pinned) = 0;
  virtual bool StopWaiting() = 0;
  virtual void Unpin() = 0;

  // Takes effect if the outcome is good. The devices are done with the job.
  virtual void End(const absl::StatusOr<Outcome>& outcome) = 0;
};

}  // namespace attnd

#endif  // ATTND_SERVER_BASE_SIDE_EFFECT_H_
