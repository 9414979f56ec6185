#include "server/engine/batcher.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace attnd::engine {
namespace {

// A row of one head takes at least 16 bytes, so a batch this large still counts them in 32 bits.
constexpr int64_t kMaxBatchBytes = int64_t{16} << 30;
constexpr int kSmallShare = 8;
constexpr int kMaxRunningForEachWaiting = 3;

// With its copies, and the handling that even an empty job needs.
double SecondsOf(const Job& job) {
  return job.cost.seconds + static_cast<double>(job.cost.device_bytes) / 1e10 + 1e-5;
}

}  // namespace

Batcher::Batcher(BatchLimits limits)
    : limits_{.bytes = std::min(limits.bytes, kMaxBatchBytes), .seconds = limits.seconds} {}

void Batcher::Add(std::shared_ptr<Job> job) {
  ConnectionQuota* quota = job->ticket != nullptr ? job->ticket->quota() : nullptr;
  // What a connection has had while nobody was waiting is not held against it.
  job->turn = quota == nullptr || waiting_.empty()
                  ? last_turn_
                  : std::max(waiting_.front()->turn, quota->next_turn);
  const double end = job->turn + SecondsOf(*job);
  if (quota != nullptr) quota->next_turn = end;
  last_turn_ = std::max(last_turn_, end);
  const auto before = std::ranges::find_if(
      std::views::reverse(waiting_), [&](const auto& other) { return other->turn <= job->turn; });
  Count(*job, {.waiting = 1});
  waiting_.insert(before.base(), std::move(job));
}

std::list<std::shared_ptr<Job>> Batcher::TakeAll() {
  for (const auto& job : waiting_) Count(*job, {.waiting = -1});
  return std::exchange(waiting_, {});
}

bool Batcher::Remove(const Job& job) {
  const auto found =
      std::ranges::find_if(waiting_, [&](const auto& other) { return other.get() == &job; });
  if (found == waiting_.end()) return false;
  Count(job, {.waiting = -1});
  waiting_.erase(found);
  return true;
}

void Batcher::NoteEnded(const Batch& batch) {
  for (const auto& job : batch.jobs) Count(*job, {.running = -1});
}

// No step must wait for a long prefill on a relative.
bool Batcher::IsSharer(const Job& job) const {
  return job.operation.prefix && job.cost.seconds <= limits_.seconds / kSmallShare;
}

void Batcher::Count(const Job& job, Sharers change) {
  if (!IsSharer(job)) return;
  const auto entry = sharers_.try_emplace(*job.operation.prefix).first;
  auto& [waiting, running] = entry->second;
  waiting += change.waiting;
  running += change.running;
  if (waiting + running == 0) sharers_.erase(entry);
}

bool Batcher::MayLead(const Job& job, const Device* device) const {
  if (!job.RunsOn(device)) return false;
  if (!IsSharer(job)) return true;
  const auto [waiting, running] = sharers_.at(*job.operation.prefix);
  return running <= kMaxRunningForEachWaiting * waiting;
}

Batcher::Queue::iterator Batcher::Oldest(const Device* device) {
  return std::ranges::find_if(waiting_, [&](const auto& job) { return MayLead(*job, device); });
}

Batch Batcher::TakeBatch(const Device* device, int64_t free_bytes) {
  return Gather(device, Oldest(device), limits_, free_bytes);
}

Batch Batcher::TakeSmallBatch(const Device* device, int64_t free_bytes, int64_t capacity) {
  const BatchLimits small{.bytes = limits_.bytes / kSmallShare,
                          .seconds = limits_.seconds / kSmallShare};
  const auto first = std::ranges::find_if(waiting_, [&](const auto& job) {
    return MayLead(*job, device) && job->cost.device_bytes <= small.bytes &&
           job->cost.seconds <= small.seconds;
  });
  if (const auto oldest = Oldest(device); first != oldest) {
    free_bytes = std::min(free_bytes, capacity - (*oldest)->cost.device_bytes);
  }
  return Gather(device, first, small, free_bytes);
}

std::vector<Batcher::Candidate> Batcher::Candidates(const Device* device, Queue::iterator first) {
  std::vector<Candidate> candidates;
  absl::flat_hash_map<uint64_t, size_t> rank_of_prefix;
  for (auto it = first; it != waiting_.end(); ++it) {
    const Operation& operation = (*it)->operation;
    if (!(*it)->RunsOn(device) || operation.batch_key != (*first)->operation.batch_key) continue;
    size_t rank = candidates.size();
    if (operation.prefix) rank = rank_of_prefix.try_emplace(*operation.prefix, rank).first->second;
    candidates.push_back({it, rank});
  }
  if (!std::ranges::is_sorted(candidates, {}, &Candidate::rank)) {
    std::ranges::stable_sort(candidates, {}, &Candidate::rank);
  }
  return candidates;
}

Batch Batcher::Gather(const Device* device, Queue::iterator first, const BatchLimits& limits,
                      int64_t free_bytes) {
  if (first == waiting_.end() || (*first)->cost.device_bytes > free_bytes) return {};
  Batch batch;
  int64_t bytes = 0;
  double seconds = 0;
  for (const Candidate& candidate : Candidates(device, first)) {
    const Cost& cost = (*candidate.job)->cost;
    const int64_t joined_bytes = bytes + cost.device_bytes + cost.batching_bytes;
    const bool fits = joined_bytes <= std::min(limits.bytes, free_bytes) &&
                      seconds + cost.seconds <= limits.seconds;
    if (!batch.jobs.empty() && !fits) continue;
    batch.device_bytes = batch.jobs.empty() ? cost.device_bytes : joined_bytes;
    bytes = joined_bytes;
    seconds += cost.seconds;
    Count(**candidate.job, {.waiting = -1, .running = 1});
    batch.jobs.push_back(std::move(*candidate.job));
    waiting_.erase(candidate.job);
  }
  return batch;
}

}  // namespace attnd::engine
