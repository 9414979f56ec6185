#include "server/contexts/owner_index.h"

#include <algorithm>

#include "absl/log/absl_log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/contexts/token_chain.h"
#include "server/store/digest.h"

namespace attnd::contexts {

void OwnerIndex::Reload(const Id& id, const std::string& version) {
  Update(id, version);
  const absl::Status indexed = WithBlocks([&](PrefixTree::Reader read) {
    const auto found = entries_.find(id);
    if (found == entries_.end()) return;
    Entry& entry = found->second;
    if (entry.node != nullptr || entry.length == 0 || entry.damaged || entry.handed_over()) return;
    const auto tree = trees_.try_emplace({entry.model, entry.whole_only}).first;
    tree->second.Insert(entry, read);
    if (tree->second.empty()) trees_.erase(tree);
  });
  if (indexed.ok()) return;
  const std::scoped_lock lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end()) AskAgain(found->second);
}

std::vector<std::pair<Id, std::string>> OwnerIndex::Outdated(
    const absl::flat_hash_map<Id, std::string>& listed) const {
  std::vector<std::pair<Id, std::string>> outdated;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, version] : listed) {
    const auto known = entries_.find(id);
    if (known == entries_.end() || version.empty() || known->second.version != version) {
      outdated.emplace_back(id, version);
    }
  }
  // It may have been saved since the listing.
  for (const auto& [id, entry] : entries_) {
    if (!listed.contains(id)) outdated.emplace_back(id, "");
  }
  return outdated;
}

void OwnerIndex::NoteDamage(const Id& id) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = entries_.find(id); found != entries_.end()) SetDamaged(found->second);
}

void OwnerIndex::Update(const Id& id, const std::string& version) {
  std::unique_lock lock(mutex_);
  read_.wait(lock, [&] { return reading_.insert(id).second; });
  lock.unlock();
  absl::StatusOr<StoredManifest> stored = ReadManifest(*store_, {owner_, id}, ManifestPart::kHead);
  lock.lock();
  Apply(id, version, std::move(stored));
  reading_.erase(id);
  read_.notify_all();
}

void OwnerIndex::Apply(const Id& id, const std::string& version,
                       absl::StatusOr<StoredManifest> stored) {
  if (absl::IsNotFound(stored.status())) return Remove(id);
  const auto known = entries_.find(id);
  if (stored.ok()) {
    if (known != entries_.end() && !known->second.name.empty() && !known->second.damaged &&
        known->second.head_checksum == stored->head_checksum) {
      known->second.version = version;
      unreadable_.erase(id);
      return;
    }
    Manifest& head = stored->head;
    Entry entry;
    entry.id = id;
    entry.version = version;
    entry.length = head.token_count;
    entry.chain = std::move(head.token_chain);
    entry.name = std::move(head.name);
    entry.model = std::move(head.model);
    entry.whole_only = head.whole_only;
    entry.head_checksum = stored->head_checksum;
    entry.head_bytes = stored->head_bytes;
    entry.bytes = stored->head_bytes + head.tail_bytes();
    entry.blobs = std::move(head.blobs);
    Remove(id);
    if (entry.handed_over()) handed_over_[id] = absl::FromUnixMicros(head.saved_at_micros);
    return Add(std::move(entry));
  }

  const bool may_pass = absl::IsUnavailable(stored.status());
  if (const auto before = unreadable_.find(id);
      !may_pass && (before == unreadable_.end() || before->second != stored.status())) {
    ABSL_LOG(ERROR) << "cannot use " << store_->Locate(Key{owner_, id}.In(kManifestFolder)) << ": "
                    << stored.status().message()
                    << "; while that lasts, no blob that its owner has now is swept";
  }
  // What is known of it is likely to be true still.
  if (!may_pass || known == entries_.end()) {
    Entry entry;
    entry.id = id;
    entry.version = version;
    Remove(id);
    Add(std::move(entry));
  }
  if (may_pass) AskAgain(entries_.at(id));
  if (absl::IsDataLoss(stored.status())) SetDamaged(entries_.at(id));
  unreadable_[id] = stored.status();
  maybe_named_.reset();
  last_read_failure_ = ++pending_->read_failures;
}

