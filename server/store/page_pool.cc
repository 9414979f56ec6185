#include "server/store/page_pool.h"

#include <iterator>
#include <memory>

#include "absl/strings/str_cat.h"

namespace attnd::store {

PageRef::~PageRef() {
  if (page_ != nullptr && --page_->references == 0) page_->pool->Free(page_);
}

absl::StatusOr<std::vector<PageRef>> PagePool::Allocate(int64_t count, const PageFormat& format) {
  const int64_t bytes = RoundUp(std::visit([](auto of) { return of.bytes(); }, format), kPoolUnit);
  // Declared first, so that after a failure the pages go back once the lock is free.
  std::vector<PageRef> pages;
  const std::scoped_lock lock(mutex_);
  const int64_t free = capacity() - used_;
  const bool enough = count <= free / bytes;
  while (enough && std::ssize(pages) < count) {
    const std::span<std::byte> place = arena_.AllocateBestFit(bytes);
    if (place.empty()) break;
    used_ += bytes;
    pages.push_back(
        PageRef(new Page{.id = ++last_id_, .format = format, .pool = this, .place = place}));
  }
  if (std::ssize(pages) == count) return pages;
  return absl::ResourceExhaustedError(absl::StrCat(
      "a cache needs ", count, " x ", bytes, " more bytes, but the pool on ", device_->name(),
      " has ", free, enough ? ", in smaller pieces," : "", " free of ", capacity(),
      " (--cache-memory); nothing is evicted, so close or truncate a cache"));
}

absl::Status PagePool::Move(const PageRef& page, Copier copy) {
  const std::scoped_lock lock(mutex_);
  if (pins_ > 0) return absl::FailedPreconditionError("the page is pinned");
  std::span<std::byte> spare = arena_.AllocateBestFit(std::ssize(page.page_->place));
  if (spare.empty()) return absl::ResourceExhaustedError("the page has nowhere to go");
  absl::Status copied = copy(page.page_->place, spare.data());
  if (copied.ok()) std::swap(page.page_->place, spare);
  arena_.Free(spare);
  ++moves_;
  return copied;
}

void PagePool::Free(Page* page) {
  const std::unique_ptr<Page> last(page);
  const std::scoped_lock lock(mutex_);
  arena_.Free(page->place);
  used_ -= std::ssize(page->place);
}

int64_t PagePool::used() const {
  const std::scoped_lock lock(mutex_);
  return used_;
}

Pins::~Pins() {
  if (pool_ == nullptr) return;
  const std::scoped_lock lock(pool_->mutex_);
  --pool_->pins_;
}

std::byte* Pins::Address(const PageRef& page) {
  if (page && pool_ == nullptr) {
    pool_ = page.page_->pool;
    const std::scoped_lock lock(pool_->mutex_);
    ++pool_->pins_;
  }
  return page ? page.page_->place.data() : nullptr;
}

int32_t Pins::Unit(const PageRef& page) {
  const std::byte* place = Address(page);
  return static_cast<int32_t>((place - pool_->arena_.start()) / kPoolUnit);
}

std::span<const int32_t> Pins::Table(const PageList& list) {
  if (pool_ == nullptr) Address(list.pages.front());
  const std::scoped_lock lock(pool_->mutex_);
  if (std::exchange(list.moves, pool_->moves_) != pool_->moves_) {
    list.table.clear();
    for (const PageRef& page : list.pages) list.table.push_back(Unit(page));
  }
  return list.table;
}

}  // namespace attnd::store
