#include "server/store/store.h"

#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

#include "absl/log/absl_check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "server/base/errors.h"
#include "server/base/spin_then_lock.h"

namespace attnd::store {
namespace {

std::string RandomBytes(size_t count) {
  std::string bytes(count, 0);
  ABSL_PCHECK(getentropy(bytes.data(), count) == 0);
  return bytes;
}

// An id lets its holder use the cache, so errors never quote it.
std::string CacheText(int64_t index) {
  return index < 0 ? "the cache" : absl::StrCat("caches[", index, "]");
}

std::string_view IdAt(const CacheNames& names, size_t index) {
  return std::string_view(names.ids).substr(index * kCacheIdBytes, kCacheIdBytes);
}

Snapshot SnapshotOf(const Cache& cache) {
  return {cache.pool, cache.options, cache.layers, cache.changes.number(), cache.changes.busy()};
}

CacheInfo Summarize(const Cache& cache) {
  CacheInfo info{cache.id, cache.pool->device().name(), cache.changes.number(),
                 cache.changes.busy(), cache.options};
  for (const auto& [number, layer] : cache.layers) info.layers[number] = InfoOf(layer);
  return info;
}

}  // namespace

// Takes the lock and expires idle caches. What is dropped under it is freed after it.
class CacheStore::Lock {
 public:
  explicit Lock(CacheStore& store) : lock_(SpinThenLock(store.mutex_)) {
    const absl::Time oldest = store.clock_() - absl::Seconds(store.limits_.cache_idle_seconds);
    for (auto it = store.by_use_.begin(); it != store.by_use_.end() && (*it)->last_used < oldest;) {
      if (Cache& cache = **it++; !cache.changes.busy()) Drop(store.Remove(cache));
    }
  }

  void Drop(std::shared_ptr<Cache> cache) { dropped_.push_back(std::move(cache)); }

