#ifndef ATTND_SERVER_CONTEXTS_HAND_OVER_H_
#define ATTND_SERVER_CONTEXTS_HAND_OVER_H_

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/contexts/catalog.h"
#include "server/contexts/claims.h"
#include "server/contexts/holds.h"
#include "server/contexts/key_locks.h"
#include "server/contexts/requests.h"
#include "server/store/store.h"

namespace attnd::contexts {

// As attnd.v1.ResumeCacheReply.
struct Whereabouts {
  ServerName server;
  bool moving = false;
};

// Takes open caches from a server that stops to one that goes on, through the store. A family,
// which is a cache and its forks, moves as one manifest. Only the server that has its claim may
// write that, or take it up and delete it. hand_over.cc has the steps. Thread-safe.
class HandOver {
 public:
  using OwnerName = absl::FunctionRef<std::string_view(uint64_t token)>;

  // `address` is this server's advertised one, if it has one. The rest must outlive this.
  HandOver(ObjectStore& store, Holds& holds, Catalog& catalog, store::CacheStore& caches,
           std::string address);

  // Hands the open caches over, and returns how many. The others are served while a family is
  // written. It begins none after the `deadline`, and leaves one that a change keeps busy for
  // longer than its `patience`.
  int64_t Leave(OwnerName owner_name, absl::Time deadline, absl::Duration patience);
  // After the last Leave.
  void FinishLeaving();

  // Unset if only the store can tell.
  std::optional<absl::StatusOr<Whereabouts>> FindHere(const Caller& caller, std::string_view id,
                                                      uint64_t change);
  // Takes the cache up, unless another server has it.
  absl::StatusOr<Whereabouts> Resume(const User& user, std::string_view id, uint64_t change);

  // Removes what has expired, and the claims that nobody needs any more.
  absl::Status Tidy();

 private:
  absl::StatusOr<int64_t> Send(const store::Family& family, std::string_view owner,
                               absl::Time deadline, absl::Duration patience);
  absl::Status Write(const Key& key, std::string_view family,
                     std::span<const store::WholeCache> caches);
  // Unset if the store shows neither a claim nor a manifest.
  absl::StatusOr<std::optional<Whereabouts>> Look(const Key& key, const User& user,
                                                  std::string_view id);
  absl::Status TakeUp(const Key& key, const Caller& caller, std::string_view wanted);
  absl::Status DeleteManifest(const Key& key);
  absl::Status Expire(const Key& key, absl::Time oldest);
  absl::Status ClearClaims();
  std::optional<std::string> ServedFamily(const Key& key);
  void SetServedFamily(const Key& key, std::optional<std::string_view> family);

  ObjectStore* store_;
  Holds* holds_;
  Catalog* catalog_;
  store::CacheStore* caches_;
  Claims claims_;
  KeyLocks locks_;
  std::mutex clearing_mutex_;
  std::atomic<bool> left_ = false;

  std::mutex served_mutex_;
  // The families that this server has claimed and may have changed. Any manifest of one is stale.
  absl::flat_hash_map<Key, std::string> served_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_HAND_OVER_H_