void OwnerIndex::SetDamaged(Entry& entry) {
  Unindex(entry);
  if (!std::exchange(entry.damaged, true)) ++usage_.damaged;
}

void OwnerIndex::AskAgain(Entry& entry) {
  entry.version.clear();
  pending_->refresh = true;
}

void OwnerIndex::Add(Entry added) {
  const Id id = added.id;
  const Entry& entry = entries_[id] = std::move(added);
  if (entry.handed_over()) {
    for (const BlobInfo& blob : entry.blobs) ++handed_blobs_[blob.id];
    return;
  }
  ++usage_.contexts;
  usage_.bytes += entry.bytes;
  for (const BlobInfo& blob : entry.blobs) {
    if (++blobs_[blob.id] == 1) usage_.bytes += blob.bytes();
  }
  if (!entry.name.empty()) names_[entry.name] = id;
}

void OwnerIndex::Remove(const Id& id) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  if (handed_over_.erase(id) > 0) {
    for (const BlobInfo& blob : entry.blobs) {
      if (--handed_blobs_[blob.id] == 0) handed_blobs_.erase(blob.id);
    }
  } else {
    Unindex(entry);
    names_.erase(entry.name);
    for (const BlobInfo& blob : entry.blobs) {
      if (--blobs_[blob.id] > 0) continue;
      blobs_.erase(blob.id);
      usage_.bytes -= blob.bytes();
    }
    --usage_.contexts;
    usage_.bytes -= entry.bytes;
  }
  usage_.damaged -= entry.damaged ? 1 : 0;
  unreadable_.erase(id);
  entries_.erase(found);
  pending_->sweep = true;
}

void OwnerIndex::Unindex(Entry& entry) {
  if (entry.node == nullptr) return;
  const auto tree = trees_.find({entry.model, entry.whole_only});
  tree->second.Remove(entry);
  if (tree->second.empty()) trees_.erase(tree);
}

absl::StatusOr<std::vector<int32_t>> OwnerIndex::ReadBlock(const Block& block) const {
  std::vector<int32_t> tokens(block.length);
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(tokens));
  ABSL_RETURN_IF_ERROR(
      store_->Get(Key{owner_, block.id}.In(kManifestFolder), block.offset, bytes).status());
  if (store::ChecksumOf(bytes, block.seed) != block.checksum) return absl::DataLossError("");
  return tokens;
}

absl::Status OwnerIndex::WithBlocks(absl::FunctionRef<void(PrefixTree::Reader)> attempt) {
  // By their manifests' checksums and their numbers.
  std::map<std::pair<uint64_t, int32_t>, std::vector<int32_t>> blocks;
  while (true) {
    std::optional<Block> wanted;
    int32_t wanted_number = 0;
    std::unique_lock lock(mutex_);
    attempt([&](const PrefixTree::Sequence& sequence, int32_t number) -> std::vector<int32_t> {
      const auto& entry = static_cast<const Entry&>(sequence);
      if (const auto found = blocks.find({entry.head_checksum, number}); found != blocks.end()) {
        return found->second;
      }
      if (wanted) return {};
      const int32_t first = number * kBlockTokens;
      wanted_number = number;
      wanted = {.id = entry.id,
                .head_checksum = entry.head_checksum,
                .offset = entry.head_bytes + first * int64_t{sizeof(int32_t)},
                .length = std::min(kBlockTokens, entry.length - first),
                .seed = number == 0 ? 0 : entry.chain[number - 1],
                .checksum = entry.chain[number]};
      return {};
    });
    if (!wanted) return absl::OkStatus();
    lock.unlock();
    absl::StatusOr<std::vector<int32_t>> tokens = ReadBlock(*wanted);
    if (absl::IsUnavailable(tokens.status())) return tokens.status();
    if (tokens.ok()) {
      blocks[{wanted->head_checksum, wanted_number}] = *std::move(tokens);
      continue;
    }
    // Another server may have replaced it. The new one then goes in a tree at the next listing.
    Update(wanted->id, "");
    lock.lock();
    const auto found = entries_.find(wanted->id);
    if (found == entries_.end()) continue;
    if (const auto doubt = unreadable_.find(wanted->id);
        doubt != unreadable_.end() && absl::IsUnavailable(doubt->second)) {
      return doubt->second;
    }
    if (found->second.head_checksum == wanted->head_checksum) {
      SetDamaged(found->second);
    } else {
      AskAgain(found->second);
    }
  }
}

