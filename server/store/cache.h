// What the server holds for one cache. cache.proto describes how it behaves.
#ifndef ATTND_SERVER_STORE_CACHE_H_
#define ATTND_SERVER_STORE_CACHE_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "server/base/caller.h"
#include "server/store/digest.h"
#include "server/store/host_budget.h"
#include "server/store/layer.h"
#include "server/store/retries.h"

namespace attnd::store {

// An id starts with the name of the cache's family, which is a cache and all its forks. That starts
// with the run of the server that opened the first of them. The rest is a secret.
inline constexpr size_t kCacheIdBytes = 24;
inline constexpr size_t kFamilyBytes = 12;
inline constexpr size_t kInstanceBytes = 8;
inline std::string_view FamilyOf(std::string_view id) { return id.substr(0, kFamilyBytes); }

// What the host budget is charged for a cache, and for each of its layers and `keep` entries.
inline constexpr int64_t kCacheRecordBytes = 1024;
inline constexpr int64_t kLayerRecordBytes = 160;

// As attnd.v1.Caches.
struct CacheNames {
  std::string ids;
  std::vector<uint64_t> changes;
  std::optional<int32_t> layer;
  // Caller::token of the call.
  uint64_t token = 0;
  // Of the whole request but its tensors' data. Needed only with `changes`.
  Digest header_digest{};
};

// How a cache's last change found its layer, for computing a reply again that was not kept.
struct Origin {
  // Has no pages if the cache still holds all that the change read and wrote.
  Layer layer;
  bool still_held = false;
};

// All but the first five belong to the CacheStore's lock. While the cache is busy, only the
// transaction that made it so may change its layers, and that reads them without the lock.
struct Cache {
  std::string id;
  Caller owner;
  PagePool* pool = nullptr;
  // Null if its owner has none.
  std::shared_ptr<Quota> quota;
  CacheOptions options;

  std::map<int32_t, Layer> layers;
  ChangeLog changes;
  std::optional<Origin> origin;
  HostBudget::Lease lease;

  absl::Time last_used;
  // Its place in the store's order of use, until it is closed.
  std::optional<std::list<Cache*>::iterator> place;
};

// One cache's part in a call.
struct CacheUse {
  std::shared_ptr<Cache> cache;
  // Of the call's new change, or else 0.
  uint64_t number = 0;
  bool existed = false;
  bool owns_last_page = false;
  // Whether the call's keys and values lie in the pages already, since it is a replay.
  bool stored = false;
  // The layer as the call found it, and as its kernels see it. `after` gets its new pages from
  // Transaction::Reserve.
  Layer before;
  Layer after;

  // What committing puts in the cache. A replay has the cache's own origin.
  std::vector<std::pair<int32_t, Layer>> updates;
  std::optional<Origin> origin;
  HostBudget::Lease lease;

  const Device& device() const { return cache->pool->device(); }
  // For a layer of that kind.
  const KeyLayer& old_keys() const { return std::get<KeyLayer>(before); }
  const KeyLayer& keys() const { return std::get<KeyLayer>(after); }
  const StateLayer& old_state() const { return std::get<StateLayer>(before); }
  const StateLayer& state() const { return std::get<StateLayer>(after); }
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_CACHE_H_
