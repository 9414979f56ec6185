#include "server/contexts/owner_index.h"

#include <algorithm>
#include <thread>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/bind_front.h"
#include "absl/log/absl_log.h"
#include "absl/strings/str_cat.h"
#include "server/contexts/checksum.h"

namespace attnd::contexts {

void OwnerIndex::Reload(const Id& id) {
  const std::scoped_lock lock(mutex_);
  Load(id, "", ReadHead(id));
}

// The lock is taken for each, so that a search need not wait for all.
void OwnerIndex::Reconcile(const absl::flat_hash_map<Id, std::string>& listed) {
  std::vector<std::pair<Id, std::string>> unknown;
  for (const auto& [id, version] : listed) {
    const std::scoped_lock lock(mutex_);
    const auto known = entries_.find(id);
    if (known == entries_.end()) {
      unknown.emplace_back(id, version);
    } else if (version.empty() || known->second.version != version) {
      Load(id, version, ReadHead(id));
    }
  }
  LoadNew(unknown);
  std::vector<Id> unlisted;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [id, entry] : entries_) {
      if (!listed.contains(id)) unlisted.push_back(id);
    }
  }
  // It may have been saved since the listing.
  for (const Id& id : unlisted) Reload(id);
}

void OwnerIndex::NoteDamage(const Id& id) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  Unindex(found->second);
  if (!std::exchange(found->second.damaged, true)) ++usage_.damaged;
}

absl::StatusOr<StoredManifest> OwnerIndex::ReadHead(const Id& id) const {
  return ReadManifest(*store_, {owner_, id}, Extent::kHead);
}

// Several at once, since at start-up each read waits for the disk. One that is deleted meanwhile
// stays known until the next listing.
void OwnerIndex::LoadNew(std::span<const std::pair<Id, std::string>> listed) {
  constexpr size_t kMaxMoreThreads = 7;
  constexpr size_t kReadsForAThread = 128;
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < listed.size(); i = next++) {
      const auto& [id, version] = listed[i];
      absl::StatusOr<StoredManifest> stored = ReadHead(id);
      const std::scoped_lock lock(mutex_);
      if (!entries_.contains(id)) Load(id, version, std::move(stored));
    }
  };
  std::vector<std::jthread> threads(std::min(kMaxMoreThreads, listed.size() / kReadsForAThread));
  for (std::jthread& thread : threads) thread = std::jthread(work);
  work();
}

void OwnerIndex::Load(const Id& id, const std::string& version,
                      absl::StatusOr<StoredManifest> stored) {
  if (absl::IsNotFound(stored.status())) return Remove(id);
  const auto known = entries_.find(id);
  if (known != entries_.end() && stored.ok() && !known->second.name.empty() &&
      known->second.head_checksum == stored->head_checksum &&
      (known->second.node != nullptr || known->second.length == 0)) {
    known->second.version = version;
    return;
  }
  Entry entry;
  entry.id = id;
  entry.version = version;
  if (stored.ok()) {
    Manifest& head = stored->head;
    entry.length = head.token_count;
    entry.chain = std::move(head.token_chain);
    entry.name = std::move(head.name);
    entry.model = std::move(head.model);
    entry.whole_only = head.whole_only;
    entry.head_checksum = stored->head_checksum;
    entry.head_bytes = stored->head_bytes;
    entry.bytes = stored->head_bytes + head.tail_bytes();
    entry.blobs = std::move(head.blobs);
  } else if (known == entries_.end() || !known->second.name.empty()) {
    ABSL_LOG(ERROR) << "cannot use " << store_->Locate(Key{owner_, id}.In(kManifestFolder)) << ": "
                    << stored.status().message()
                    << "; while that lasts, none of its owner's blobs is swept";
  }
  Remove(id);
  Add(std::move(entry));
  if (!stored.ok()) NoteFailure(entries_.at(id), stored.status());
}

void OwnerIndex::NoteFailure(Entry& entry, const absl::Status& status) {
  if (absl::IsUnavailable(status)) {
    entry.version.clear();
    chores_->refresh = true;
  } else if (absl::IsDataLoss(status) && !std::exchange(entry.damaged, true)) {
    ++usage_.damaged;
  }
}

void OwnerIndex::Add(Entry added) {
  const Id id = added.id;
  Entry& entry = entries_[id] = std::move(added);
  ++usage_.contexts;
  usage_.bytes += entry.bytes;
  for (const BlobInfo& blob : entry.blobs) {
    if (++blobs_[blob.id] == 1) usage_.bytes += blob.bytes();
  }
  if (!entry.name.empty()) names_[entry.name] = id;
  if (entry.length > 0) Index(entry);
}

void OwnerIndex::Remove(const Id& id) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  Unindex(entry);
  names_.erase(entry.name);
  for (const BlobInfo& blob : entry.blobs) {
    if (--blobs_[blob.id] > 0) continue;
    blobs_.erase(blob.id);
    usage_.bytes -= blob.bytes();
  }
  --usage_.contexts;
  usage_.bytes -= entry.bytes;
  usage_.damaged -= entry.damaged ? 1 : 0;
  entries_.erase(found);
  chores_->sweep = true;
}

