#include "server/engine/run_batch.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/engine/transfer.h"

namespace attnd::engine {
namespace {

// A smaller batch's staging stays in this core's cache, and a plain copy into that is quicker.
constexpr size_t kMinStreamedInputBytes = 256 << 10;

PinnedPool::Buffer Lend(std::span<std::byte> bytes, std::shared_ptr<const void> owner) {
  return {absl::MakeCordFromExternal({reinterpret_cast<const char*>(bytes.data()), bytes.size()},
                                     [owner = std::move(owner)] {}),
          bytes};
}

std::optional<PinnedPool::Buffer> PinnedReply(const Job& job, int64_t size,
                                              const PinnedPool& pool) {
  if (job.shared.in_place) return Lend(job.shared.reply.first(size), job.shared.owner);
  if (size < kMinDirectBytes || job.reply_may_be_kept) return std::nullopt;
  return pool.Take(size);
}

// Memory that gRPC then sends without a copy, or that the caller reads in place.
void MakeReply(Job& job, const PinnedPool& pool) {
  const int64_t outputs = TotalBytes(job.operation.outputs);
  const int64_t size = outputs + job.operation.snapshot_bytes();
  if (size == 0) return;
  std::optional<PinnedPool::Buffer> buffer = PinnedReply(job, size, pool);
  job.reply_is_pinned = buffer.has_value();
  if (!buffer) {
    const std::shared_ptr memory = std::make_unique_for_overwrite<std::byte[]>(size);
    buffer = Lend(std::span(memory.get(), size), memory);
  }
  job.reply = std::move(buffer->cord);
  job.reply_bytes = buffer->bytes;
  if (job.operation.fill_padding) job.operation.fill_padding(job.reply_bytes.first(outputs));
}

// Makes the replies of several small jobs parts of one pinned copy of the plan's output, which
// saves copying each out of that. Returns where the copy goes, or null if they do not lie so.
std::byte* MakeRepliesInOneBlock(const BatchPlan& plan, std::span<Job* const> jobs,
                                 const PinnedPool& pool) {
  if (jobs.size() < 2 || plan.launches.empty() || plan.downloads.size() != jobs.size())
    return nullptr;
  const std::vector<StridedCopy> runs = plan.downloads.ContiguousRuns(1);
  if (runs.size() != jobs.size()) return nullptr;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Job& job = *jobs[i];
    const bool is_whole_reply = std::cmp_equal(runs[i].buffer, i) &&
                                job.operation.snapshot_bytes() == 0 &&
                                runs[i].pitch == TotalBytes(job.operation.outputs);
    if (!is_whole_reply || runs[i].pitch >= kMinDirectBytes || job.reply_may_be_kept ||
        job.shared.in_place) {
      return nullptr;
    }
  }
  std::optional<PinnedPool::Buffer> block = pool.Take(std::ssize(plan.output));
  if (!block) return nullptr;
  const auto owner = std::make_shared<absl::Cord>(std::move(block->cord));
  for (size_t i = 0; i < jobs.size(); ++i) {
    jobs[i]->reply = Lend(block->bytes.subspan(runs[i].offset, runs[i].pitch), owner).cord;
  }
  return block->bytes.data();
}

// The jobs of a batch that were still wanted when it started.
class Run {
 public:
  Run(const Device& device, Slot& slot, const PinnedPool& pool, const Clock& clock,
      std::atomic<bool>* moved)
      : device_(&device),
        slot_(&slot),
        pool_(&pool),
        clock_(&clock),
        moved_(moved),
        start_(clock()) {}

  void Add(Job& job, absl::StatusOr<Outcome>& outcome) {
    if (const absl::Status wanted = job.StillWanted(start_); !wanted.ok()) {
      outcome = wanted;
      return;
    }
    outcome.emplace();
    members_.push_back({&job, &outcome});
    jobs_.push_back(&job);
  }

  void Execute(std::span<std::byte> memory) {
    if (members_.empty()) return;
    const absl::StatusOr<BatchPlan> plan = Plan(memory);
    absl::Status status = plan.ok() ? Compute(*plan) : plan.status();
    if (status.ok() && AnyWanted()) status = Collect(*plan);
    const absl::StatusOr<double> compute_seconds = slot_->Finish();
    status.Update(compute_seconds.status());
    if (status.ok()) {
      Report(*plan, *compute_seconds, std::ssize(memory));
      return;
    }
    const std::string message = absl::StrCat(device_->name(), " failed: ", status.message());
    ABSL_LOG_EVERY_N_SEC(ERROR, 1) << message;
    for (const Member& member : members_) *member.outcome = absl::Status(status.code(), message);
  }

