#include "server/contexts/holds.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"

namespace attnd::contexts {

std::string HoldMark(const Id& blob) { return "hold-" + Hex(blob); }

absl::StatusOr<std::shared_ptr<Blob>> Holds::HoldNew(const Id& owner, const BlobInfo& info) {
  return Take({owner, info.id}, info, /*needs_mark=*/true);
}

absl::StatusOr<std::shared_ptr<Blob>> Holds::Hold(const Id& owner, const BlobInfo& info) {
  return Take({owner, info.id}, info, /*needs_mark=*/false);
}

absl::StatusOr<std::shared_ptr<Blob>> Holds::Take(const Key& key, const BlobInfo& info,
                                                  bool needs_mark) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[key];
  if (std::shared_ptr<Blob> blob = entry.blob.lock()) {
    if (blob->info() == info) return blob;
    return absl::DataLossError("two manifests disagree about a blob");
  }
  if (!entry.marked) {
    absl::Status marked = context_->store().Mark(HoldMark(key.id));
    // A store that cannot be written can still be read.
    if (!marked.ok() && (needs_mark || !absl::IsFailedPrecondition(marked))) return marked;
    entry.marked = marked.ok();
  }
  auto blob = std::make_shared<Blob>(context_, key.owner, info, entry.marked);
  entry = {blob, info, entry.marked, ++uses_};
  return blob;
}

absl::StatusOr<std::vector<Key>> Holds::Release() {
  std::vector<std::pair<Key, int64_t>> unused;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [key, entry] : entries_) {
      if (entry.blob.expired()) unused.emplace_back(key, entry.use);
    }
  }
  std::vector<Key> released;
  if (unused.empty()) return released;
  // A sweep that begins after this sees every manifest that was written under these holds.
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> marks, context_->store().ListMarks());
  if (std::ranges::count(marks, kSweepMark) > 0) return released;
  for (const auto& [key, use] : unused) {
    const std::scoped_lock lock(mutex_);
    const auto entry = entries_.find(key);
    if (entry == entries_.end() || entry->second.use != use) continue;
    if (entry->second.marked && !context_->store().Unmark(HoldMark(key.id)).ok()) continue;
    entries_.erase(entry);
    released.push_back(key);
  }
  return released;
}

std::vector<BlobInfo> Holds::InUse(const Id& owner) const {
  std::vector<BlobInfo> blobs;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, entry] : entries_) {
    if (key.owner == owner && !entry.blob.expired()) blobs.push_back(entry.info);
  }
  return blobs;
}

}  // namespace attnd::contexts
