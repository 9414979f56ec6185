#ifndef ATTND_SERVER_STORE_STORE_H_
#define ATTND_SERVER_STORE_STORE_H_

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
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
  absl::StatusOr<CacheInfo> Fork(std::string_view id, const Caller& caller = {});
  absl::StatusOr<CacheInfo> Describe(std::string_view id, const Caller& caller = {});
  absl::Status Close(std::string_view id, const Caller& caller = {});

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
  absl::StatusOr<CacheInfo> Add(const Caller& owner, PagePool& pool, const CacheOptions& options,
                                const std::map<int32_t, Layer>& layers);
  std::shared_ptr<Cache> Remove(Cache& cache);
  void Touch(Cache& cache);
  PagePool& EmptiestPool();

  const Limits limits_;
  const Clock clock_;
  // The start of every id.
  const std::string instance_;
  HostBudget budget_;
  std::deque<PagePool> pools_;
  int64_t cached_bytes_per_caller_;

  std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Cache>> caches_;
  absl::flat_hash_map<const PagePool*, int64_t> counts_;
  // By Caller::account, for those that have any.
  absl::flat_hash_map<uint64_t, Account> accounts_;
  // Least recently used first.
  std::list<Cache*> by_use_;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_STORE_H_
