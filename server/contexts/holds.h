// How a server keeps blobs from every server's sweep. docs/context-format.md says why it is safe.
#ifndef ATTND_SERVER_CONTEXTS_HOLDS_H_
#define ATTND_SERVER_CONTEXTS_HOLDS_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/contexts/blob.h"

namespace attnd::contexts {

std::string HoldMark(const Id& blob);

// The blobs that this server uses, each with a mark. Thread-safe.
class Holds {
 public:
  using Blobs = std::vector<std::shared_ptr<Blob>>;

  explicit Holds(std::shared_ptr<ObjectStore> store)
      : context_(std::make_shared<BlobContext>(std::move(store))) {}

  // For blobs that are about to be written.
  absl::StatusOr<Blobs> HoldNew(const Id& owner, std::span<const BlobInfo> infos);
  // A blob is safe only if a manifest is seen to name it after this.
  absl::StatusOr<Blobs> Hold(const Id& owner, std::span<const BlobInfo> infos);
  // Lets go of the blobs that nothing uses any more, unless a sweep is under way. Returns them.
  absl::StatusOr<std::vector<Key>> Release();

  // Those of that owner that are in use.
  std::vector<BlobInfo> InUse(const Id& owner) const;
  int64_t read_bytes() const { return context_->read_bytes; }

 private:
  struct Entry {
    std::weak_ptr<Blob> blob;
    BlobInfo info;
    // The store's, when it was last marked.
    std::optional<int64_t> term;
    // Changes whenever it comes into use again.
    int64_t use = 0;
  };

  absl::StatusOr<Blobs> Take(const Id& owner, std::span<const BlobInfo> infos, bool needs_marks);

  const std::shared_ptr<BlobContext> context_;
  // Shared while marks are shown, and exclusive while they are taken back.
  std::shared_mutex marking_;
  mutable std::mutex mutex_;
  absl::flat_hash_map<Key, Entry> entries_;
  int64_t uses_ = 0;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_HOLDS_H_
