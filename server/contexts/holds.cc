#include "server/contexts/holds.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"

namespace attnd::contexts {

std::string HoldMark(const Id& blob) { return "hold-" + Hex(blob); }

absl::StatusOr<Holds::Blobs> Holds::HoldNew(const Id& owner, std::span<const BlobInfo> infos) {
  return Take(owner, infos, /*needs_marks=*/true);
}

absl::StatusOr<Holds::Blobs> Holds::Hold(const Id& owner, std::span<const BlobInfo> infos) {
  return Take(owner, infos, /*needs_marks=*/false);
}

absl::StatusOr<Holds::Blobs> Holds::Take(const Id& owner, std::span<const BlobInfo> infos,
                                         bool needs_marks) {
  const std::shared_lock marking(marking_);
  std::unique_lock lock(mutex_);
  std::vector<Id> unmarked;
  std::vector<std::string> marks;
  for (const BlobInfo& info : infos) {
    Entry& entry = entries_[{owner, info.id}];
    entry.use = ++uses_;
    if (entry.term == context_->store().Term()) continue;
    unmarked.push_back(info.id);
    marks.push_back(HoldMark(info.id));
  }
  if (!marks.empty()) {
    lock.unlock();
    const absl::StatusOr<int64_t> term = context_->store().MarkAll(marks);
    lock.lock();
    if (term.ok()) {
      for (const Id& id : unmarked) entries_.at({owner, id}).term = *term;
    } else if (needs_marks || !absl::IsFailedPrecondition(term.status())) {
      // A store that cannot be written can still be read.
      return term.status();
    }
  }
  Blobs blobs;
  for (const BlobInfo& info : infos) {
    Entry& entry = entries_.at({owner, info.id});
    std::shared_ptr<Blob>& blob = blobs.emplace_back(entry.blob.lock());
    if (blob == nullptr) {
      entry.blob = blob = std::make_shared<Blob>(context_, owner, info, entry.term);
      entry.info = info;
    }
    if (blob->info() != info) return absl::DataLossError("two manifests disagree about a blob");
  }
  return blobs;
}

absl::StatusOr<std::vector<Key>> Holds::Release() {
  std::vector<std::pair<Key, int64_t>> unused;
  {
    // With marking_, or a blob that Take is still marking would look unused.
    const std::scoped_lock lock(marking_, mutex_);
    for (const auto& [key, entry] : entries_) {
      if (entry.blob.expired()) unused.emplace_back(key, entry.use);
    }
  }
  std::vector<Key> released;
  if (unused.empty()) return released;
  // A sweep that begins after this sees every manifest that was written under these holds.
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> shown, context_->store().ListMarks());
  if (std::ranges::count(shown, kSweepMark) > 0) return released;

  const std::scoped_lock marking(marking_);
  std::unique_lock lock(mutex_);
  std::vector<std::string> marks;
  for (const auto& [key, use] : unused) {
    const auto entry = entries_.find(key);
    if (entry == entries_.end() || entry->second.use != use) continue;
    entry->second.term.reset();
    released.push_back(key);
    marks.push_back(HoldMark(key.id));
  }
  lock.unlock();
  absl::Status unmarked = context_->store().UnmarkAll(marks);
  if (!unmarked.ok() && !absl::IsFailedPrecondition(unmarked)) return unmarked;
  lock.lock();
  for (const Key& key : released) entries_.erase(key);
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
