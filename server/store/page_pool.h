#ifndef ATTND_SERVER_STORE_PAGE_POOL_H_
#define ATTND_SERVER_STORE_PAGE_POOL_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/device/arena.h"
#include "server/device/device.h"
#include "server/store/host_budget.h"
#include "server/store/page_format.h"

namespace attnd::store {

class PagePool;

struct Page {
  // Never used again in its pool, and the same wherever the page lies.
  const uint64_t id;
  const PageFormat format;
  PagePool* const pool;
  std::atomic<int32_t> references = 1;
  // It does not change while the pool has pins.
  std::span<std::byte> place;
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
  // If so, it may be written in place.
  bool is_only_reference() const { return page_ != nullptr && page_->references == 1; }

 private:
  friend class PagePool;
  friend class Pins;
  explicit PageRef(Page* page) : page_(page) {}

  Page* page_ = nullptr;
};

// Its pages never change, so it is replaced when one comes or goes.
struct PageList {
  std::vector<PageRef> pages;
  HostBudget::Lease lease;
  // Their places after so many of the pool's moves, so that a step touches none of them.
  mutable std::vector<int32_t> table;
  mutable int64_t moves = -1;
};

// Shares out one device's memory for caches. Pages must not outlive it. Thread-safe.
class PagePool {
 public:
  using Copier = absl::FunctionRef<absl::Status(std::span<const std::byte> from, std::byte* to)>;

  explicit PagePool(const Device& device) : device_(&device), arena_(device.cache_memory()) {}

  // All of them or none. Each starts on a kPoolUnit, and holds what that memory last held.
  absl::StatusOr<std::vector<PageRef>> Allocate(int64_t count, const PageFormat& format);
  // Gives a page a new place, if there are no pins. Pinning waits meanwhile.
  absl::Status Move(const PageRef& page, Copier copy);

  const Device& device() const { return *device_; }
  int64_t capacity() const { return arena_.capacity(); }
  int64_t used() const;

 private:
  friend class PageRef;
  friend class Pins;

  void Free(Page* page);

  const Device* device_;
  mutable std::mutex mutex_;
  Arena arena_;
  int64_t used_ = 0;
  uint64_t last_id_ = 0;
  int64_t pins_ = 0;
  int64_t moves_ = 0;
};

// The only way to learn where pages lie. They stay there until this is destroyed, so a batch keeps
// one while the device works. The references must outlive it, and be to pages of one pool.
class Pins {
 public:
  Pins() = default;
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins();

  // Null for no page.
  std::byte* Address(const PageRef& page);
  // As a kernel's page table names it.
  int32_t Unit(const PageRef& page);
  std::span<const int32_t> Table(const PageList& list);

 private:
  PagePool* pool_ = nullptr;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_PAGE_POOL_H_
