#include "server/store/page_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/integer_math.h"
#include "server/store/pager.h"

namespace attnd::store {
namespace {

static_assert(sizeof(Page) <= kPageRecordBytes);
// Some microseconds of work.
constexpr int kPagesForALock = 256;

}  // namespace

void Page::DropKeeper() {
  if (--keepers == 0) delete this;
}

PageRef::~PageRef() {
  if (page_ != nullptr && --page_->references == 0) page_->pool->Free(*page_);
}

PageList::~PageList() {
  if (!pages.empty()) pages.front().pool().Dissolve(*this);
}

PagePool::PagePool(Device& device, HostBudget& budget, const SpillOptions& spill)
    : device_(&device),
      budget_(&budget),
      placement_(std::make_unique<Placement>(std::ssize(device.cache_memory()), spill.memory_bytes,
                                             spill.disk_bytes)),
      copier_(std::make_unique<PageCopier>(device, spill.memory_bytes, spill.folder,
                                           Pager::MoveBytes(std::ssize(device.cache_memory())))),
      pager_(std::make_unique<Pager>(mutex_, *placement_, *copier_, device.name(),
                                     spill.cold_after)) {}

PagePool::~PagePool() = default;

absl::StatusOr<std::vector<PageRef>> PagePool::Allocate(int64_t count, const PageFormat& format,
                                                        const std::shared_ptr<Quota>& quota) {
  auto lock = pager_->LockForCall();
  const int64_t size = RoundUp(BytesOf(format), kPoolUnit);
  ABSL_RETURN_IF_ERROR(CheckRoom(count, size));
  ABSL_ASSIGN_OR_RETURN(HostBudget::Lease lease, budget_->Take(count * kPageRecordBytes));
  if (quota != nullptr && !quota->Take(count * size)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a cache needs ", count * size, " more bytes, but its caller's caches have ",
                     quota->used.load(), " of the limit of ", quota->limit,
                     " (--max-cached-bytes-per-caller); close, truncate or save a cache"));
  }
  unsaved_bytes_ += count * size;
  if (count > 0) unsaved_sizes_[size] += count;
  lock.unlock();
  std::vector<PageRef> pages(count);
  for (PageRef& page : pages) {
    page = MakePage(format, lease);
    page.page_->blank = true;
    page.page_->quota = quota;
  }
  return pages;
}

absl::StatusOr<std::vector<PageRef>> PagePool::FromSource(int64_t count, const PageFormat& format,
                                                          const SourcePlace& first) {
  ABSL_ASSIGN_OR_RETURN(HostBudget::Lease lease, budget_->Take(count * kPageRecordBytes));
  std::vector<PageRef> pages(count);
  const int64_t bytes = BytesOf(format);
  const int64_t first_index = first.offset / bytes;
  const PageSource::Name name = first.source->name();
  // In parts, between which steps can have the lock.
  for (int64_t i = 0; i < count;) {
    const auto lock = pager_->LockForCall();
    for (const int64_t end = std::min(count, i + kPagesForALock); i < end; ++i) {
      Page* idle = placement_->idle().Find(name, first_index + i);
      if (idle == nullptr || idle->format != format) continue;
      placement_->Revive(*idle, {first.source, first.offset + i * bytes});
      pages[i].page_ = idle;
    }
  }
  int64_t made = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (pages[i]) continue;
    pages[i] = MakePage(format, lease);
    pages[i].page_->AssignSource({first.source, first.offset + i * bytes});
    ++made;
  }
  placement_->AddAbsent(made);
  return pages;
}

bool PagePool::HasIdle(const PageSource& source, int64_t index) const {
  const auto lock = pager_->LockForCall();
  return placement_->idle().Find(source.name(), index) != nullptr;
}

PageRef PagePool::MakePage(const PageFormat& format, HostBudget::Lease& lease) {
  PageRef page(new Page(++last_id_, format, *this));
  page.page_->lease = lease.Split(kPageRecordBytes);
  return page;
}

// Pages must be able to change places when all is full. With room for three of the largest, one of
// the three tiers always has room for any.
int64_t PagePool::UnsavedLimit(int64_t next_size) const {
  const int64_t largest =
      std::max(next_size, unsaved_sizes_.empty() ? 0 : unsaved_sizes_.rbegin()->first);
  const int64_t spill = placement_->usage(Tier::kHost).bytes + placement_->usage(Tier::kDisk).bytes;
  return placement_->usage(Tier::kDevice).bytes + std::max<int64_t>(0, spill - 3 * largest);
}

absl::Status PagePool::CheckRoom(int64_t count, int64_t size) const {
  const int64_t capacity = placement_->usage(Tier::kDevice).bytes;
  const int64_t limit = UnsavedLimit(size);
  if (count > (limit - unsaved_bytes_) / size) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a cache needs ", count, " x ", size, " more bytes, but the tiers of ", device_->name(),
        " have ", std::max<int64_t>(0, limit - unsaved_bytes_), " free of ", limit,
        " (--cache-memory, --spill-memory, --spill-disk); close or truncate a cache"));
  }
  return count * size > capacity ? pager_->TooLarge(count * size) : absl::OkStatus();
}

