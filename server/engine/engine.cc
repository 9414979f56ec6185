#include "server/engine/engine.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/base/errors.h"
#include "server/base/spin_then_lock.h"
#include "server/engine/run_batch.h"
#include "server/engine/transfer.h"

namespace attnd::engine {
namespace {

// Enough that one long verification does not hold up the rest, and few beside a CPU device's own.
constexpr int kVerifierThreads = 4;
// Together they hash payloads as fast as gRPC receives.
constexpr int kBackgroundThreads = 2;
// The thread that submits so much is done with it before a slot is, and wakes no other.
constexpr size_t kMaxOwnTaskBytes = 1 << 20;
// A single launch can be long, as can those of other slots before it, and estimates are rough.
constexpr double kSlowestOverEstimate = 10;
// Enough to keep the network and the devices busy. What waits beyond that takes one more copy.
constexpr int64_t kPinnedPoolParts = 16;
constexpr int64_t kMaxPinnedPoolBytes = int64_t{512} << 20;

// A thread that sleeps between steps wakes late, and on a core whose caches have lost the driver's
// code. Slot 0 outlasts a model's layer in Python. After steps, so does slot 1, which takes those
// of many caches, and the others a round trip.
std::chrono::microseconds SpinTime(const Device& device, int slot) {
  return std::chrono::microseconds(slot <= 1 ? 2500 : 300) * int{device.leaves_cores_idle()};
}

bool IsDeviceFailure(const absl::StatusOr<Outcome>& outcome) {
  return !outcome.ok() && !absl::IsCancelled(outcome.status()) &&
         !absl::IsDeadlineExceeded(outcome.status());
}

bool TryPin(const Job& job) {
  return job.devices.empty() || job.operation.side_effect->TryPin(*job.devices.back());
}

absl::StatusOr<SideEffect::Task> AcceptPayload(const Job& job) {
  const Operation& operation = job.operation;
  if (operation.check_payload) {
    ABSL_RETURN_IF_ERROR(operation.check_payload(job.payload));
  }
  return operation.side_effect != nullptr ? operation.side_effect->Accept(job.payload) : nullptr;
}

// For a job that has run on several devices in turn.
Stats Sum(const Stats& earlier, const Stats& later) {
  const double running = earlier.copy_seconds + earlier.compute_seconds;
  return {.device = absl::StrCat(earlier.device, ",", later.device),
          .kernel = later.kernel,
          .batch_size = std::max(earlier.batch_size, later.batch_size),
          .queue_seconds = std::max(0.0, later.queue_seconds - running),
          .copy_seconds = earlier.copy_seconds + later.copy_seconds,
          .compute_seconds = earlier.compute_seconds + later.compute_seconds,
          .device_bytes = earlier.device_bytes + later.device_bytes};
}

}  // namespace

Engine::Engine(const Limits& limits, const BatchLimits& batch_limits,
               std::span<const std::unique_ptr<Device>> devices, Clock clock)
    : limits_(limits),
      devices_(devices),
      clock_(std::move(clock)),
      admission_(limits),
      pinned_(std::min(limits.in_flight_bytes / kPinnedPoolParts, kMaxPinnedPoolBytes), devices_),
      batcher_(batch_limits),
      background_(kBackgroundThreads),
      verifiers_(kVerifierThreads) {
  int max_slots = 0;
  for (const auto& device : devices_) {
    arenas_.emplace_back(device->memory());
    max_slots = std::max(max_slots, device->slot_count());
  }
  // Dispatch goes through the workers in order, so work spreads over devices before slots.
  for (int slot = 0; slot < max_slots; ++slot) {
    for (size_t i = 0; i < devices_.size(); ++i) {
      if (slot < devices_[i]->slot_count())
        workers_.emplace_back(devices_[i].get(), &arenas_[i], slot);
    }
  }
}

Engine::~Engine() {
  WaitUntilIdle();
  // A transport's thread may still hold a job that it has just completed.
  admission_.WaitUntilEmpty(absl::InfiniteDuration());
}

void Engine::StartDraining() { draining_ = true; }

void Engine::StopAdmitting() {
  StartDraining();
  admission_.Close(Stopping());
}

absl::StatusOr<std::shared_ptr<Job>> Engine::Admit(Operation operation,
                                                   std::shared_ptr<ConnectionQuota> quota) {
  if (draining_ && operation.side_effect == nullptr) return Stopping();
  const int64_t request_bytes = TotalBytes(operation.inputs);
  if (request_bytes > limits_.request_bytes) {
    return Invalid("the request's tensors have ", request_bytes, " bytes, past the limit of ",
                   limits_.request_bytes, " (--max-request-bytes)");
  }
  const int64_t reply_bytes = TotalBytes(operation.outputs);
  if (reply_bytes > limits_.reply_bytes) {
    return Invalid("the reply's tensors would have ", reply_bytes, " bytes, past the limit of ",
                   limits_.reply_bytes, " (--max-reply-bytes)");
  }
  auto job = std::make_shared<Job>();
  ABSL_ASSIGN_OR_RETURN(job->cost, CheckedCost(operation));
  // Bounded, so that sums cannot overflow whatever --max-compute-seconds allows.
  const double wait = std::min(job->cost.seconds, 1e3) / static_cast<double>(devices_.size());
  const Claim claim{.bytes = operation.header_bytes + request_bytes + reply_bytes +
                             (operation.verifier ? operation.verifier->host_bytes : 0) +
                             operation.snapshot_bytes(),
                    .places = 1,
                    .microseconds = static_cast<int64_t>(wait * 1e6)};
  ABSL_ASSIGN_OR_RETURN(job->ticket, admission_.Admit(claim, std::move(quota)));
  if (SideEffect* effect = operation.side_effect.get()) {
    ABSL_RETURN_IF_ERROR(effect->Reserve(operation.inputs, operation.outputs));
    job->devices = effect->Devices();
    job->reply_may_be_kept = reply_bytes <= limits_.kept_reply_bytes;
  }
  job->operation = std::move(operation);
  return job;
}

// A job may run on any device, so it costs the most that it would on one of them.
absl::StatusOr<Cost> Engine::CheckedCost(Operation& operation) const {
  Cost largest;
  if (operation.work == nullptr) return largest;
  for (const auto& device : devices_) {
    ABSL_ASSIGN_OR_RETURN(const Cost cost, operation.work->CostOn(*device));
    operation.batch_key.kernel_families.push_back(cost.kernel_family);
    largest = {.device_bytes = std::max(largest.device_bytes, cost.device_bytes),
               .batching_bytes = std::max(largest.batching_bytes, cost.batching_bytes),
               .direct_bytes = std::max(largest.direct_bytes, cost.direct_bytes),
               .seconds = std::max(largest.seconds, cost.seconds)};
  }
  const double seconds = largest.seconds + (operation.verifier ? operation.verifier->seconds : 0);
  if (seconds > limits_.compute_seconds) {
    return Invalid("the request needs an estimated ", seconds, " s of arithmetic",
                   operation.verifier ? ", verification included" : "", ", past the limit of ",
                   limits_.compute_seconds, " s (--max-compute-seconds)");
  }
  for (size_t i = 0; i < devices_.size(); ++i) {
    if (largest.device_bytes <= arenas_[i].capacity()) continue;
    return Invalid("the request needs ", largest.device_bytes, " bytes of device memory, past the ",
                   "limit of ", arenas_[i].capacity(), " on ", devices_[i]->name(),
                   " (--device-memory)");
  }
  return largest;
}

void Engine::Submit(std::shared_ptr<Job> job, absl::Cord payload, absl::Time deadline,
                    Completion completion) {
  job->payload = std::move(payload);
  job->shared.in_place = !job->shared.memory.empty() && !job->reply_may_be_kept &&
                         job->operation.snapshot_bytes() == 0 && job->operation.work != nullptr;
  job->pinned = job->shared.memory;
  if (job->pinned.empty()) PinPayload(*job, pinned_);
  absl::StatusOr<SideEffect::Task> task = AcceptPayload(*job);
  absl::Status status = task.status();
  const std::shared_ptr<Job> with_task = task.ok() && *task ? job : nullptr;
  // A caller who has its answer rewrites its shared memory.
  const bool is_awaited = with_task != nullptr && !job->shared.memory.empty();
  if (is_awaited) ++job->unfinished;
  job->submitted = clock_();
  job->deadline = deadline;
  job->completion = std::move(completion);
  const bool is_pinned = status.ok() && job->operation.work != nullptr && TryPin(*job);
  auto lock = SpinThenLock(mutex_);
  ++submitted_;
  status.Update(job->StillWanted(job->submitted));
  status.Update(fault_);
  if (!status.ok() || job->operation.work == nullptr) {
    lock.unlock();
    Complete(*job, status.ok() ? absl::StatusOr<Outcome>(job->operation.answer) : status);
  } else {
    Enqueue(std::move(job), is_pinned);
    lock.unlock();
  }
  if (with_task != nullptr) RunBeside(with_task, *std::move(task), is_awaited);
}

void Engine::Enqueue(std::shared_ptr<Job> job, bool is_pinned) {
  if (is_pinned) {
    batcher_.Add(std::move(job));
    Dispatch();
    return;
  }
  job->operation.side_effect->WaitToPin(std::bind_front(&Engine::OnPinned, this, job.get()));
  waiting_to_pin_.emplace(job.get(), std::move(job));
}

// This is not one of the engine's threads, so it must own nothing once the lock is free.
void Engine::OnPinned(const Job* waiting, absl::Status status) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Job> job = std::move(waiting_to_pin_.extract(waiting).mapped());
  status.Update(job->StillWanted(clock_()));
  status.Update(fault_);
  if (status.ok()) return Enqueue(std::move(job), /*is_pinned=*/true);
  background_.Push([this, job = std::move(job), status = std::move(status)]() mutable {
    Complete(*job, std::move(status));
  });
}