 private:
  std::vector<std::shared_ptr<Cache>> dropped_;
  std::unique_lock<std::mutex> lock_;
};

CacheStore::CacheStore(const Limits& limits, std::span<const std::unique_ptr<Device>> devices,
                       Clock clock)
    : limits_(limits),
      clock_(std::move(clock)),
      instance_(RandomBytes(kInstanceBytes)),
      budget_(limits.cache_host_bytes),
      cached_bytes_per_caller_(limits.cached_bytes_per_caller) {
  int64_t all_tiers = 0;
  for (const auto& device : devices) {
    const bool uses_memory = !device->uses_host_memory() || limits.cpu_spills_to_memory;
    const SpillOptions spill = {uses_memory ? limits.spill_memory_bytes / std::ssize(devices) : 0,
                                limits.spill_disk_bytes / std::ssize(devices), limits.spill_folder};
    all_tiers += pools_.emplace_back(*device, budget_, spill).usage().unsaved.bytes;
  }
  if (cached_bytes_per_caller_ == 0 && limits.owners > 1) {
    cached_bytes_per_caller_ = all_tiers - all_tiers / 4;
  }
}

absl::StatusOr<CacheInfo> CacheStore::Open(std::span<const int32_t> keep_layers,
                                           std::span<const int32_t> keep_tokens,
                                           const Caller& caller, uint32_t key_bits,
                                           uint32_t value_bits) {
  for (const auto& [name, bits] : {std::pair("key_bits", key_bits), {"value_bits", value_bits}}) {
    if (bits == 0 || bits == 8) continue;
    return Invalid(name, " is ", bits, ", but must be 8, or unset to store what is sent");
  }
  if (keep_layers.size() != keep_tokens.size()) {
    return Invalid("keep_layers has ", keep_layers.size(), " entries and keep_tokens ",
                   keep_tokens.size(), ", but they must pair up");
  }
  // Before the map takes that memory.
  ABSL_RETURN_IF_ERROR(budget_.Take(kLayerRecordBytes * std::ssize(keep_layers)).status());
  std::map<int32_t, int32_t> keep;
  for (size_t i = 0; i < keep_layers.size(); ++i) {
    if (keep_layers[i] < 0 || keep_tokens[i] < 0) {
      return Invalid("keep_layers[", i, "] is ", keep_layers[i], " and keep_tokens[", i, "] is ",
                     keep_tokens[i], ", but neither can be negative");
    }
    if (!keep.emplace(keep_layers[i], keep_tokens[i]).second) {
      return Invalid("keep_layers names layer ", keep_layers[i], " twice");
    }
  }
  const Lock lock(*this);
  return Add(caller, {&EmptiestPool(), {std::move(keep), key_bits == 8, value_bits == 8}});
}

absl::StatusOr<CacheInfo> CacheStore::OpenSnapshot(const Snapshot& snapshot, const Caller& caller) {
  const Lock lock(*this);
  return Add(caller, snapshot);
}

absl::StatusOr<Snapshot> CacheStore::TakeSnapshot(std::string_view id, const Caller& caller) {
  const Lock lock(*this);
  ABSL_ASSIGN_OR_RETURN(const auto cache, Find(id, caller.token));
  return SnapshotOf(*cache);
}

PagePool& CacheStore::ChoosePool() {
  const Lock lock(*this);
  return EmptiestPool();
}

PagePool* CacheStore::PoolWithIdle(const PageSource& source, int64_t index) {
  for (PagePool& pool : pools_) {
    if (pool.HasIdle(source, index)) return &pool;
  }
  return nullptr;
}

absl::StatusOr<CacheInfo> CacheStore::Fork(std::string_view id, const Caller& caller) {
  const Lock lock(*this);
  ABSL_ASSIGN_OR_RETURN(const auto parent, Find(id, caller.token));
  return Add(caller, SnapshotOf(*parent), FamilyOf(id));
}

absl::StatusOr<CacheInfo> CacheStore::Describe(std::string_view id, const Caller& caller) {
  const Lock lock(*this);
  ABSL_ASSIGN_OR_RETURN(const auto cache, Find(id, caller.token));
  return Summarize(*cache);
}

absl::Status CacheStore::Close(std::string_view id, const Caller& caller) {
  Lock lock(*this);
  ABSL_ASSIGN_OR_RETURN(const auto cache, Find(id, caller.token));
  lock.Drop(Remove(*cache));
  return absl::OkStatus();
}

std::vector<Family> CacheStore::Families() {
  std::vector<Family> families;
  absl::flat_hash_set<std::string_view> seen;
  const Lock lock(*this);
  for (const Cache* cache : by_use_ | std::views::reverse) {
    const std::string_view name = FamilyOf(cache->id);
    if (seen.insert(name).second) families.push_back({std::string(name), cache->owner.token});
  }
  return families;
}

bool CacheStore::HasFamily(std::string_view family) {
  const Lock lock(*this);
  return families_.contains(family);
}

std::optional<std::vector<WholeCache>> CacheStore::Freeze(std::string_view family) {
  std::vector<WholeCache> whole;
  const Lock lock(*this);
  const auto found = families_.find(family);
  if (found == families_.end()) return whole;
  frozen_.emplace(family);
  const auto is_busy = [](const Cache* cache) { return cache->changes.busy(); };
  if (std::ranges::any_of(found->second, is_busy)) return std::nullopt;
  for (const Cache* cache : found->second) {
    whole.push_back(
        {cache->id, SnapshotOf(*cache), cache->changes.last(), cache->origin, cache->last_used});
  }
  return whole;
}

void CacheStore::CloseFamily(std::string_view family) {
  Lock lock(*this);
  const auto found = families_.find(family);
  if (found == families_.end()) return;
  for (Cache* cache : std::vector(found->second.begin(), found->second.end())) {
    lock.Drop(Remove(*cache));
  }
}

absl::Status CacheStore::Restore(std::vector<WholeCache> caches, const Caller& caller) {
  std::ranges::sort(caches, {}, &WholeCache::last_used);
  Lock lock(*this);
  const absl::Time now = clock_();
  std::vector<Cache*> added;
  for (const WholeCache& whole : caches) {
    if (whole.last_used < now - absl::Seconds(limits_.cache_idle_seconds)) continue;
    const absl::StatusOr<Cache*> cache = Insert(whole.id, caller, whole.snapshot);
    if (!cache.ok()) {
      for (Cache* other : added) lock.Drop(Remove(*other));
      return cache.status();
    }
    Cache& restored = *added.emplace_back(*cache);
    restored.changes.End(whole.snapshot.change, whole.last_change);
    restored.origin = whole.origin;
    // The other server's clock may be ahead.
    restored.last_used = std::min(whole.last_used, now);
  }
  std::list<Cache*> by_use;
  for (const Cache* cache : added) by_use.splice(by_use.end(), by_use_, *cache->place);
  by_use_.merge(by_use, [](const Cache* a, const Cache* b) { return a->last_used < b->last_used; });
  return absl::OkStatus();
}

absl::StatusOr<CacheStore::Hold> CacheStore::Acquire(const CacheNames& names, Access access) {
  ABSL_RETURN_IF_ERROR(CheckNames(names, access == Access::kChange));
  const Lock lock(*this);
  Hold hold;
  ABSL_ASSIGN_OR_RETURN(hold.uses, FindAll(names));
  for (int64_t i = 0; i < std::ssize(names.changes); ++i) {
    const ChangeLog& log = hold.uses[i].cache->changes;
    ABSL_ASSIGN_OR_RETURN(auto repeated,
                          log.FindRepeated(names.changes[i], names.header_digest, i));
    // Caches that were handed over apart each have a copy of the change that they shared.
    if (i > 0 && (repeated == nullptr) != (hold.repeated == nullptr)) {
      return RefuseChange(names.changes[i], i,
                          "and that of caches[0] are not both new or both the last");
    }
    hold.repeated = std::move(repeated);
  }
  for (size_t i = 0; i < names.changes.size(); ++i) {
    CacheUse& use = hold.uses[i];
    if (hold.repeated != nullptr) {
      use.origin = use.cache->origin;
    } else {
      use.number = names.changes[i];
      use.cache->changes.Begin();
    }
  }
  return hold;
}

// The old layers end up in `uses`, and are freed after the lock.
void CacheStore::Release(std::vector<CacheUse> uses, const std::shared_ptr<const Change>& made) {
  const std::unique_lock lock = SpinThenLock(mutex_);
  for (CacheUse& use : uses) {
    Cache& cache = *use.cache;
    Touch(cache);
    if (use.number != 0) cache.changes.End(use.number, made);
    if (made == nullptr) continue;
    for (auto& [number, layer] : use.updates) std::swap(cache.layers[number], layer);
    std::swap(cache.origin, use.origin);
    cache.lease.Absorb(std::move(use.lease));
  }
}

std::vector<Layer> CacheStore::NextLayers(std::span<const CacheUse> uses, int32_t layer,
                                          const PagePool& pool) {
  std::vector<Layer> next;
  const std::scoped_lock lock(mutex_);
  for (const CacheUse& use : uses) {
    const std::map<int32_t, Layer>& layers = use.cache->layers;
    if (use.cache->pool != &pool || layers.empty()) continue;
    const auto after = layers.upper_bound(layer);
    const auto& [number, found] = after != layers.end() ? *after : *layers.begin();
    if (number != layer) next.push_back(found);
  }
  return next;
}

std::vector<PoolUsage> CacheStore::Usage() {
  std::vector<int64_t> counts;
  {
    const Lock lock(*this);
    for (const PagePool& pool : pools_) counts.push_back(counts_[&pool]);
  }
  // Only now have the caches that expired given their pages back.
  std::vector<PoolUsage> usage;
  for (size_t i = 0; i < counts.size(); ++i)
    usage.emplace_back(pools_[i].usage()).caches = counts[i];
  return usage;
}

absl::Status CacheStore::CheckNames(const CacheNames& names, bool changes) const {
  if (names.ids.size() % kCacheIdBytes != 0) {
    return Invalid("caches.ids has ", names.ids.size(), " bytes, but needs ", kCacheIdBytes,
                   " for each cache");
  }
  const size_t count = names.ids.size() / kCacheIdBytes;
  if (std::cmp_greater(count, limits_.sequences)) {
    return Invalid("caches.ids names ", count, " caches, past the limit of ", limits_.sequences,
                   " (--max-sequences)");
  }
  if (names.layer.value_or(0) < 0) {
    return Invalid("caches.layer is ", *names.layer, ", but cannot be negative");
  }
  if (names.changes.size() != (changes ? count : 0)) {
    return Invalid("caches.changes has ", names.changes.size(), " entries, but ",
                   changes ? absl::StrCat("needs one for each of the ", count, " caches")
                           : "must be empty in a call that changes nothing");
  }
  absl::flat_hash_set<std::string_view> seen(names.changes.size());
  for (size_t i = 0; i < names.changes.size(); ++i) {
    if (names.changes[i] == 0)
      return Invalid("caches.changes[", i, "] is 0, but changes count from 1");
    if (!seen.insert(IdAt(names, i)).second) {
      return Invalid("caches.ids names caches[", i, "] twice, but a call can change it only once");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Cache>> CacheStore::Find(std::string_view id, uint64_t token,
                                                        int64_t index) {
  if (id.size() != kCacheIdBytes) {
    return Invalid("id has ", id.size(), " bytes, but a cache's has ", kCacheIdBytes);
  }
  if (!frozen_.empty() && frozen_.contains(FamilyOf(id))) {
    return absl::UnavailableError(absl::StrCat(
        CacheText(index), " is being handed over, as its server stops; call ResumeCache"));
  }
  const auto found = caches_.find(id);
  if (found == caches_.end() && !id.starts_with(instance_) && !families_.contains(FamilyOf(id))) {
    return absl::NotFoundError(absl::StrCat(CacheText(index),
                                            " belongs to another server instance, ",
                                            absl::BytesToHexString(id.substr(0, kInstanceBytes)),
                                            ", and this is ", absl::BytesToHexString(instance_),
                                            "; either that one has restarted, and ResumeCache "
                                            "finds the cache if it was handed over, or "
                                            "the call must go to its advertised address"));
  }
  if (found == caches_.end()) {
    return absl::NotFoundError(
        absl::StrCat(CacheText(index), " is unknown: it was closed, or it expired after ",
                     limits_.cache_idle_seconds, " s without a call (--cache-idle-seconds)"));
  }
  if (found->second->owner.token != token) {
    return absl::PermissionDeniedError(
        absl::StrCat(CacheText(index), " was opened with another bearer token"));
  }
  Touch(*found->second);
  return found->second;
}

absl::StatusOr<std::vector<CacheUse>> CacheStore::FindAll(const CacheNames& names) {
  std::vector<CacheUse> uses(names.ids.size() / kCacheIdBytes);
  for (int64_t i = 0; i < std::ssize(uses); ++i) {
    CacheUse& use = uses[i];
    ABSL_ASSIGN_OR_RETURN(use.cache, Find(IdAt(names, i), names.token, i));
    const auto found = use.cache->layers.find(names.layer.value_or(0));
    if (found == use.cache->layers.end()) continue;
    use.existed = true;
    // Before the copies, which are references too.
    const auto* keys = std::get_if<KeyLayer>(&found->second);
    use.owns_last_page = keys != nullptr && keys->last.is_only_reference();
    use.before = use.after = found->second;
  }
  return uses;
}

absl::StatusOr<CacheInfo> CacheStore::Add(const Caller& owner, const Snapshot& contents,
                                          std::string_view family) {
  std::string id;
  do {
    id = instance_ + RandomBytes(kCacheIdBytes - kInstanceBytes);
  } while (family.empty() && families_.contains(FamilyOf(id)));
  id.replace(0, family.size(), family);
  ABSL_ASSIGN_OR_RETURN(const Cache* cache, Insert(std::move(id), owner, contents));
  return Summarize(*cache);
}

absl::StatusOr<Cache*> CacheStore::Insert(std::string id, const Caller& owner,
                                          const Snapshot& contents) {
  const auto& [pool, options, layers, change, busy] = contents;
  const auto account = accounts_.find(owner.account);
  if (account != accounts_.end() && account->second.caches >= limits_.caches_per_caller) {
    return absl::ResourceExhaustedError(absl::StrCat(
        owner.token != 0 ? "this token" : "this connection", " is at its limit of ",
        limits_.caches_per_caller, " open caches (--max-caches-per-caller); close some"));
  }
  ABSL_ASSIGN_OR_RETURN(
      HostBudget::Lease lease,
      budget_.Take(kCacheRecordBytes +
                   kLayerRecordBytes * (std::ssize(options.keep) + std::ssize(layers))));
  Account& owned = accounts_[owner.account];
  if (owned.caches++ == 0 && cached_bytes_per_caller_ > 0) {
    owned.quota = std::make_shared<Quota>(cached_bytes_per_caller_);
  }
  auto cache = std::make_shared<Cache>(Cache{.id = std::move(id),
                                             .owner = owner,
                                             .pool = pool,
                                             .quota = owned.quota,
                                             .options = options,
                                             .layers = layers,
                                             .lease = std::move(lease),
                                             .last_used = clock_()});
  cache->place = by_use_.insert(by_use_.end(), cache.get());
  caches_.emplace(cache->id, cache);
  families_[FamilyOf(cache->id)].insert(cache.get());
  ++counts_[pool];
  return cache.get();
}

std::shared_ptr<Cache> CacheStore::Remove(Cache& cache) {
  if (cache.place) by_use_.erase(*cache.place);
  cache.place.reset();
  const auto family = families_.find(FamilyOf(cache.id));
  family->second.erase(&cache);
  if (family->second.empty()) families_.erase(family);
  --counts_[cache.pool];
  if (--accounts_[cache.owner.account].caches == 0) accounts_.erase(cache.owner.account);
  return std::move(caches_.extract(cache.id).mapped());
}

void CacheStore::Touch(Cache& cache) {
  cache.last_used = clock_();
  if (cache.place) by_use_.splice(by_use_.end(), by_use_, *cache.place);
}

// A cache is empty when it opens, so free memory alone would send a burst of them to one device.
PagePool& CacheStore::EmptiestPool() {
  const auto room_for_each = [&](const PagePool& pool) {
    const TierUsage unsaved = pool.usage().unsaved;
    return (unsaved.bytes - unsaved.used_bytes) / (counts_[&pool] + 1);
  };
  return *std::ranges::max_element(pools_, {}, room_for_each);
}

}  // namespace attnd::store