void OwnerIndex::Index(Entry& entry) {
  const TreeKey key = {entry.model, entry.whole_only};
  const auto read = absl::bind_front(&OwnerIndex::ReadBlock, this);
  for (PrefixTree::Sequence* failed = trees_[key].Insert(entry, read);
       failed != nullptr && failed != &entry; failed = trees_[key].Insert(entry, read)) {
    Unindex(static_cast<Entry&>(*failed));
  }
  if (trees_[key].empty()) trees_.erase(key);
}

void OwnerIndex::Unindex(Entry& entry) {
  if (entry.node == nullptr) return;
  const auto tree = trees_.find({entry.model, entry.whole_only});
  tree->second.Remove(entry);
  if (tree->second.empty()) trees_.erase(tree);
}

// If another server has replaced the manifest, it passes for damaged until the next listing.
std::vector<int32_t> OwnerIndex::ReadBlock(const PrefixTree::Sequence& sequence, int32_t block) {
  const auto& entry = static_cast<const Entry&>(sequence);
  const int32_t first = block * kBlockTokens;
  std::vector<int32_t> tokens(std::min(kBlockTokens, entry.length - first));
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(tokens));
  const int64_t offset = entry.head_bytes + first * int64_t{sizeof(int32_t)};
  absl::Status status =
      store_->Get(Key{owner_, entry.id}.In(kManifestFolder), offset, bytes).status();
  if (status.ok()) {
    if (Checksum(bytes, block == 0 ? 0 : entry.chain[block - 1]) == entry.chain[block]) {
      return tokens;
    }
    status = absl::DataLossError("");
  }
  NoteFailure(entries_.at(entry.id), status);
  return {};
}

std::optional<OwnerIndex::Match> OwnerIndex::FindPrefix(std::string_view model,
                                                        std::span<const int32_t> tokens) {
  const std::vector<uint64_t> chain = ChainOf(tokens);
  const auto read = absl::bind_front(&OwnerIndex::ReadBlock, this);
  std::optional<Match> best;
  const std::scoped_lock lock(mutex_);
  for (const bool whole : {true, false}) {
    const TreeKey key(model, whole);
    while (trees_.contains(key)) {
      const PrefixTree::Match found = trees_[key].Find(tokens, chain, whole, read);
      auto* entry = static_cast<Entry*>(found.sequence);
      if (found.unreadable) {
        Unindex(*entry);
        continue;
      }
      if (found.length > (best ? best->length : 0)) {
        best = {entry->id, found.length, entry->head_checksum};
      }
      break;
    }
  }
  return best;
}

std::optional<std::pair<std::string, Id>> OwnerIndex::NextAfter(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto next = names_.upper_bound(name);
  if (next == names_.end()) return std::nullopt;
  return std::pair(std::string(next->first), next->second);
}

Usage OwnerIndex::usage() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

bool OwnerIndex::IsNamed(const Id& blob, const std::optional<Id>& except) const {
  const std::scoped_lock lock(mutex_);
  const auto named = blobs_.find(blob);
  if (named == blobs_.end()) return false;
  const auto entry = except ? entries_.find(*except) : entries_.end();
  return named->second > 1 || entry == entries_.end() ||
         std::ranges::count(entry->second.blobs, blob, &BlobInfo::id) == 0;
}

bool OwnerIndex::IsNeeded(const Id& blob) const {
  const std::scoped_lock lock(mutex_);
  return blobs_.contains(blob) || names_.size() < entries_.size();
}

int64_t OwnerIndex::GrowthOf(const Id& id, int64_t bytes, std::span<const BlobInfo> blobs) const {
  absl::flat_hash_set<Id> staying;
  for (const BlobInfo& blob : blobs) {
    staying.insert(blob.id);
    if (!blobs_.contains(blob.id)) bytes += blob.bytes();
  }
  const auto replaced = entries_.find(id);
  if (replaced == entries_.end()) return bytes;
  for (const BlobInfo& blob : replaced->second.blobs) {
    if (blobs_.at(blob.id) == 1 && !staying.contains(blob.id)) bytes -= blob.bytes();
  }
  return std::max<int64_t>(0, bytes - replaced->second.bytes);
}

absl::StatusOr<OwnerIndex::Reservation> OwnerIndex::Reserve(const Id& id, int64_t bytes,
                                                            std::span<const BlobInfo> blobs,
                                                            const Quota& quota) {
  const std::scoped_lock lock(mutex_);
  const Usage more = {.contexts = entries_.contains(id) ? 0 : 1,
                      .bytes = GrowthOf(id, bytes, blobs)};
  if (more.contexts > 0 && usage_.contexts + reserved_.contexts >= quota.contexts) {
    return absl::ResourceExhaustedError(
        absl::StrCat("this owner is at its limit of ", quota.contexts,
                     " saved contexts (--max-contexts-per-caller); delete some"));
  }
  if (const int64_t used = usage_.bytes + reserved_.bytes;
      more.bytes > 0 && used + more.bytes > quota.bytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the context needs ", more.bytes, " more bytes, but this owner has saved ", used,
        " of its limit of ", quota.bytes, " (--max-saved-bytes-per-caller); delete some contexts"));
  }
  reserved_.contexts += more.contexts;
  reserved_.bytes += more.bytes;
  return Reservation(nullptr, [this, more](void*) {
    const std::scoped_lock giving_back(mutex_);
    reserved_.contexts -= more.contexts;
    reserved_.bytes -= more.bytes;
  });
}

}  // namespace attnd::contexts
