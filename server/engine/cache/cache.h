// What the server holds for one cache. cache.proto describes how it behaves.
#ifndef ATTND_SERVER_ENGINE_CACHE_CACHE_H_
#define ATTND_SERVER_ENGINE_CACHE_CACHE_H_

#include <cstddef>
#include <cstdint>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/engine/cache/digest.h"
#include "server/engine/cache/host_budget.h"
#include "server/engine/cache/layer.h"
#include "server/engine/caller.h"
#include "server/engine/outcome.h"
#include "server/engine/request/tensor.h"

namespace attnd::engine {

inline constexpr size_t kCacheIdBytes = 24;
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

// A change that was made, shared by all of its caches, for answering it again.
struct MadeChange {
  Digest header_digest{};
  // That of a large payload may come after the change is made.
  std::shared_future<Digest> payload_digest;
  std::vector<PayloadPart> inputs;
  // Neither is set if the reply was too large to keep.
  std::vector<PayloadPart> outputs;
  std::optional<Outcome> outcome;
  HostBudget::Lease lease;
};

// How a cache's last change found its layer, for computing a reply again that was not kept.
struct Origin {
  // Has no pages if the cache still holds all that the change read and wrote.
  Layer layer;
  bool still_held = false;
};

// All but the first four belong to the CacheStore's lock. While the cache is busy, only the
// transaction that made it so may change its layers, and that reads them without the lock.
struct Cache {
  std::string id;
  Caller owner;
  PagePool* pool = nullptr;
  // From layer to tokens.
  std::map<int32_t, int32_t> keep;

  std::map<int32_t, Layer> layers;
  uint64_t change = 0;
  std::shared_ptr<const MadeChange> last_change;
  std::optional<Origin> origin;
  bool busy = false;
  HostBudget::Lease lease;

  absl::Time last_used;
  // Its place in the store's order of use, until it is closed.
  std::optional<std::list<Cache*>::iterator> place;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_CACHE_CACHE_H_
