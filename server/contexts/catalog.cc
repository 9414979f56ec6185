#include "server/contexts/catalog.h"

#include "absl/status/status_macros.h"
#include "server/contexts/parallel.h"

namespace attnd::contexts {

absl::Status Catalog::Refresh() {
  const std::scoped_lock lock(refresh_mutex_);
  if (pending_.refresh.exchange(false)) version_.clear();
  const std::string version = store_->Version(kManifestFolder);
  if (!version.empty() && version == version_) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(std::vector<ObjectStore::Object> objects, store_->List(kManifestFolder));
  std::map<Id, absl::flat_hash_map<Id, std::string>> listed;
  for (ObjectStore::Object& object : objects) {
    if (const auto key = Key::Parse(object.name)) {
      listed[key->owner][key->id] = std::move(object.version);
    }
  }
  for (const auto& [owner, index] : Owners()) listed.try_emplace(owner);
  std::vector<std::pair<Key, std::string>> outdated;
  for (const auto& [owner, versions] : listed) {
    for (auto& [id, latest] : Of(owner).Outdated(versions)) {
      outdated.emplace_back(Key{owner, id}, std::move(latest));
    }
  }
  ABSL_RETURN_IF_ERROR(InParallel(*store_, outdated.size(), [&](size_t i) {
    const auto& [key, latest] = outdated[i];
    Of(key.owner).Reload(key.id, latest);
    return absl::OkStatus();
  }));
  version_ = version;
  loaded_ = true;
  return absl::OkStatus();
}

OwnerIndex& Catalog::Of(const Id& owner) {
  const std::scoped_lock lock(owners_mutex_);
  return owners_.try_emplace(owner, *store_, owner, pending_).first->second;
}

Usage Catalog::usage() {
  Usage total;
  for (const auto& [owner, index] : Owners()) {
    const Usage usage = index->usage();
    total.contexts += usage.contexts;
    total.bytes += usage.bytes;
    total.damaged += usage.damaged;
  }
  return total;
}

std::vector<Key> Catalog::HandedOverBefore(absl::Time time) {
  std::vector<Key> keys;
  for (const auto& [owner, index] : Owners()) {
    for (const Id& id : index->HandedOverBefore(time)) keys.push_back({owner, id});
  }
  return keys;
}

void Catalog::NoteBlobs(int64_t read_failures, std::span<const Key> blobs) {
  for (const auto& [owner, index] : Owners()) index->NoteBlobs(read_failures, blobs);
}

std::vector<std::pair<Id, OwnerIndex*>> Catalog::Owners() {
  std::vector<std::pair<Id, OwnerIndex*>> owners;
  const std::scoped_lock lock(owners_mutex_);
  owners.reserve(owners_.size());
  for (auto& [owner, index] : owners_) owners.emplace_back(owner, &index);
  return owners;
}

}  // namespace attnd::contexts
