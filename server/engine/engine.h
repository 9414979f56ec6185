#ifndef ATTND_SERVER_ENGINE_ENGINE_H_
#define ATTND_SERVER_ENGINE_ENGINE_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "server/base/limits.h"
#include "server/device/arena.h"
#include "server/device/device.h"
#include "server/engine/admission.h"
#include "server/engine/batcher.h"
#include "server/engine/job.h"
#include "server/engine/pinned_pool.h"
#include "server/engine/task_queue.h"

namespace attnd::engine {

// Admits jobs, batches them and runs them on the slots of its devices, a thread to each slot. A
// batch leaves as soon as a slot and memory are free. Thread-safe.
class Engine {
 public:
  // There must be a device, and each must have a slot. They must outlive it.
  Engine(const Limits& limits, const BatchLimits& batch_limits,
         std::span<const std::unique_ptr<Device>> devices, Clock clock);
  // Completes what has been submitted, and waits until no Job is left.
  ~Engine();

  // Checks the limits and reserves the job's share of them and its side effect's memory, before its
  // payload need exist.
  absl::StatusOr<std::shared_ptr<Job>> Admit(Operation operation,
                                             std::shared_ptr<ConnectionQuota> quota = nullptr);

  // Checks and queues an admitted job, with as many bytes of payload as its operation's inputs
  // have. `completion` runs exactly once, with no lock held, on any thread and maybe before this
  // returns.
  void Submit(std::shared_ptr<Job> job, absl::Cord payload, absl::Time deadline,
              Completion completion);

  // May be called at any time by an owner of the job. A waiting job completes at once; a running
  // one with its batch.
  void Cancel(Job& job);

  // From now on, only jobs with side effects, such as calls on open caches, are admitted, and every
  // outcome says so.
  void StartDraining();
  bool draining() const { return draining_; }
  // From now on, Admit answers UNAVAILABLE.
  void StopAdmitting();
  // Then waits until all admitted jobs are gone, or for `grace` after the last work.
  void Drain(absl::Duration grace);

  // To be called now and then, with the time since the last call. It finds hung batches. Time is
  // counted this way so that a process that was paused blames no device.
  void WatchDevices(absl::Duration elapsed);
  // UNAVAILABLE for good once a device has hung or become unusable. All jobs that are not on a
  // device then end with it, and those of a hung batch may never end.
  absl::Status fault() const;
  bool ready() const { return !draining() && fault().ok(); }

  const Limits& limits() const { return limits_; }
  std::span<const std::unique_ptr<Device>> devices() const { return devices_; }
  // For how long a thread that expects the next step should poll for it. 0 beside CPU kernels.
  std::chrono::microseconds spin_time() const;
  const PinnedPool& pinned_pool() const { return pinned_; }
  Admission& admission() { return admission_; }
  Load load() const;

 private:
  struct Worker {
    Device* device;
    Arena* arena;
    int slot;
    bool busy = false;
    // The estimate for its batch, while that is on the device.
    std::optional<double> running_seconds;
    // Whether the batch has made a launch since the last watch, and for how long it has made none.
    std::atomic<bool> moved = false;
    absl::Duration still;
    TaskQueue thread{1};
  };

  // Also completes its batch key.
  absl::StatusOr<Cost> CheckedCost(Operation& operation) const;
  // Runs a task on the payload of a job that is already on its way.
  void RunBeside(const std::shared_ptr<Job>& job, SideEffect::Task task, bool is_awaited);
  // Needs mutex_. A job whose state is not pinned waits for that outside the Batcher.
  void Enqueue(std::shared_ptr<Job> job, bool is_pinned);
  void OnPinned(const Job* waiting, absl::Status status);
  // Needs mutex_. Whether the job was still waiting for that.
  bool StopWaitingToPin(Job& job);
  // Hands batches to idle workers. Needs mutex_.
  void Dispatch();
  void Run(Worker& worker, Batch batch, std::span<std::byte> memory);
  // Takes a job on to its next device, to verification, or to its end.
  void Continue(const std::shared_ptr<Job>& job, absl::StatusOr<Outcome> outcome);
  void VerifyAndComplete(Job& job, const Verifier& verifier, Outcome outcome);
  void Complete(Job& job, absl::StatusOr<Outcome> outcome);
  // Runs the completion, unless something else is unfinished.
  void Answer(Job& job);
  void Fail(std::string_view cause);
  // Returns how many jobs have ever been submitted.
  int64_t WaitUntilIdle();

  const Limits limits_;
  const std::span<const std::unique_ptr<Device>> devices_;
  const Clock clock_;
  Admission admission_;
  const PinnedPool pinned_;
  std::atomic<bool> draining_ = false;

  mutable std::mutex mutex_;
  std::condition_variable idle_;
  Batcher batcher_;
  std::map<const Job*, std::shared_ptr<Job>> waiting_to_pin_;
  std::deque<Arena> arenas_;
  absl::Status fault_;
  int64_t submitted_ = 0;
  int64_t completed_ = 0;

  // Threads come last, so that they stop before anything they use is destroyed.
  TaskQueue background_;
  TaskQueue verifiers_;
  std::deque<Worker> workers_;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_ENGINE_H_
