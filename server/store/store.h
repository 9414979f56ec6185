#ifndef ATTND_SERVER_STORE_STORE_H_
#define ATTND_SERVER_STORE_STORE_H_

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "server/base/clock.h"
#include "server/base/limits.h"
#include "server/device/device.h"
#include "server/store/cache.h"

namespace attnd::store {

// As attnd.v1.CacheInfo.
struct CacheInfo {
  std::string id;
  std::string device;
  uint64_t change = 0;
  bool busy = false;
  CacheOptions options;
  std::map<int32_t, LayerInfo> layers;
};

enum class Access : bool { kRead, kChange };

// All of a cache at one moment. It shares the pages, and must not outlive their store.
struct Snapshot {
  PagePool* pool = nullptr;
  CacheOptions options;
  std::map<int32_t, Layer> layers;
  uint64_t change = 0;
  bool busy = false;
};

// A cache as it moves to another server.
struct WholeCache {
  std::string id;
  Snapshot snapshot;
  std::shared_ptr<const Change> last_change;
  std::optional<Origin> origin;
  absl::Time last_used;
};

struct Family {
  std::string name;
  // Caller::token of its owner.
  uint64_t token = 0;
};

// The open caches of all devices. Each method first closes those that have been idle too long, so
// no thread has to. Transactions must not outlive it. Thread-safe.
class CacheStore {
 public:
  CacheStore(const Limits& limits, std::span<const std::unique_ptr<Device>> devices, Clock clock);

  absl::StatusOr<CacheInfo> Open(std::span<const int32_t> keep_layers,
                                 std::span<const int32_t> keep_tokens, const Caller& caller = {},
                                 uint32_t key_bits = 0, uint32_t value_bits = 0);
  // Of the snapshot, only its pool, options and layers count.
  absl::StatusOr<CacheInfo> OpenSnapshot(const Snapshot& snapshot, const Caller& caller = {});
  absl::StatusOr<Snapshot> TakeSnapshot(std::string_view id, const Caller& caller = {});
  // The one that a new cache would get.
  PagePool& ChoosePool();
  // One that keeps that page though nothing refers to it, or null.
  PagePool* PoolWithIdle(const PageSource& source, int64_t index);
  absl::StatusOr<CacheInfo> Fork(std::string_view id, const Caller& caller = {});
  absl::StatusOr<CacheInfo> Describe(std::string_view id, const Caller& caller = {});
  absl::Status Close(std::string_view id, const Caller& caller = {});

  // Most recently used first.
  std::vector<Family> Families();
  bool HasFamily(std::string_view family);
  // Calls on its caches get UNAVAILABLE from now on. Unset while a change is still under way.
  std::optional<std::vector<WholeCache>> Freeze(std::string_view family);
  void CloseFamily(std::string_view family);
  // Opens all of a family that is not here, but for those that have expired, or else none.
  absl::Status Restore(std::vector<WholeCache> caches, const Caller& caller);

  // A Transaction calls these two. A new change makes its caches busy in between.
  struct Hold {
    std::vector<CacheUse> uses;
    // Set if the call asks for this change again.
    std::shared_ptr<const Change> repeated;
  };
  absl::StatusOr<Hold> Acquire(const CacheNames& names, Access access);
  // Commits the uses if there is a change that was `made`.
  void Release(std::vector<CacheUse> uses, const std::shared_ptr<const Change>& made);
  // For those on `pool`, the layer after this one, or else the first.
  std::vector<Layer> NextLayers(std::span<const CacheUse> uses, int32_t layer,
                                const PagePool& pool);

  const Limits& limits() const { return limits_; }
  // 0 if there is no such limit.
  // With which the ids of the caches that it opens begin.
  const std::string& instance() const { return instance_; }
  int64_t cached_bytes_per_caller() const { return cached_bytes_per_caller_; }
  HostBudget& budget() { return budget_; }
  // For each device.
  std::vector<PoolUsage> Usage();

 private:
  class Lock;
  struct Account {
    int64_t caches = 0;
    std::shared_ptr<Quota> quota;
  };

  absl::Status CheckNames(const CacheNames& names, bool changes) const;
  // These need the lock. `index` says which of a call's caches it is, for an error.
  absl::StatusOr<std::shared_ptr<Cache>> Find(std::string_view id, uint64_t token,
                                              int64_t index = -1);
  absl::StatusOr<std::vector<CacheUse>> FindAll(const CacheNames& names);
  // In a new family, unless one is given.
  absl::StatusOr<CacheInfo> Add(const Caller& owner, const Snapshot& contents,
                                std::string_view family = "");
  absl::StatusOr<Cache*> Insert(std::string id, const Caller& owner, const Snapshot& contents);
  std::shared_ptr<Cache> Remove(Cache& cache);
  void Touch(Cache& cache);
  PagePool& EmptiestPool();

  const Limits limits_;
  const Clock clock_;
  const std::string instance_;
  HostBudget budget_;
  std::deque<PagePool> pools_;
  int64_t cached_bytes_per_caller_;

  std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Cache>> caches_;
  absl::flat_hash_map<std::string, absl::flat_hash_set<Cache*>> families_;
  absl::flat_hash_set<std::string> frozen_;
  absl::flat_hash_map<const PagePool*, int64_t> counts_;
  // By Caller::account, for those that have any.
  absl::flat_hash_map<uint64_t, Account> accounts_;
  // Least recently used first.
  std::list<Cache*> by_use_;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_STORE_H_
