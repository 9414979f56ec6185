#ifndef ATTND_SERVER_STORE_PLACEMENT_H_
#define ATTND_SERVER_STORE_PLACEMENT_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <iterator>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/device/extent_allocator.h"
#include "server/store/idle_pages.h"
#include "server/store/page.h"
#include "server/store/pool_usage.h"

namespace attnd::store {

// One copy of a page, for use without the pool's lock.
struct PageCopy {
  Place place;
  // If the place is in one. Its extent is then the page's bytes, without their padding.
  std::shared_ptr<const PageSource> source;
  // Page::size.
  int64_t size = 0;
};

// Pages that go from one tier to one tier, all at once.
struct Move {
  // Bounds the time that planning one takes under the lock.
  static constexpr int kMaxPages = 1024;

  bool empty() const { return pages.empty(); }
  bool has_room_for(const Page& page, int64_t max_bytes) const {
    return empty() || (bytes + page.size <= max_bytes && std::ssize(pages) < kMaxPages);
  }
  Tier origin() const { return from.front().place.tier; }
  Tier target() const { return to.front().tier; }

  std::vector<Page*> pages;
  std::vector<PageCopy> from;
  std::vector<Place> to;
  int64_t bytes = 0;
  // The pages are only read, so they stay on the device and calls can use them meanwhile.
  bool is_copy = false;
};

// Knows where each page of a pool lies and which were used last, and plans moves. It touches no
// page's bytes, and all pages must be dead before it ends. Not thread-safe, but for
// has_absent_pages.
class Placement {
 public:
  Placement(int64_t device_bytes, int64_t host_bytes, int64_t disk_bytes);

  TierUsage usage(Tier tier) const;
  int64_t free_bytes() const { return device_.free_bytes(); }
  // Of the idle pages on the device.
  int64_t idle_bytes() const { return idle_bytes_; }
  bool has_pins() const { return !pinned_.empty(); }
  bool has_absent_pages() const { return absent_.load(std::memory_order_relaxed) > 0; }
  // The quickest to read. It has no extents if the page is blank or lost.
  static PageCopy CopyOf(const Page& page);
  static Tier NearestTier(const Page& page);

  void AddAbsent(int64_t pages) { absent_ += pages; }
  void SetSource(Page& page, SourcePlace place);
  // If the page is dead and nothing needs it, makes it idle or else frees it.
  void Reap(Page& page);
  const IdlePages& idle() const { return idle_; }
  // Gives an idle page one reference, and its source again.
  void Revive(Page& page, SourcePlace place);

  // Whether all of them are on the device and stand still.
  bool AreReady(const PageSet& set);
  // All or none. It first gives blank pages room, if there is some.
  bool TryPin(const PageSet& set);
  void Unpin(const PageSet& set);
  // Each once.
  std::vector<Page*> Distinct(const PageSet& set);
  void Hold(Page& page);
  void Release(Page& page) { Release(page, by_use_); }
  // Ends its holds. Its pages are then as old as it was.
  void Dissolve(const PageList& list);

  // Gives a page that is held room on the device, if there is some in one piece. Unless it is
  // blank, `move` then brings it there.
  bool PlanLoad(Page& page, Move& move);
  // Frees about `wanted` bytes of the device, least recently used first. Pages that lie elsewhere
  // on this machine too go at once. The move takes others, or else makes room for them on the host.
  // Unless it `is_alone`, it counts on the other moves to make that possible, and passes no tier.
  Move PlanEviction(int64_t wanted, int64_t max_bytes, bool may_copy, bool is_alone);
  // Of the keys and values that lie only on the device.
  int64_t dirty_bytes() const { return dirty_bytes_; }
  // Copies those that were written longest ago to free room on the host, so that they can later
  // leave at once.
  Move PlanCleaning(int64_t max_bytes);
  // Of the pages that PlanCooling has made ready to leave, and that no call has used since.
  int64_t cold_bytes() const { return cold_bytes_; }
  // A page is old once it has gone unused from one of these calls to the next.
  void Age();
  // Makes up to about `wanted` bytes of the old pages cold, least recently used first. The move
  // copies them to the host, in place of the copies of warmer pages, or else makes room there. It
  // may be empty. None if nothing can be done now.
  std::optional<Move> PlanCooling(int64_t wanted, int64_t max_bytes);
  int64_t free_host_bytes() const { return spill(Tier::kHost).space.free_bytes(); }
  // Whether a move of at least this much could find room.
  bool CanSpill(int64_t bytes) const;

