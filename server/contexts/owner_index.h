#ifndef ATTND_SERVER_CONTEXTS_OWNER_INDEX_H_
#define ATTND_SERVER_CONTEXTS_OWNER_INDEX_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "server/contexts/manifest.h"
#include "server/contexts/object_store.h"
#include "server/contexts/prefix_tree.h"
#include "server/contexts/stored_manifest.h"

namespace attnd::contexts {

// Of each owner.
struct Quota {
  int64_t contexts = INT64_MAX;  // --max-contexts-per-caller
  int64_t bytes = INT64_MAX;     // --max-saved-bytes-per-caller
};

struct Usage {
  int64_t contexts = 0;
  // Manifests, and once each the blobs that they name.
  int64_t bytes = 0;
  // Those of the contexts that are known to be damaged.
  int64_t damaged = 0;
};

// What an index asks of the thread that tends the store.
struct Chores {
  // A manifest could not be read just now.
  std::atomic<bool> refresh = false;
  // A blob may have lost its last use.
  std::atomic<bool> sweep = false;
};

// What a server remembers of one owner's manifests. It may be out of date, so it only says where to
// look. Thread-safe.
class OwnerIndex {
 public:
  struct Match {
    Id id{};
    int32_t length = 0;
    uint64_t head_checksum = 0;
  };
  // Gives the room back when it is dropped.
  using Reservation = std::shared_ptr<void>;

  OwnerIndex(ObjectStore& store, const Id& owner, Chores& chores)
      : store_(&store), owner_(owner), chores_(&chores) {}

  // Reads that manifest again, or forgets it if it is gone.
  void Reload(const Id& id);
  // Does that for each that differs from a listing, which gives their versions.
  void Reconcile(const absl::flat_hash_map<Id, std::string>& listed);
  // The context matches nothing from now on.
  void NoteDamage(const Id& id);

  std::optional<Match> FindPrefix(std::string_view model, std::span<const int32_t> tokens);
  // The next name in order, with its id.
  std::optional<std::pair<std::string, Id>> NextAfter(std::string_view name) const;
  Usage usage() const;

  // Whether a manifest other than `except` names the blob.
  bool IsNamed(const Id& blob, const std::optional<Id>& except = std::nullopt) const;
  // Also if one that cannot be read may name it.
  bool IsNeeded(const Id& blob) const;
  // For a manifest of `bytes` that is about to be written as `id`, in the place of any other.
  absl::StatusOr<Reservation> Reserve(const Id& id, int64_t bytes, std::span<const BlobInfo> blobs,
                                      const Quota& quota);

 private:
  struct Entry : PrefixTree::Sequence {
    Id id{};
    std::string version;
    bool damaged = false;
    // The rest is set only if its head could be read.
    std::string name;
    std::string model;
    bool whole_only = false;
    uint64_t head_checksum = 0;
    int64_t head_bytes = 0;
    int64_t bytes = 0;
    std::vector<BlobInfo> blobs;
  };
  // A model, and whether its contexts match only whole.
  using TreeKey = std::pair<std::string, bool>;

  absl::StatusOr<StoredManifest> ReadHead(const Id& id) const;
  void LoadNew(std::span<const std::pair<Id, std::string>> listed);

  // These need mutex_.
  void Load(const Id& id, const std::string& version, absl::StatusOr<StoredManifest> stored);
  void Add(Entry added);
  void Remove(const Id& id);
  void Index(Entry& entry);
  void Unindex(Entry& entry);
  void NoteFailure(Entry& entry, const absl::Status& status);
  std::vector<int32_t> ReadBlock(const PrefixTree::Sequence& sequence, int32_t block);
  int64_t GrowthOf(const Id& id, int64_t bytes, std::span<const BlobInfo> blobs) const;

  ObjectStore* store_;
  const Id owner_;
  Chores* chores_;

  mutable std::mutex mutex_;
  absl::node_hash_map<Id, Entry> entries_;
  std::map<std::string_view, Id> names_;
  std::map<TreeKey, PrefixTree> trees_;
  // How many manifests name each.
  absl::flat_hash_map<Id, int64_t> blobs_;
  Usage usage_;
  Usage reserved_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_OWNER_INDEX_H_
