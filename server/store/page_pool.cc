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
  if (page.page_->pins > 0) return absl::FailedPreconditionError("the page is pinned");
  std::span<std::byte> spare = arena_.AllocateBestFit(std::ssize(page.page_->place));
  if (spare.empty()) return absl::ResourceExhaustedError("the page has nowhere to go");
  absl::Status copied = copy(page.page_->place, spare.data());
  if (copied.ok()) std::swap(page.page_->place, spare);
  arena_.Free(spare);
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

void Pins::Pin(std::span<const PageRef> pages, auto visit) {
  if (pages.empty() || !pages.front()) return;
  pool_ = pages.front().page_->pool;
  pinned_.push_back(pages);
  const std::scoped_lock lock(pool_->mutex_);
  for (const PageRef& page : pages) {
    ++page.page_->pins;
    visit(page.page_->place.data());
  }
}

Pins::~Pins() {
  if (pool_ == nullptr) return;
  const std::scoped_lock lock(pool_->mutex_);
  for (const std::span<const PageRef> pages : pinned_) {
    for (const PageRef& page : pages) --page.page_->pins;
  }
}

std::byte* Pins::Address(const PageRef& page) {
  std::byte* address = nullptr;
  Pin({&page, 1}, [&](std::byte* place) { address = place; });
  return address;
}

void Pins::Resolve(std::span<const PageRef> pages, std::vector<int32_t>& table) {
  Pin(pages, [&](const std::byte* place) {
    table.push_back(static_cast<int32_t>((place - pool_->arena_.start()) / kPoolUnit));
  });
}

}  // namespace attnd::store
