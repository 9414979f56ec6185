// How a server keeps blobs from every server's sweep. docs/context-format.md says why it is safe.
#ifndef ATTND_SERVER_CONTEXTS_HOLDS_H_
#define ATTND_SERVER_CONTEXTS_HOLDS_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/contexts/blob.h"

namespace attnd::contexts {

// While any server shows this mark, no hold is let go.
inline constexpr std::string_view kSweepMark = "sweep";
std::string HoldMark(const Id& blob);

// The blobs that this server uses, each with a mark. Thread-safe.
class Holds {
 public:
  explicit Holds(std::shared_ptr<ObjectStore> store)
      : context_(std::make_shared<BlobContext>(std::move(store))) {}

  // For a blob that is about to be written.
  absl::StatusOr<std::shared_ptr<Blob>> HoldNew(const Id& owner, const BlobInfo& info);
  // The blob is safe only if a manifest is seen to name it after this.
  absl::StatusOr<std::shared_ptr<Blob>> Hold(const Id& owner, const BlobInfo& info);
  // Lets go of the blobs that nothing uses any more, unless a sweep is under way. Returns them.
  absl::StatusOr<std::vector<Key>> Release();

  // Those of that owner that are in use.
  std::vector<BlobInfo> InUse(const Id& owner) const;
  int64_t read_bytes() const { return context_->read_bytes; }

 private:
  struct Entry {
    std::weak_ptr<Blob> blob;
    BlobInfo info;
    bool marked = false;
    // Changes whenever it comes into use again.
    int64_t use = 0;
  };

  absl::StatusOr<std::shared_ptr<Blob>> Take(const Key& key, const BlobInfo& info, bool needs_mark);

  const std::shared_ptr<BlobContext> context_;
  mutable std::mutex mutex_;
  absl::flat_hash_map<Key, Entry> entries_;
  int64_t uses_ = 0;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_HOLDS_H_