void PagePool::Discharge(Page& page) {
  if (page.has_source) return;
  unsaved_bytes_ -= page.size;
  if (const auto count = unsaved_sizes_.find(page.size); --count->second == 0) {
    unsaved_sizes_.erase(count);
  }
  if (page.quota != nullptr) std::exchange(page.quota, nullptr)->used -= page.size;
}

void PagePool::SetSource(std::span<const PageRef> pages, const SourcePlace& first) {
  const auto lock = pager_->LockForCall();
  for (int64_t offset = first.offset; const PageRef& page : pages) {
    Discharge(*page.page_);
    placement_->SetSource(*page.page_,
                          {first.source, std::exchange(offset, offset + page.bytes())});
  }
  pager_->NoteRoom();
}

std::vector<SourcePlace> PagePool::SourcesOf(std::span<const PageRef> pages) const {
  std::vector<SourcePlace> places;
  places.reserve(pages.size());
  // In parts, between which steps can have the lock.
  while (places.size() < pages.size()) {
    const auto lock = pager_->LockForCall();
    for (int i = 0; i < kPagesForALock && places.size() < pages.size(); ++i) {
      places.push_back(pages[places.size()].page_->source);
    }
  }
  return places;
}

absl::Status PagePool::CopyToHost(std::span<const PageRef> pages, std::span<std::byte> to) {
  const int64_t max_bytes = Pager::MoveBytes(capacity());
  while (!pages.empty()) {
    Move part;
    std::unique_lock lock(mutex_);
    for (const PageRef& page : pages) {
      if (!part.has_room_for(*page.page_, max_bytes)) break;
      part.pages.push_back(page.page_);
      part.from.push_back(pager_->BeginReading(*page.page_, lock));
      part.bytes += page.page_->size;
    }
    lock.unlock();
    const absl::Status status = copier_->Read(part.from, [&](const std::byte* from) {
      for (const Page* page : part.pages) {
        const size_t bytes = BytesOf(page->format);
        if (to.size() < bytes) return absl::InternalError("the pages do not fit their buffer");
        std::memcpy(to.data(), std::exchange(from, from + page->size), bytes);
        to = to.subspan(bytes);
      }
      return absl::OkStatus();
    });
    lock.lock();
    for (Page* page : part.pages) pager_->EndReading(*page);
    ABSL_RETURN_IF_ERROR(status);
    pages = pages.subspan(part.pages.size());
  }
  return absl::OkStatus();
}

bool PagePool::TryPin(const PageSet& set) {
  const auto lock = pager_->LockForCall();
  return pager_->TryPin(set);
}

void PagePool::WaitToPin(const PageSet& set, Pager::Done done) {
  const auto lock = pager_->LockForCall();
  pager_->Wait(set, std::move(done));
}

bool PagePool::StopWaiting(const PageSet& set) {
  const auto lock = pager_->LockForCall();
  return pager_->StopWaiting(set);
}

void PagePool::Unpin(const PageSet& set) {
  const auto lock = pager_->LockForCall();
  placement_->Unpin(set);
  pager_->NoteRoom();
}

void PagePool::Prefetch(const PageSet& set) {
  const auto lock = pager_->LockForCall();
  pager_->Prefetch(set);
}

bool PagePool::has_absent_pages() const { return placement_->has_absent_pages(); }

void PagePool::Populate(int64_t bytes, absl::Time deadline) {
  constexpr int64_t kPieceBytes = int64_t{16} << 20;
  // Linux 5.14's MADV_POPULATE_WRITE, which older headers lack and older kernels refuse.
  constexpr int kPopulateWrite = 23;
  const int64_t end = std::min(bytes, capacity());
  cpu::ThreadPool threads(std::min(cpu::UsableProcessors(), 8));
  threads.ParallelFor(CeilDiv(end, kPieceBytes), [&](int64_t piece) {
    if (absl::Now() > deadline) return;
    const int64_t at = piece * kPieceBytes;
    madvise(&device_->cache_memory()[at], std::min(kPieceBytes, end - at), kPopulateWrite);
  });
}

void PagePool::Free(Page& page) {
  const auto lock = pager_->LockForCall();
  Discharge(page);
  page.dead = true;
  // Idle pages' records must leave most of the budget to caches.
  if (budget_->used() > budget_->limit() / 4) page.source_name = {};
  placement_->Reap(page);
  pager_->NoteRoom();
}

void PagePool::Dissolve(const PageList& list) {
  const auto lock = pager_->LockForCall();
  placement_->Dissolve(list);
}

PoolUsage PagePool::usage() const {
  const auto lock = pager_->LockForCall();
  const TierUsage device = placement_->usage(Tier::kDevice);
  return {.bytes = device.bytes,
          .used_bytes = device.used_bytes,
          .spill_memory = placement_->usage(Tier::kHost),
          .spill_disk = placement_->usage(Tier::kDisk),
          .unsaved = {UnsavedLimit(0), unsaved_bytes_},
          .paging = pager_->counts()};
}

}  // namespace attnd::store
