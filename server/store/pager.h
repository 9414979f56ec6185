#ifndef ATTND_SERVER_STORE_PAGER_H_
#define ATTND_SERVER_STORE_PAGER_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "server/store/page_copier.h"
#include "server/store/placement.h"

namespace attnd::store {

// Brings the pages that calls wait for to the device, and makes room for them, on threads that
// start at the first need. A call gets all its pins at once, and so never waits while it has any.
// Only as many calls gather their pages as would fit together, so each of those can finish.
// A new page gets its place only here, so a slow upload holds no device memory.
//
// Its methods need the pool's lock, which is free while bytes are copied.
class Pager {
 public:
  // Called with no lock held. If the status is good, the pages are pinned.
  using Done = absl::AnyInvocable<void(absl::Status) &&>;

  // The most that one move carries, unless it is one page. It takes 0.2 ms of PCIe 5, and a few
  // milliseconds of a disk.
  static int64_t MoveBytes(int64_t capacity);

  Pager(std::mutex& mutex, Placement& placement, PageCopier& copier, std::string device,
        std::chrono::microseconds cold_after);
  // Takes the lock. No call may be waiting.
  ~Pager();

  // Takes the lock, ahead of the pager's threads.
  std::unique_lock<std::mutex> LockForCall();

  bool TryPin(const PageSet& set);
  // The set must stay as it is until `done` is called, or StopWaiting says that it will not be.
  void Wait(const PageSet& set, Done done);
  bool StopWaiting(const PageSet& set);
  // Brings the pages too, if that takes nothing from a call.
  void Prefetch(const PageSet& set);
  // After a page has been unpinned or freed, or has got a source.
  void NoteRoom();
  // The copy stays where it is in between. The first waits for any move of the page.
  PageCopy BeginReading(Page& page, std::unique_lock<std::mutex>& lock);
  void EndReading(Page& page);

  const PagingCounts& counts() const { return counts_; }
  absl::Status TooLarge(int64_t bytes) const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Waiter {
    // Null for a prefetch.
    const PageSet* set = nullptr;
    Done done;
    std::chrono::steady_clock::time_point since;
    // Each once, and the room that they take. Empty until a thread has looked.
    std::vector<Page*> pages;
    int64_t bytes = 0;
    // Whether some of them had to come from a remote source then.
    bool is_remote = false;

    // Whether it holds its pages, and counts in claimed_.
    bool gathering = false;
    // Those that were not on the device then. The first `arrived` are now.
    std::vector<Page*> missing;
    size_t arrived = 0;
    int loads = 0;
    // Calls that have taken pins while it lacked room.
    int passed = 0;
    absl::Status error;
    uint64_t id = 0;
  };
  using Waiters = std::list<Waiter>;

  struct Loads {
    bool are_at_limit() const { return under_way == limit; }

    const int limit;
    int under_way = 0;
  };

  void Wake();
  void Work();
  void Sleep(Lock& lock);
  void LetCallsIn(Lock& lock);
  // Each says whether all must be looked at again, and frees the lock only if so.
  bool Admit();
  bool Answer(Lock& lock);
  bool Evict(Lock& lock);
  bool Load(Lock& lock);
  bool Compact(Lock& lock);
  bool GiveWay();
  bool PinAhead(Lock& lock);
  bool Cool(Lock& lock);
  bool Clean(Lock& lock);

  void Collect(Waiter& waiter, const PageSet& set);
  bool MayClaim(const Waiter& waiter) const;
  void StartGathering(Waiter& waiter);
  void StopGathering(Waiter& waiter);
  void DropPrefetches();
  int64_t RoomNeededSoon() const;
  bool IsNearlyFull() const;
  bool ShouldPin() const;
  bool MayCopyAhead() const;
  bool ShouldClean() const;
  // By how much the free room and the cold pages fall short, or 0 if by less than a move.
  int64_t MissingHeadroom() const;
  bool CopyAhead(Move& move, Lock& lock);
  bool CanKeepFree(int64_t bytes) const;
  // Returns whether it gave any page room.
  bool PlanLoad(Waiter& waiter, Move& move);
  Loads& LoadsLike(const Page& page);
  absl::Status Execute(Move& move, Lock& lock);

  std::mutex* mutex_;
  std::atomic<int> calls_at_lock_ = 0;
  Placement* placement_;
  PageCopier* copier_;
  const std::string device_;
  const int64_t capacity_;
  const int64_t move_bytes_;
  const int64_t headroom_;
  const std::chrono::microseconds cold_after_;

  // Each oldest first.
  Waiters calls_;
  Waiters prefetches_;
  uint64_t last_id_ = 0;
  int64_t claimed_ = 0;
  int64_t claimed_for_remote_ = 0;

  // Moves under way: all, those that make room, and loads from each kind of place.
  int moves_ = 0;
  int evictions_ = 0;
  Loads host_loads_;
  Loads disk_loads_;
  Loads remote_loads_;
  bool compacting_ = false;
  bool copying_ahead_ = false;
  std::chrono::steady_clock::time_point next_aging_;
  // If so, no page is made cold until then.
  bool cooling_failed_ = false;
  // One thread sleeps with a timeout while headroom is missing.
  bool has_timer_ = false;
  int64_t readers_ = 0;
  // Threads that pin host memory ahead of its use, and how far they have been sent.
  int pinners_ = 0;
  int64_t pinned_bytes_ = 0;
  // The room that those evictions will free, on the device or first on the host.
  int64_t leaving_ = 0;
  // Of the last eviction. None is tried again until another call waits.
  absl::Status spill_error_;

  // What the last search for a load found: whether any waiter lacked room, the first call that did,
  // and the size of a page for which the room was there, but in pieces.
  bool lacks_room_ = false;
  Waiter* without_room_ = nullptr;
  int64_t unfit_bytes_ = 0;
  // A call that others' pins have kept out for long. New calls wait until it has its pages.
  Waiter* starved_ = nullptr;
  // Counts what could let a compaction succeed, so that one which failed is not simply repeated.
  uint64_t changes_ = 0;
  std::optional<uint64_t> compaction_failed_at_;

  PagingCounts counts_;
  bool stopping_ = false;
  std::condition_variable work_;
  std::condition_variable moved_;
  std::vector<std::jthread> threads_;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_PAGER_H_
