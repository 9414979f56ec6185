#ifndef ATTND_SERVER_ENGINE_BATCHER_H_
#define ATTND_SERVER_ENGINE_BATCHER_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/base/limits.h"
#include "server/engine/job.h"

namespace attnd::engine {

struct Batch {
  std::vector<std::shared_ptr<Job>> jobs;
  int64_t device_bytes = 0;
};

// Chooses which waiting jobs run together. Oldest first, so that no shape or size starves, but
// connections take turns: a job counts as having come when its connection's earlier ones would have
// ended, had each connection a device to itself. Nothing is ever put before the first job.
//
// A batch reads its prefix once however few its steps are. So while many steps with one prefix run,
// a few more wait: until they are a third as many, or a batch ends.
//
// Not thread-safe: the Engine calls it under its lock.
class Batcher {
 public:
  explicit Batcher(BatchLimits limits);

  void Add(std::shared_ptr<Job> job);
  // Whether the job was waiting.
  bool Remove(const Job& job);
  std::list<std::shared_ptr<Job>> TakeAll();
  int64_t size() const { return static_cast<int64_t>(waiting_.size()); }

  // Both of these see only the jobs that may run on `device`.
  //
  // The oldest job and every one that can join it within the limits and `free_bytes`. Jobs that
  // share a prefix join straight after the oldest of them, so that a full batch keeps them
  // together. Empty if the oldest does not fit: younger jobs must not take the memory that it is
  // waiting for.
  Batch TakeBatch(const Device* device, int64_t free_bytes);

  // The same among jobs within an eighth of the limits. These pass an older, larger job only by as
  // much as would still leave it room in `capacity`.
  Batch TakeSmallBatch(const Device* device, int64_t free_bytes, int64_t capacity);

  // Each batch comes back here once it has run.
  void NoteEnded(const Batch& batch);

 private:
  using Queue = std::list<std::shared_ptr<Job>>;
  struct Candidate {
    Queue::iterator job;
    size_t rank;
  };

  // The steps with one prefix.
  struct Sharers {
    int waiting = 0;
    int running = 0;
  };

  void Count(const Job& job, Sharers change);
  bool IsSharer(const Job& job) const;
  bool MayLead(const Job& job, const Device* device) const;
  Queue::iterator Oldest(const Device* device);
  // `first` and the later jobs that could share its batch, in the order in which they may join.
  std::vector<Candidate> Candidates(const Device* device, Queue::iterator first);
  Batch Gather(const Device* device, Queue::iterator first, const BatchLimits& limits,
               int64_t free_bytes);

  BatchLimits limits_;
  Queue waiting_;
  absl::flat_hash_map<uint64_t, Sharers> sharers_;
  // No connection's next turn is later.
  double last_turn_ = 0;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_BATCHER_H_
