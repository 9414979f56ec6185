#ifndef ATTND_SERVER_CONTEXTS_CATALOG_H_
#define ATTND_SERVER_CONTEXTS_CATALOG_H_

#include <atomic>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "server/contexts/owner_index.h"

namespace attnd::contexts {

// Every owner's index, kept up with what other servers do. Thread-safe.
class Catalog {
 public:
  explicit Catalog(ObjectStore& store) : store_(&store) {}

  // Takes in all that was saved and deleted before the call.
  absl::Status Refresh();
  // Only if that has never been done.
  absl::Status Load() { return loaded_ ? absl::OkStatus() : Refresh(); }
  bool is_loaded() const { return loaded_; }

  // It lasts as long as this does.
  OwnerIndex& Of(const Id& owner);
  // Of all owners.
  Usage usage();
  std::vector<Key> HandedOverBefore(absl::Time time);
  void NoteBlobs(int64_t read_failures, std::span<const Key> blobs);
  PendingWork& pending() { return pending_; }

 private:
  std::vector<std::pair<Id, OwnerIndex*>> Owners();

  ObjectStore* store_;
  PendingWork pending_;
  std::mutex owners_mutex_;
  std::map<Id, OwnerIndex> owners_;

  std::mutex refresh_mutex_;
  // The folder's, from before the last listing.
  std::string version_;
  std::atomic<bool> loaded_ = false;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_CATALOG_H_
