// A page, and references to it. Its bytes lie in a device's pool, in a spill tier, in a source, or
// in several of those at once.
#ifndef ATTND_SERVER_STORE_PAGE_H_
#define ATTND_SERVER_STORE_PAGE_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "server/device/extent_allocator.h"
#include "server/store/host_budget.h"
#include "server/store/page_format.h"

namespace attnd::store {

class PagePool;
struct Page;
struct PageList;

// Unchanging bytes of pages, outside the pool.
class PageSource {
 public:
  using Name = std::array<uint8_t, 16>;

  // It may run under the pool's lock.
  virtual ~PageSource() = default;
  // Whole consecutive pages. It may block, and several threads call it at once. An error goes to
  // the calls that need those pages.
  virtual absl::Status Read(int64_t offset, std::span<std::byte> to) const = 0;
  // Sources of one name have the same bytes. If it is not all zeros, their pages stay in memory
  // after their last reference, until the room is needed.
  virtual Name name() const { return {}; }
  // If so, it is slower than the spill tiers and may hang, so those keep copies of its pages.
  virtual bool is_remote() const { return false; }
};

struct SourcePlace {
  // Null for none.
  std::shared_ptr<const PageSource> source;
  int64_t offset = 0;
};

enum class Tier : uint8_t { kDevice, kHost, kDisk, kSource };

// Where one copy of a page lies. In a spill tier it may be in pieces, so no room there is stranded.
struct Place {
  Tier tier = Tier::kDevice;
  absl::InlinedVector<Extent, 1> extents;
  // Only on disk.
  uint64_t checksum = 0;
};

// What the pages of one caller may take in all tiers together.
struct Quota {
  explicit Quota(int64_t limit) : limit(limit) {}

  bool Take(int64_t bytes) {
    for (int64_t now = used; now + bytes <= limit;) {
      if (used.compare_exchange_weak(now, now + bytes)) return true;
    }
    return false;
  }

  const int64_t limit;
  std::atomic<int64_t> used = 0;
};

// A member of a circular list, or the list itself, which has neither a page nor a list of pages.
struct Link {
  explicit Link(Page* page = nullptr, const PageList* list = nullptr) : page(page), list(list) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  bool empty() const { return next == this; }
  void Unlink() {
    previous->next = next;
    next->previous = previous;
    previous = next = this;
  }
  // Before a list is at its back.
  void MoveBefore(Link& other) {
    Unlink();
    previous = std::exchange(other.previous, this);
    previous->next = this;
    next = &other;
  }

  Page* const page;
  const PageList* const list;
  Link* previous = this;
  Link* next = this;
};

struct Page {
  static constexpr int64_t kOffDevice = -1;

  Page(uint64_t id, const PageFormat& format, PagePool& pool)
      : id(id), format(format), size(RoundUp(BytesOf(format), kPoolUnit)), pool(&pool) {}

  bool on_device() const { return offset != kOffDevice; }
  bool is_ready() const { return on_device() && !moving; }
  bool is_spilled() const { return !spilled.extents.empty(); }
  // If so, it keeps all the copies that it has.
  bool is_busy() const { return moving || readers > 0; }
  // Whether a call may find it missing from the device.
  bool is_absent() const { return !on_device() && !blank && !idle; }
  void AssignSource(SourcePlace place) {
    source_name = place.source->name();
    is_remote = place.source->is_remote();
    source = std::move(place);
    has_source = true;
  }
  // For each WeakPageRef, and for the pool once it is done with the page.
  void DropKeeper();

  // Never used again in its pool, and the same wherever the page lies.
  const uint64_t id;
  const PageFormat format;
  // The room that it takes in any tier.
  const int64_t size;
  PagePool* const pool;
  std::atomic<int32_t> references = 1;
  // Of this record.
  std::atomic<int32_t> keepers = 1;
  std::atomic<bool> has_source = false;