bool Engine::StopWaitingToPin(Job& job) {
  return waiting_to_pin_.contains(&job) && job.operation.side_effect->StopWaiting() &&
         waiting_to_pin_.erase(&job) > 0;
}

void Engine::RunBeside(const std::shared_ptr<Job>& job, SideEffect::Task task, bool is_awaited) {
  // The job keeps the payload alive, and counted.
  auto run = [this, job, is_awaited, task = std::move(task)]() mutable {
    std::move(task)();
    if (is_awaited) Answer(*job);
  };
  job->payload.size() <= kMaxOwnTaskBytes ? run() : background_.Push(std::move(run));
}

// Whoever takes a job out of the queue completes it, so cancellation, expiry and failure cannot
// answer twice.
void Engine::Cancel(Job& job) {
  {
    const std::scoped_lock lock(mutex_);
    job.cancelled = true;
    if (!batcher_.Remove(job) && !StopWaitingToPin(job)) return;
    // Others may have been waiting behind it for memory.
    Dispatch();
  }
  Complete(job, job.StillWanted(clock_()));
}

void Engine::Dispatch() {
  for (Worker& worker : workers_) {
    if (batcher_.size() == 0) return;
    if (worker.busy) continue;
    Arena& arena = *worker.arena;
    // Small batches keep to the high end, where they do not split the space a large one waits for.
    const bool small = worker.slot == 0 && worker.device->slot_count() > 1;
    Batch batch =
        small ? batcher_.TakeSmallBatch(worker.device, arena.largest_free(), arena.capacity())
              : batcher_.TakeBatch(worker.device, arena.largest_free());
    if (batch.jobs.empty()) continue;
    double seconds = 0;
    for (const auto& job : batch.jobs) {
      job->ticket->LeaveQueue();
      seconds += job->cost.seconds;
    }
    worker.running_seconds = seconds;
    worker.still = absl::ZeroDuration();
    const std::span<std::byte> memory =
        arena.Allocate(batch.device_bytes, small ? Arena::End::kHigh : Arena::End::kLow);
    worker.busy = true;
    const bool spins = worker.slot == 0 || batch.jobs.front()->operation.side_effect != nullptr;
    worker.thread.Push([this, &worker, batch = std::move(batch),
                        memory]() mutable { Run(worker, std::move(batch), memory); },
                       SpinTime(*worker.device, worker.slot) * int{spins});
  }
}