  // To compact the device, take a gap from device(), grow it with these, and give it back.
  ExtentAllocator& device() { return device_; }
  // Needed again after any pin.
  void MarkPinned();
  // Moves pages from the gap's end into other gaps, or else to its start. Empty once the gap has
  // `wanted` bytes, or ends at a page that cannot move.
  Move PlanCompaction(Extent& gap, int64_t wanted, int64_t max_bytes);

  // Ends a move that was planned here.
  void Finish(Move& move, bool succeeded);

 private:
  // A spare copy pays off when its page next leaves the device. Were the oldest to give way first,
  // contexts that take turns would each lose theirs just before that. So every context's pages are
  // spread over this many groups, and the groups give way in order. Most then keep their copies,
  // and only a share of each context is copied out again.
  static constexpr int kSpareGroups = 32;

  struct Spill {
    explicit Spill(int64_t bytes) : space(bytes) {}

    ExtentAllocator space;
    // Pages that lie only here, here and in a remote source, here and somewhere as quick, and here
    // and cold on the device. Each is oldest first, and all but the first count as spare.
    Link sole;
    Link cached;
    std::array<Link, kSpareGroups> spare;
    Link cold;
    int64_t spare_bytes = 0;
  };

  // How much a page needs room in a spill tier. Each takes it from more of the spare copies.
  enum class Need : uint8_t { kAheadOfTime, kNow, kLastResort };

  Spill& spill(Tier tier) { return spills_[tier == Tier::kHost ? 0 : 1]; }
  const Spill& spill(Tier tier) const { return spills_[tier == Tier::kHost ? 0 : 1]; }

  bool IsReady(const PageList& list);
  void Release(Page& page, Link& next_used);
  // Takes it out of the order of use.
  void Unqueue(Page& page);
  bool PutOnDevice(Page& page);
  void TakeOffDevice(Page& page);
  // A change to whether a page's spilled copy is spare goes between these two.
  void UnlistSpilled(Page& page);
  void ListSpilled(Page& page);
  void DropSpilled(Page& page);
  void Free(Place& place);
  void Drop(Page& page);
  // From the front of the queue, until the tier has `bytes` free.
  void DropCopies(Link& queue, Tier tier, int64_t bytes);
  // Spare copies give way to it. Cached ones on the host do so only as a last resort, or if there
  // is no disk to take them.
  bool PlanSpill(Page& page, Tier tier, Move& move, Need need = Need::kNow);
  // To the host, while calls go on reading the page.
  bool PlanCopy(Page& page, Move& move);
  Move PlanDemotion(int64_t max_bytes);

  ExtentAllocator device_;
  absl::flat_hash_map<int64_t, Page*> by_offset_;
  std::array<Spill, 2> spills_;
  // These five together have what is on the device and has no hold, least recently used first. The
  // stranded pages found no room to spill, and are kept apart so that no search passes them again.
  Link stranded_;
  Link cold_;
  Link old_;
  Link aging_;
  Link by_use_;
  int64_t cold_bytes_ = 0;
  Link pinned_;
  // By their link `in_tier`, as they lie in none.
  Link dirty_;
  int64_t dirty_bytes_ = 0;
  int64_t loaded_bytes_ = 0;
  int64_t compactions_ = 0;
  uint64_t stamp_ = 0;
  IdlePages idle_;
  int64_t idle_bytes_ = 0;
  // As Page::is_absent.
  std::atomic<int64_t> absent_ = 0;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_PLACEMENT_H_
