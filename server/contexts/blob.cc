#include "server/contexts/blob.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/store/digest.h"

namespace attnd::contexts {

uint64_t PageChecksum(const Id& blob, int32_t index, std::span<const std::byte> page) {
  return store::ChecksumOf(page, store::ChecksumOf(std::as_bytes(std::span(blob)), index));
}

std::optional<int32_t> BlobContext::DamagedPage(const Key& blob) const {
  const std::scoped_lock lock(mutex_);
  const auto found = damaged_.find(blob);
  return found == damaged_.end() ? std::nullopt : std::optional(found->second);
}

void BlobContext::SetDamagedPage(const Key& blob, std::optional<int32_t> page) {
  const std::scoped_lock lock(mutex_);
  if (page) {
    damaged_[blob] = *page;
  } else {
    damaged_.erase(blob);
  }
}

absl::Status Blob::ReadRange(int64_t offset, std::span<std::byte> to) const {
  const absl::StatusOr<int64_t> size = context_->store().Get(key_.In(kBlobFolder), offset, to);
  if (absl::IsNotFound(size.status())) return absl::DataLossError("a blob is missing");
  if (!size.ok() || *size == info_.bytes()) return size.status();
  return absl::DataLossError(absl::StrCat("a blob has ", *size, " bytes, not ", info_.bytes()));
}

absl::StatusOr<std::shared_ptr<const std::vector<uint64_t>>> Blob::Checksums() const {
  const std::scoped_lock lock(checksums_mutex_);
  if (checksums_ == nullptr) {
    std::vector<uint64_t> read(info_.pages);
    ABSL_RETURN_IF_ERROR(ReadRange(info_.data_bytes(), std::as_writable_bytes(std::span(read))));
    checksums_ = std::make_shared<const std::vector<uint64_t>>(std::move(read));
  }
  return checksums_;
}

// Leaves `index` at the page that failed.
absl::Status Blob::ReadPages(int32_t& index, std::span<std::byte> to) const {
  ABSL_ASSIGN_OR_RETURN(const auto checksums, Checksums());
  ABSL_RETURN_IF_ERROR(ReadRange(index * info_.page_bytes, to));
  context_->read_bytes += std::ssize(to);
  for (; !to.empty(); to = to.subspan(info_.page_bytes), ++index) {
    if (PageChecksum(key_.id, index, to.first(info_.page_bytes)) != (*checksums)[index]) {
      return absl::DataLossError("a page fails its checksum");
    }
  }
  return absl::OkStatus();
}

absl::Status Blob::Read(int64_t offset, std::span<std::byte> to) const {
  auto index = static_cast<int32_t>(offset / info_.page_bytes);
  absl::Status status = ReadPages(index, to);
  if (!absl::IsDataLoss(status)) return status;
  if (!context_->DamagedPage(key_)) {
    ABSL_LOG(ERROR) << context_->store().Locate(key_.In(kBlobFolder))
                    << " is damaged: " << status.message();
  }
  context_->SetDamagedPage(key_, index);
  // It may be the checksums that are wrong.
  const std::scoped_lock lock(checksums_mutex_);
  checksums_ = nullptr;
  return absl::DataLossError(absl::StrCat("a saved context is damaged on disk: ", status.message(),
                                          "; compute it again and save it with replace"));
}

absl::Status Blob::CheckKnownDamage() const {
  const std::optional<int32_t> index = context_->DamagedPage(key_);
  if (!index) return absl::OkStatus();
  std::vector<std::byte> page(info_.page_bytes);
  ABSL_RETURN_IF_ERROR(Read(std::min(*index, info_.pages - 1) * info_.page_bytes, page));
  context_->SetDamagedPage(key_, std::nullopt);
  return absl::OkStatus();
}

absl::Status Blob::Check() const {
  if (absl::Status there = ReadRange(0, {}); absl::IsDataLoss(there)) {
    context_->SetDamagedPage(key_, 0);
  } else if (!there.ok()) {
    return there;
  }
  return CheckKnownDamage();
}

std::vector<store::WeakPageRef>& Blob::PagesIn(store::PagePool& pool) {
  return pages_.try_emplace(&pool, info_.pages).first->second;
}

absl::Status Blob::AppendPages(store::PagePool& pool, const store::PageFormat& format,
                               int32_t first, int32_t count, std::vector<store::PageRef>& pages) {
  const std::scoped_lock lock(pages_mutex_);
  std::vector<store::WeakPageRef>& known = PagesIn(pool);
  for (int32_t index = first, end = first + count; index < end;) {
    store::PageRef next;
    int32_t missing = 0;
    while (index + missing < end && !(next = known[index + missing].Lock())) ++missing;
    if (missing > 0) {
      ABSL_ASSIGN_OR_RETURN(
          std::vector<store::PageRef> made,
          pool.FromSource(missing, format, {shared_from_this(), index * info_.page_bytes}));
      for (store::PageRef& page : made) {
        known[index++] = store::WeakPageRef(page);
        pages.push_back(std::move(page));
      }
    }
    if (next) pages.push_back(std::move(next));
    ++index;
  }
  return absl::OkStatus();
}

void Blob::Adopt(int32_t index, const store::PageRef& page) {
  page.pool().SetSource({&page, 1}, {shared_from_this(), index * info_.page_bytes});
  const std::scoped_lock lock(pages_mutex_);
  PagesIn(page.pool())[index] = store::WeakPageRef(page);
}

store::PagePool* Blob::PoolWith(int32_t index) {
  const std::scoped_lock lock(pages_mutex_);
  for (const auto& [pool, pages] : pages_) {
    if (pages[index].Lock()) return pool;
  }
  return nullptr;
}

}  // namespace attnd::contexts