  // The rest belongs to the pool's lock.
  //
  // Nothing has written to it, so there is nothing to copy.
  bool blank = false;
  // A copy is taking it to, from or across the device, or to the disk.
  bool moving = false;
  // As PageSource::is_remote.
  bool is_remote = false;
  // Its spilled copy is not its only one.
  bool is_spare = false;
  // It has no references, and goes once nothing below needs it.
  bool dead = false;
  // It is dead, but kept in case its source is opened again. It has let go of that source.
  bool idle = false;
  // It is among the next to leave the device, and has been copied for that.
  bool is_cold = false;
  // Holds keep it on the device. Pins are holds that also keep it at its offset.
  int32_t holds = 0;
  int32_t pins = 0;
  // Copies to the host.
  int32_t readers = 0;
  // Marks it as seen in one pass over many pages.
  uint64_t stamp = 0;
  int64_t offset = kOffDevice;
  Place spilled;
  SourcePlace source;
  // All zeros unless it may become idle.
  PageSource::Name source_name{};
  Link by_use{this};
  Link in_tier{this};
  std::shared_ptr<Quota> quota;
  HostBudget::Lease lease;
};

// One reference to a page, or to none. The page is freed with its last.
class PageRef {
 public:
  PageRef() = default;
  PageRef(const PageRef& other) : page_(other.page_) {
    if (page_ != nullptr) page_->references.fetch_add(1, std::memory_order_relaxed);
  }
  PageRef(PageRef&& other) noexcept : page_(std::exchange(other.page_, nullptr)) {}
  PageRef& operator=(PageRef other) noexcept {
    std::swap(page_, other.page_);
    return *this;
  }
  ~PageRef();

  explicit operator bool() const { return page_ != nullptr; }
  bool operator==(const PageRef&) const = default;
  uint64_t id() const { return page_->id; }
  int64_t bytes() const { return BytesOf(page_->format); }
  PagePool& pool() const { return *page_->pool; }
  // If so, it may be written in place. A source counts as another reference.
  bool is_only_reference() const {
    return page_ != nullptr && page_->references == 1 && !page_->has_source;
  }
  // Where it lies, as a kernel's page table says it. Only while it is pinned.
  int32_t unit() const { return static_cast<int32_t>(page_->offset / kPoolUnit); }

 private:
  friend class PagePool;
  friend class Placement;
  friend class WeakPageRef;
  friend struct PageSet;
  explicit PageRef(Page* page) : page_(page) {}

  Page* page_ = nullptr;
};

// Finds a page that has a source for as long as something else refers to it. It may outlive the
// pool, and keeps the page's record until then.
class WeakPageRef {
 public:
  WeakPageRef() = default;
  explicit WeakPageRef(const PageRef& page) : WeakPageRef(page.page_) {}
  WeakPageRef(const WeakPageRef& other) : WeakPageRef(other.page_) {}
  WeakPageRef(WeakPageRef&& other) noexcept : page_(std::exchange(other.page_, nullptr)) {}
  WeakPageRef& operator=(WeakPageRef other) noexcept {
    std::swap(page_, other.page_);
    return *this;
  }
  ~WeakPageRef() {
    if (page_ != nullptr) page_->DropKeeper();
  }

  PageRef Lock() const {
    for (int32_t count = page_ != nullptr ? page_->references.load() : 0; count > 0;) {
      if (page_->references.compare_exchange_weak(count, count + 1)) return PageRef(page_);
    }
    return {};
  }

 private:
  explicit WeakPageRef(Page* page) : page_(page) {
    if (page_ != nullptr) page_->keepers.fetch_add(1, std::memory_order_relaxed);
  }

  Page* page_ = nullptr;
};

// At least one page, all of one pool. They never change, so it is replaced when one comes or goes.
// It is pinned and ages as a whole, and so a step touches none of them.
struct PageList {
  ~PageList();

  std::vector<PageRef> pages;
  HostBudget::Lease lease;

  // Their units, while it is pinned. It and the rest belong to the pool's lock.
  mutable std::vector<int32_t> table;
  // How many compactions there had been when the table was made.
  mutable int64_t compactions = 0;
  mutable int32_t pins = 0;
  // It is linked while it has a hold on each page.
  mutable Link by_use{nullptr, this};
};

// What one call needs on one device. Something else must keep it all alive.
struct PageSet {
  void Add(const PageList* list) {
    if (list != nullptr) lists.push_back(list);
  }
  void Add(const PageRef& page) {
    if (page) pages.push_back(page.page_);
  }
  void AddWritten(const PageRef& page) { written.push_back(page.page_); }

  absl::InlinedVector<const PageList*, 1> lists;
  absl::InlinedVector<Page*, 2> pages;
  absl::InlinedVector<Page*, 2> written;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_PAGE_H_