absl::StatusOr<std::optional<OwnerIndex::Match>> OwnerIndex::FindPrefix(
    std::string_view model, std::span<const int32_t> tokens) {
  const std::vector<uint64_t> chain = ChainOf(tokens);
  std::optional<Match> best;
  ABSL_RETURN_IF_ERROR(WithBlocks([&](PrefixTree::Reader read) {
    best.reset();
    for (const bool whole : {true, false}) {
      const auto tree = trees_.find(TreeKey(model, whole));
      if (tree == trees_.end()) continue;
      const PrefixTree::Match found = tree->second.Find(tokens, chain, whole, read);
      if (found.length <= (best ? best->length : 0)) continue;
      const auto* entry = static_cast<const Entry*>(found.sequence);
      best = {entry->id, found.length, entry->head_checksum};
    }
  }));
  return best;
}

std::optional<std::pair<std::string, Id>> OwnerIndex::NextAfter(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto next = names_.upper_bound(name);
  if (next == names_.end()) return std::nullopt;
  return std::pair(std::string(next->first), next->second);
}

absl::Status OwnerIndex::CheckComplete() const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, status] : unreadable_) {
    if (absl::IsUnavailable(status)) return status;
  }
  return absl::OkStatus();
}

Usage OwnerIndex::usage() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

bool OwnerIndex::Has(const Id& id) const {
  const std::scoped_lock lock(mutex_);
  return entries_.contains(id);
}

std::vector<Id> OwnerIndex::HandedOverBefore(absl::Time time) const {
  std::vector<Id> ids;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, saved_at] : handed_over_) {
    if (saved_at < time) ids.push_back(id);
  }
  return ids;
}

bool OwnerIndex::IsNamed(const Id& blob, const std::optional<Id>& except) const {
  const std::scoped_lock lock(mutex_);
  if (handed_blobs_.contains(blob)) return true;
  const auto named = blobs_.find(blob);
  if (named == blobs_.end()) return false;
  const auto entry = except ? entries_.find(*except) : entries_.end();
  return named->second > 1 || entry == entries_.end() ||
         std::ranges::count(entry->second.blobs, blob, &BlobInfo::id) == 0;
}

bool OwnerIndex::IsNeeded(const Id& blob) const {
  const std::scoped_lock lock(mutex_);
  return blobs_.contains(blob) || handed_blobs_.contains(blob) ||
         (!unreadable_.empty() && (!maybe_named_ || maybe_named_->contains(blob)));
}

void OwnerIndex::NoteBlobs(int64_t read_failures, std::span<const Key> blobs) {
  const std::scoped_lock lock(mutex_);
  if (unreadable_.empty() || maybe_named_ || last_read_failure_ > read_failures) return;
  maybe_named_.emplace();
  for (const Key& blob : blobs) {
    if (blob.owner == owner_) maybe_named_->insert(blob.id);
  }
}

int64_t OwnerIndex::GrowthOf(const Id& id, int64_t bytes, std::span<const BlobInfo> blobs) const {
  absl::flat_hash_set<Id> staying;
  for (const BlobInfo& blob : blobs) {
    staying.insert(blob.id);
    if (!blobs_.contains(blob.id)) bytes += blob.bytes();
  }
  const auto replaced = entries_.find(id);
  if (replaced == entries_.end() || replaced->second.handed_over()) return bytes;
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
