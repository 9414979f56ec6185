#ifndef ATTND_SERVER_CONTEXTS_OWNER_INDEX_H_
#define ATTND_SERVER_CONTEXTS_OWNER_INDEX_H_

#include <atomic>
#include <condition_variable>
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
#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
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

// Caches that were handed over do not count.
struct Usage {
  int64_t contexts = 0;
  // Manifests, and once each the blobs that they name.
  int64_t bytes = 0;
  // Those of the contexts that are known to be damaged.
  int64_t damaged = 0;
};

// What an index asks of the thread that tends the store.
struct PendingWork {
  // A manifest could not be read just now.
  std::atomic<bool> refresh = false;
  // A blob may have lost its last use.
  std::atomic<bool> sweep = false;
  // How many times a manifest has turned out to be unreadable.
  std::atomic<int64_t> read_failures = 0;
};

// What a server remembers of one owner's manifests. It may be out of date, so it only says where to
// look. Thread-safe, and holds no lock while it waits for the store.
class OwnerIndex {
 public:
  struct Match {
    Id id{};
    int32_t length = 0;
    uint64_t head_checksum = 0;
  };
  // Gives the room back when it is dropped.
  using Reservation = std::shared_ptr<void>;

  OwnerIndex(ObjectStore& store, const Id& owner, PendingWork& pending)
      : store_(&store), owner_(owner), pending_(&pending) {}

  // Reads that manifest again, or forgets it if it is gone. `version` is from an earlier listing.
  void Reload(const Id& id, const std::string& version = "");
  // Those that differ from a listing, each with its version there.
  std::vector<std::pair<Id, std::string>> Outdated(
      const absl::flat_hash_map<Id, std::string>& listed) const;
  // The context matches nothing from now on.
  void NoteDamage(const Id& id);

  absl::StatusOr<std::optional<Match>> FindPrefix(std::string_view model,
                                                  std::span<const int32_t> tokens);
  // The next name in order, with its id.
  std::optional<std::pair<std::string, Id>> NextAfter(std::string_view name) const;
  // UNAVAILABLE while a manifest could not be read for a reason that may pass.
  absl::Status CheckComplete() const;
  Usage usage() const;
  bool Has(const Id& id) const;
  std::vector<Id> HandedOverBefore(absl::Time time) const;

  // Whether a manifest other than `except` names the blob.
  bool IsNamed(const Id& blob, const std::optional<Id>& except = std::nullopt) const;
  // Also if one that cannot be read may name it.
  bool IsNeeded(const Id& blob) const;
  // Gives all the blobs in a listing that began after so many PendingWork::read_failures. A
  // manifest that was unreadable before then can name no other.
  void NoteBlobs(int64_t read_failures, std::span<const Key> blobs);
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

    bool handed_over() const { return name.starts_with(kHandOverMark); }
  };
  // Of a manifest's tokens.
  struct Block {
    Id id{};
    uint64_t head_checksum = 0;
    int64_t offset = 0;
    int32_t length = 0;
    uint64_t seed = 0;
    uint64_t checksum = 0;
  };
  // A model, and whether its contexts match only whole.
  using TreeKey = std::pair<std::string, bool>;

  // Reload, but for putting it in its tree.
  void Update(const Id& id, const std::string& version);
  // Calls `attempt` under the lock until it needs no block but those that have been read for it.
  absl::Status WithBlocks(absl::FunctionRef<void(PrefixTree::Reader)> attempt);
  absl::StatusOr<std::vector<int32_t>> ReadBlock(const Block& block) const;

  // These need mutex_.
  void Apply(const Id& id, const std::string& version, absl::StatusOr<StoredManifest> stored);
  void Add(Entry added);
  void Remove(const Id& id);
  void Unindex(Entry& entry);
  void SetDamaged(Entry& entry);
  void AskAgain(Entry& entry);
  int64_t GrowthOf(const Id& id, int64_t bytes, std::span<const BlobInfo> blobs) const;

  ObjectStore* store_;
  const Id owner_;
  PendingWork* pending_;

  mutable std::mutex mutex_;
  absl::node_hash_map<Id, Entry> entries_;
  std::map<std::string_view, Id> names_;
  std::map<TreeKey, PrefixTree> trees_;
  // How many saved contexts name each, and how many caches that were handed over.
  absl::flat_hash_map<Id, int64_t> blobs_;
  absl::flat_hash_map<Id, int64_t> handed_blobs_;
  absl::flat_hash_map<Id, absl::Time> handed_over_;
  // The manifests whose heads could not be read, and the only blobs that they can name, if known.
  absl::flat_hash_map<Id, absl::Status> unreadable_;
  std::optional<absl::flat_hash_set<Id>> maybe_named_;
  int64_t last_read_failure_ = 0;
  // One thread at a time reads a head, so that an older one never replaces a newer.
  absl::flat_hash_set<Id> reading_;
  std::condition_variable read_;
  Usage usage_;
  Usage reserved_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_OWNER_INDEX_H_
