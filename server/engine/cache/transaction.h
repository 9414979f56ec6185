#ifndef ATTND_SERVER_ENGINE_CACHE_TRANSACTION_H_
#define ATTND_SERVER_ENGINE_CACHE_TRANSACTION_H_

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/engine/cache/cache.h"

namespace attnd::engine {

class CacheStore;
class Operation;

// One cache's part in a call.
struct CacheUse {
  std::shared_ptr<Cache> cache;
  bool existed = false;
  bool owns_last_page = false;
  // Whether the call's keys and values lie in the pages already, since it is a replay.
  bool stored = false;
  // The layer as the call found it, and as its kernels see it. `after` gets its new pages or state
  // from Reserve.
  Layer before;
  Layer after;

  // What committing puts in the cache.
  std::vector<std::pair<int32_t, Layer>> updates;
  HostBudget::Lease lease;

  const Device& device() const { return cache->pool->device(); }
};

// One call's hold on its caches. Kernels write only to memory that no cache shows yet, so a call
// takes effect when it ends well, in all of its caches at once, or else leaves no trace.
// In order: one of Read, Grow and Truncate; Reserve; End. Used by one thread at a time.
class Transaction {
 public:
  // For the CacheStore. With `names.changes` this is a change, and its caches are busy, unless it
  // repeats the one that was `made`.
  Transaction(CacheStore& store, const CacheNames& names, std::vector<CacheUse> uses,
              std::shared_ptr<const MadeChange> made = nullptr);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  // Set if the call asks again for a change whose reply was kept. It then has no uses. Any other
  // repeat is a replay: it runs on the layers as the change found them, and commits nothing.
  const MadeChange* kept() const { return made_ && made_->outcome ? made_.get() : nullptr; }
  // Refuses a repeat whose payload is not that of the change.
  absl::Status CheckRepeat(const absl::Cord& payload) const;
  // Set in a new change, once. It must be fulfilled if the change may be made.
  std::optional<std::promise<Digest>> PromisePayloadDigest();

  // One for each sequence, until End.
  std::span<const CacheUse> uses() const { return uses_; }
  // Those that hold the caches.
  std::vector<const Device*> Devices() const;
  absl::Status CheckCount(int64_t sequences) const;

  // The layer's shape, which must exist and be the same in all caches. If `keys_only`, a state
  // will not do.
  absl::StatusOr<LayerShape> Read(bool keys_only) const;
  // Says that each cache's layer takes in `added(index)` tokens of `shape`. A `start` is the
  // position of the first. Keys can start only a new layer anywhere but at its end.
  absl::Status Grow(const LayerShape& shape, absl::FunctionRef<int32_t(int32_t)> added,
                    std::optional<int32_t> start = std::nullopt);
  // `lengths` has one entry, or one for each cache. None is negative.
  absl::Status Truncate(std::vector<int32_t> lengths);

  // Takes all the memory that the change needs, so that End cannot fail.
  absl::Status Reserve(const Operation& operation);

  // Commits if the outcome is good. The device must be done with the call.
  void End(const absl::StatusOr<Outcome>& outcome);

 private:
  absl::Status CheckShape(int32_t index, const LayerShape& shape) const;
  absl::Status ReserveGrowth(CacheUse& use);
  absl::Status ReserveTruncation(CacheUse& use, int32_t length);
  int32_t TruncatedLength(size_t index) const;
  void Release(bool commit);

  CacheStore* store_;
  std::optional<int32_t> layer_;
  std::vector<uint64_t> numbers_;
  std::vector<CacheUse> uses_;
  std::optional<std::vector<int32_t>> truncated_lengths_;
  // Null but in a new change.
  std::shared_ptr<MadeChange> change_;
  bool keeps_reply_ = false;
  std::shared_ptr<const MadeChange> made_;
};

}  // namespace attnd::engine

#endif  // ATTND_SERVER_ENGINE_CACHE_TRANSACTION_H_
