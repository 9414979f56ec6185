#ifndef ATTND_SERVER_ENGINE_JOB_H_
#define ATTND_SERVER_ENGINE_JOB_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "server/base/clock.h"
#include "server/base/outcome.h"
#include "server/engine/admission.h"
#include "server/engine/operation.h"

namespace attnd::engine {

using Completion = absl::AnyInvocable<void(absl::StatusOr<Outcome>) &&>;

// Memory that a caller shares with the server. The caller may rewrite it at any time, so nothing
// read from it may be trusted as a length or an address.
struct SharedPlace {
  // Keeps it mapped and pinned.
  std::shared_ptr<const void> owner;
  // All of it. Empty if the job has none.
  std::span<const std::byte> memory;
  // Where the outputs go, within that.
  std::span<std::byte> reply;
  // Whether the device writes them there. Otherwise they are copied there at the end. Set by
  // Engine::Submit.
  bool in_place = false;
};

// One admitted request. Its bytes count as in flight until the last owner lets go, so a transport
// keeps it until the reply has been written.
struct Job {
  // Set by Engine::Admit.
  std::unique_ptr<Admission::Ticket> ticket;
  Operation operation;
  Cost cost;
  // By a cache, and so for minutes.
  bool reply_may_be_kept = false;
  // Those of its side effect that it has yet to run on, last first. If none, any will do.
  std::vector<const Device*> devices;

  // Set by its transport.
  SharedPlace shared;
  // If set, a slot hands it what is left to do after the job's batch, and is free sooner.
  absl::AnyInvocable<void(absl::AnyInvocable<void() &&>)> finish_with;

  // Set by Engine::Submit.
  absl::Cord payload;
  // The pinned memory in which that lies, if it does.
  std::span<const std::byte> pinned;
  absl::Time submitted;
  absl::Time deadline = absl::InfiniteFuture();
  Completion completion;

  // Set by the Batcher, which keeps jobs in this order.
  double turn = 0;

  // The outputs and then any snapshots, which each device adds to. `reply` owns the bytes.
  absl::Cord reply;
  std::span<std::byte> reply_bytes;
  bool reply_is_pinned = false;
  // Of the devices that it has run on so far.
  std::optional<Stats> stats;

  // The completion waits for the outcome, and for a task that reads the caller's shared memory.
  std::atomic<int> unfinished = 1;
  absl::StatusOr<Outcome> outcome;

  std::atomic<bool> cancelled = false;

  bool RunsOn(const Device* device) const { return devices.empty() || devices.back() == device; }

  // An error once nobody waits for the result.
  absl::Status StillWanted(absl::Time now) const {
    if (now >= deadline) return absl::DeadlineExceededError("the deadline has passed");
    return cancelled ? absl::CancelledError("the caller cancelled the request") : absl::OkStatus();
  }
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_JOB_H_
