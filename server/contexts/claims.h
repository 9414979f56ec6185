#ifndef ATTND_SERVER_CONTEXTS_CLAIMS_H_
#define ATTND_SERVER_CONTEXTS_CLAIMS_H_

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/contexts/keys.h"
#include "server/contexts/object_store.h"

namespace attnd::contexts {

// One run of a server.
struct ServerName {
  // As CacheStore::instance.
  std::string instance;
  // Empty if it advertises none.
  std::string address;
};

// Locks that servers take through the store: an object for each key, which names its holder. Calls
// for one key must not overlap. Thread-safe.
class Claims {
 public:
  Claims(ObjectStore& store, ServerName self) : store_(&store), self_(std::move(self)) {}

  const ServerName& self() const { return self_; }
  bool IsSelf(const ServerName& server) const { return server.instance == self_.instance; }

  absl::StatusOr<std::optional<ServerName>> HolderOf(const Key& key);
  // Returns the holder, which is this server unless another was first.
  absl::StatusOr<ServerName> Take(const Key& key);
  // If `holder` has it.
  absl::Status Release(const Key& key, std::string_view holder);

  // Shows the other servers that this one is handing its caches over.
  absl::Status SetLeaving(bool leaving);
  // True may be up to half a second old. False is always fresh.
  absl::StatusOr<bool> IsLeaving(std::string_view instance);

  struct Claim {
    Key key;
    std::string holder;
  };
  // Those of this server, and of any that has ended. One call at a time.
  absl::StatusOr<std::vector<Claim>> ListOwnAndAbandoned();

 private:
  struct Listed {
    std::string version;
    std::string holder;
  };

  ObjectStore* store_;
  const ServerName self_;
  // Whether it shows the mark that tells other servers that its claims are in use.
  std::atomic<bool> marked_ = false;
  std::mutex leaving_mutex_;
  std::string last_leaving_;
  absl::Time last_leaving_seen_;
  // The last listing, so that each claim is read once.
  absl::flat_hash_map<Key, Listed> listed_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_CLAIMS_H_