void Engine::Run(Worker& worker, Batch batch, std::span<std::byte> memory) {
  std::vector<absl::StatusOr<Outcome>> outcomes =
      RunBatch(batch.jobs, *worker.device, worker.device->slot(worker.slot), memory, pinned_,
               clock_, &worker.moved);
  if (std::ranges::any_of(outcomes, IsDeviceFailure)) {
    if (const absl::Status usable = worker.device->CheckUsable(); !usable.ok()) {
      Fail(absl::StrCat(worker.device->name(), " is no longer usable: ", usable.message()));
    }
  }
  {
    const auto lock = SpinThenLock(mutex_);
    worker.running_seconds.reset();
    worker.arena->Free(memory);
    batcher_.NoteEnded(batch);
    Dispatch();
  }
  // Completions may write to sockets, so the slot stays busy and new jobs go to the others.
  for (size_t i = 0; i < outcomes.size(); ++i) {
    std::shared_ptr<Job> job = std::move(batch.jobs[i]);
    auto finish_with = std::exchange(job->finish_with, nullptr);
    auto finish = [this, job = std::move(job), outcome = std::move(outcomes[i])]() mutable {
      Continue(job, std::move(outcome));
    };
    finish_with ? finish_with(std::move(finish)) : finish();
  }
  const auto lock = SpinThenLock(mutex_);
  worker.busy = false;
  Dispatch();
  idle_.notify_all();
}