 private:
  struct Member {
    Job* job;
    absl::StatusOr<Outcome>* outcome;
  };

  absl::StatusOr<BatchPlan> Plan(std::span<std::byte> memory) const {
    std::vector<const Work*> batch;
    std::vector<const absl::Cord*> payloads;
    for (const Member& member : members_) {
      batch.push_back(member.job->operation.work.get());
      payloads.push_back(&member.job->payload);
    }
    PlanBuilder builder(payloads, memory);
    ABSL_RETURN_IF_ERROR(batch.front()->Plan(batch, *device_, builder));
    return std::move(builder).Finish();
  }

  // A job that is found unwanted keeps that error, even if the clock then steps back.
  bool AnyWanted() {
    const absl::Time now = (*clock_)();
    bool any = false;
    for (const Member& member : members_) {
      if (absl::Status wanted = member.job->StillWanted(now); !wanted.ok()) {
        *member.outcome = std::move(wanted);
      }
      any |= member.outcome->ok();
    }
    return any;
  }

  absl::Status Compute(const BatchPlan& plan) {
    if (plan.launches.empty()) return absl::OkStatus();
    const bool streams =
        device_->leaves_cores_idle() && plan.input.size() >= kMinStreamedInputBytes;
    const Reader reader = streams ? Reader::kDevice : Reader::kHost;
    ABSL_RETURN_IF_ERROR(UploadInputs(plan, jobs_, *slot_, reader));
    for (const auto& launch : plan.launches) {
      if (!AnyWanted()) break;
      ABSL_RETURN_IF_ERROR(slot_->Launch([&](StreamHandle stream) -> absl::Status {
        for (const BatchPlan::Kernel& kernel : launch) ABSL_RETURN_IF_ERROR(kernel(stream));
        return absl::OkStatus();
      }));
      if (moved_ != nullptr) moved_->store(true, std::memory_order_relaxed);
    }
    return absl::OkStatus();
  }

  absl::Status Collect(const BatchPlan& plan) {
    std::byte* block = MakeRepliesInOneBlock(plan, jobs_, *pool_);
    for (const auto& [job, outcome] : members_) {
      if (job->reply.empty()) MakeReply(*job, *pool_);
      if (outcome->ok()) (*outcome)->payload = job->reply;
    }
    if (plan.launches.empty()) return absl::OkStatus();
    return block != nullptr ? slot_->DownloadPinned(plan.output, block)
                            : DownloadOutputs(plan, jobs_, *slot_);
  }

  void Report(const BatchPlan& plan, double compute_seconds, int64_t device_bytes) {
    const double seconds = absl::ToDoubleSeconds((*clock_)() - start_);
    for (size_t i = 0; i < members_.size(); ++i) {
      const Member& member = members_[i];
      if (!member.outcome->ok()) continue;
      (*member.outcome)->stats = {
          .device = device_->name(),
          .kernel = std::string(plan.kernels[i]),
          .batch_size = static_cast<int32_t>(members_.size()),
          .queue_seconds = std::max(0.0, absl::ToDoubleSeconds(start_ - member.job->submitted)),
          .copy_seconds = std::max(0.0, seconds - compute_seconds),
          .compute_seconds = compute_seconds,
          .device_bytes = device_bytes};
    }
  }

  const Device* device_;
  Slot* slot_;
  const PinnedPool* pool_;
  const Clock* clock_;
  std::atomic<bool>* moved_;
  absl::Time start_;
  std::vector<Member> members_;
  std::vector<Job*> jobs_;
};

}  // namespace

std::vector<absl::StatusOr<Outcome>> RunBatch(std::span<const std::shared_ptr<Job>> jobs,
                                              const Device& device, Slot& slot,
                                              std::span<std::byte> memory, const PinnedPool& pool,
                                              const Clock& clock, std::atomic<bool>* moved) {
  std::vector<absl::StatusOr<Outcome>> outcomes(jobs.size());
  Run run(device, slot, pool, clock, moved);
  for (size_t i = 0; i < jobs.size(); ++i) run.Add(*jobs[i], outcomes[i]);
  run.Execute(memory);
  return outcomes;
}

}  // namespace attnd::engine
