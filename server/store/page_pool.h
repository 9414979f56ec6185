#ifndef ATTND_SERVER_STORE_PAGE_POOL_H_
#define ATTND_SERVER_STORE_PAGE_POOL_H_

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/device/device.h"
#include "server/store/host_budget.h"
#include "server/store/page.h"
#include "server/store/pool_usage.h"

namespace attnd::store {

class PageCopier;
class Pager;
class Placement;

// What the host budget is charged for each page, wherever it lies.
inline constexpr int64_t kPageRecordBytes = 320;

// One pool's own spill tiers.
struct SpillOptions {
  int64_t memory_bytes = 0;
  int64_t disk_bytes = 0;
  std::string folder;
  // A page that no call has used for so long may be copied out ahead of its eviction. It is longer
  // than a model takes for a token.
  std::chrono::microseconds cold_after = std::chrono::milliseconds(500);
};

// The pages of one device's caches, in all their tiers. All pages that a call is given are its own,
// and they must not outlive it. Thread-safe.
class PagePool {
 public:
  PagePool(Device& device, HostBudget& budget, const SpillOptions& spill = {});
  ~PagePool();

  // All of them or none. Their room in the tiers is set aside now, and they get a place when they
  // are first pinned, for writing. They then hold what that memory last held.
  absl::StatusOr<std::vector<PageRef>> Allocate(int64_t count, const PageFormat& format,
                                                const std::shared_ptr<Quota>& quota = nullptr);
  // Pages that lie end to end in a source. They take no room until a call needs them, unless they
  // are still in memory from an earlier source of that name.
  absl::StatusOr<std::vector<PageRef>> FromSource(int64_t count, const PageFormat& format,
                                                  const SourcePlace& first);
  // Whether it keeps that page of a source, though nothing refers to it.
  bool HasIdle(const PageSource& source, int64_t index) const;
  // Says that the pages also lie end to end from `first`, in place of any earlier source. From then
  // on they are dropped and not spilled, count against no quota, and are never written. So every
  // byte of them must be final.
  void SetSource(std::span<const PageRef> pages, const SourcePlace& first);
  std::vector<SourcePlace> SourcesOf(std::span<const PageRef> pages) const;
  // End to end, from wherever they lie. It blocks, but takes no slot and no room on the device.
  absl::Status CopyToHost(std::span<const PageRef> pages, std::span<std::byte> to);

  // While a set is pinned, its pages stay where their units and tables say. See Pager.
  bool TryPin(const PageSet& set);
  void WaitToPin(const PageSet& set, absl::AnyInvocable<void(absl::Status) &&> done);
  bool StopWaiting(const PageSet& set);
  void Unpin(const PageSet& set);
  void Prefetch(const PageSet& set);
  // If not, there is nothing to prefetch. It takes no lock.
  bool has_absent_pages() const;

  // For a device that uses host memory. Has the system supply the `bytes` that will be used first,
  // or what it can by the deadline. No byte changes.
  void Populate(int64_t bytes, absl::Time deadline);

  int64_t capacity() const { return std::ssize(device_->cache_memory()); }
  const Device& device() const { return *device_; }
  // All but `caches`.
  PoolUsage usage() const;

 private:
  friend class PageRef;
  friend struct PageList;

  PageRef MakePage(const PageFormat& format, HostBudget::Lease& lease);
  void Free(Page& page);
  void Dissolve(const PageList& list);
  // These need the lock.
  int64_t UnsavedLimit(int64_t next_size) const;
  absl::Status CheckRoom(int64_t count, int64_t size) const;
  void Discharge(Page& page);

  const Device* device_;
  HostBudget* budget_;
  std::atomic<uint64_t> last_id_ = 0;

  mutable std::mutex mutex_;
  const std::unique_ptr<Placement> placement_;
  // Of the pages that have no source: their bytes, and how many there are of each size.
  int64_t unsaved_bytes_ = 0;
  std::map<int64_t, int64_t> unsaved_sizes_;
  const std::unique_ptr<PageCopier> copier_;
  const std::unique_ptr<Pager> pager_;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_PAGE_POOL_H_
