#ifndef ATTND_SERVER_CONTEXTS_CONTEXTS_H_
#define ATTND_SERVER_CONTEXTS_CONTEXTS_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/contexts/catalog.h"
#include "server/contexts/hand_over.h"
#include "server/contexts/holders.h"
#include "server/contexts/holds.h"
#include "server/contexts/key_locks.h"
#include "server/contexts/requests.h"
#include "server/contexts/snapshot_reader.h"

namespace attnd::contexts {

// docs/operations.md defines each.
struct Counters {
  std::atomic<int64_t> name_hits = 0;
  std::atomic<int64_t> name_misses = 0;
  std::atomic<int64_t> prefix_hits = 0;
  std::atomic<int64_t> prefix_misses = 0;
  std::atomic<int64_t> hit_tokens = 0;
  std::atomic<int64_t> missed_tokens = 0;
  std::atomic<int64_t> written_bytes = 0;
};

// Saves caches to a store that other servers may share, and opens them again. context.proto says
// how that behaves, and docs/context-format.md how it works. Calls block. Thread-safe.
class Contexts {
 public:
  // `caches` must outlive this. `address` is the server's advertised one, if it has one.
  Contexts(std::shared_ptr<ObjectStore> store, store::CacheStore& caches, const Quota& quota = {},
           const std::string& address = "");

  // Starts threads that follow other servers' changes and sweep, until this is destroyed. With a
  // remote store it then takes up to a few seconds to prepare memory for the contexts there.
  void StartTending();
  // Does that now. Without `always_sweep`, it sweeps only if a blob is known to have lost a use.
  absl::Status Tidy(bool always_sweep = true);

  // It waits for another save of that name, and does not begin once it is `abandoned`.
  absl::StatusOr<Summary> Save(
      const User& user, const SaveRequest& request,
      absl::FunctionRef<bool()> abandoned = [] { return false; });
  absl::StatusOr<Opened> Open(const User& user, std::string_view name,
                              Routing routing = Routing::kHere);
  absl::StatusOr<Opened> OpenPrefix(const User& user, const PrefixRequest& request,
                                    Routing routing = Routing::kHere);
  absl::StatusOr<Listing> List(const User& user, std::string_view after = "");
  absl::Status Delete(const User& user, std::string_view name);

  HandOver& hand_over() { return hand_over_; }
  const Quota& quota() const { return quota_; }
  Usage usage() { return catalog_.usage(); }
  const Counters& counters() const { return counters_; }
  const RequestCounts* request_counts() const { return store_->request_counts(); }
  int64_t read_bytes() const { return holds_.read_bytes(); }

 private:
  absl::StatusOr<Summary> SaveAlone(const Key& key, const Caller& caller,
                                    const SaveRequest& request);
  // Sets `reached_store` once it is past this server's own limits.
  absl::Status Commit(const Key& key, const SaveRequest& request, const store::Snapshot& snapshot,
                      Manifest& manifest, bool& reached_store);
  absl::Status CheckLingering(const Key& key, const Manifest& manifest);
  absl::StatusOr<Opened> OpenHeld(const Key& key, HeldContext context,
                                  std::optional<int32_t> length, const Caller& caller,
                                  Routing routing);
  absl::Status ReleaseHolds();
  void PopulatePool();

  const std::shared_ptr<ObjectStore> store_;
  store::CacheStore* caches_;
  const Quota quota_;
  Holds holds_;
  Catalog catalog_;
  const Holders holders_;
  HandOver hand_over_;
  Counters counters_;
  KeyLocks saving_;

  std::mutex sweep_mutex_;
  // Last, so that they stop first.
  std::jthread following_;
  std::jthread sweeping_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_CONTEXTS_H_