void Engine::Continue(const std::shared_ptr<Job>& job, absl::StatusOr<Outcome> outcome) {
  if (!job->devices.empty()) job->operation.side_effect->Unpin();
  if (outcome.ok() && job->stats) outcome->stats = Sum(*job->stats, outcome->stats);
  if (outcome.ok() && job->devices.size() > 1) {
    job->stats = outcome->stats;
    job->devices.pop_back();
    const bool is_pinned = TryPin(*job);
    std::unique_lock lock(mutex_);
    absl::Status status = fault_;
    status.Update(job->StillWanted(clock_()));
    if (!status.ok()) {
      lock.unlock();
      return Complete(*job, status);
    }
    Enqueue(job, is_pinned);
  } else if (outcome.ok() && job->operation.verifier) {
    verifiers_.Push(
        [this, job, &verifier = *job->operation.verifier, outcome = *std::move(outcome)]() mutable {
          VerifyAndComplete(*job, verifier, std::move(outcome));
        });
  } else {
    Complete(*job, std::move(outcome));
  }
}

void Engine::VerifyAndComplete(Job& job, const Verifier& verifier, Outcome outcome) {
  const absl::StatusOr<Verification> verification =
      verifier.run(job.payload, outcome.payload, [&] { return job.StillWanted(clock_()); });
  if (!verification.ok()) {
    Complete(job, verification.status());
    return;
  }
  outcome.verification = *verification;
  if (verifier.snapshot_bytes > 0) {
    // A copy, or a kept reply would hold on to the snapshots.
    outcome.payload = std::string(outcome.payload.Subcord(0, TotalBytes(job.operation.outputs)));
  }
  Complete(job, std::move(outcome));
}

void Engine::Complete(Job& job, absl::StatusOr<Outcome> outcome) {
  job.ticket->LeaveQueue();
  // The outcome becomes the only owner. A share dropped later, inside Abseil's library, is an order
  // between threads that ThreadSanitizer cannot see.
  job.reply.Clear();
  job.reply_bytes = {};
  if (job.operation.side_effect != nullptr) job.operation.side_effect->End(outcome);
  if (outcome.ok()) outcome->stats.draining = draining_;
  if (outcome.ok() && !job.shared.reply.empty() && !job.shared.in_place) {
    ByteSource(outcome->payload).Read(0, job.shared.reply);
  }
  job.outcome = std::move(outcome);
  Answer(job);
}

void Engine::Answer(Job& job) {
  if (--job.unfinished > 0) return;
  std::exchange(job.completion, nullptr)(std::exchange(job.outcome, absl::CancelledError()));
  const auto lock = SpinThenLock(mutex_);
  if (++completed_ == submitted_) idle_.notify_all();
}

void Engine::WatchDevices(absl::Duration elapsed) {
  std::unique_lock lock(mutex_);
  for (Worker& worker : workers_) {
    if (!worker.running_seconds) continue;
    worker.still = worker.moved.exchange(false) ? absl::ZeroDuration() : worker.still + elapsed;
    double allowed = limits_.hang_seconds;
    for (const Worker& other : workers_) {
      if (other.device != worker.device) continue;
      allowed += kSlowestOverEstimate * other.running_seconds.value_or(0);
    }
    const double still = absl::ToDoubleSeconds(worker.still);
    if (still <= allowed) continue;
    lock.unlock();
    Fail(absl::StrCat(worker.device->name(), " has hung: a batch has stood still for ", still,
                      " s (--hang-seconds)"));
    return;
  }
}

void Engine::Fail(std::string_view cause) {
  const absl::Status fault = absl::UnavailableError(cause);
  std::unique_lock lock(mutex_);
  if (!fault_.ok()) return;
  fault_ = fault;
  auto waiting = batcher_.TakeAll();
  for (const auto& [key, job] : std::map(waiting_to_pin_)) {
    if (StopWaitingToPin(*job)) waiting.push_back(job);
  }
  lock.unlock();
  admission_.Close(fault);
  for (const auto& job : waiting) Complete(*job, fault);
}

std::chrono::microseconds Engine::spin_time() const { return SpinTime(*devices_.front(), 0); }

absl::Status Engine::fault() const {
  const std::scoped_lock lock(mutex_);
  return fault_;
}

int64_t Engine::WaitUntilIdle() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [&] {
    return completed_ == submitted_ && std::ranges::none_of(workers_, &Worker::busy);
  });
  return submitted_;
}

void Engine::Drain(absl::Duration grace) {
  // An upload that ends within the grace is new work, after which the grace starts again.
  int64_t submitted = WaitUntilIdle();
  while (!admission_.WaitUntilEmpty(grace)) {
    if (const int64_t before = std::exchange(submitted, WaitUntilIdle()); before == submitted)
      break;
  }
}

Load Engine::load() const {
  const std::scoped_lock lock(mutex_);
  Load load{.queued_requests = batcher_.size() + std::ssize(waiting_to_pin_),
            .in_flight_bytes = admission_.taken().bytes};
  for (const auto& device : devices_) {
    load.busy_slots.push_back(
        static_cast<int>(std::ranges::count_if(workers_, [&](const Worker& worker) {
          return worker.busy && worker.device == device.get();
        })));
  }
  return load;
}

}  // namespace attnd::engine
