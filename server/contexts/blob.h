#ifndef ATTND_SERVER_CONTEXTS_BLOB_H_
#define ATTND_SERVER_CONTEXTS_BLOB_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/contexts/manifest.h"
#include "server/contexts/object_store.h"
#include "server/store/page_pool.h"

namespace attnd::contexts {

// It is seeded with the blob and the index, so a page or a file in the wrong place fails it.
uint64_t PageChecksum(const Id& blob, int32_t index, std::span<const std::byte> page);

// What all blobs share. Thread-safe.
class BlobContext {
 public:
  explicit BlobContext(std::shared_ptr<ObjectStore> store) : store_(std::move(store)) {}

  ObjectStore& store() const { return *store_; }
  // A page that could not be read when it was last tried.
  std::optional<int32_t> DamagedPage(const Key& blob) const;
  void SetDamagedPage(const Key& blob, std::optional<int32_t> page);

  std::atomic<int64_t> read_bytes = 0;

 private:
  const std::shared_ptr<ObjectStore> store_;
  mutable std::mutex mutex_;
  absl::flat_hash_map<Key, int32_t> damaged_;
};

// A blob in use. Its pages own it and it knows them, so all caches that have one of them share it,
// whichever context they came from. Thread-safe.
class Blob final : public store::PageSource, public std::enable_shared_from_this<Blob> {
 public:
  Blob(std::shared_ptr<BlobContext> context, const Id& owner, const BlobInfo& info,
       std::optional<int64_t> term)
      : context_(std::move(context)), key_{owner, info.id}, info_(info), term_(term) {}

  const Key& key() const { return key_; }
  const BlobInfo& info() const { return info_; }
  // Whether no sweep can remove it. In a store that cannot be written, another server's may.
  bool held() const { return term_ == context_->store().Term(); }

  absl::Status Read(int64_t offset, std::span<std::byte> to) const override;
  Name name() const override { return key_.id; }
  bool is_remote() const override { return context_->store().IsRemote(); }
  // Reads no page but one that was found damaged, in case it has been restored.
  absl::Status CheckKnownDamage() const;
  // The same, and that it is there and has its size.
  absl::Status Check() const;

  // Appends `count` pages from `first`: those that the pool has already, and else new ones.
  absl::Status AppendPages(store::PagePool& pool, const store::PageFormat& format, int32_t first,
                           int32_t count, std::vector<store::PageRef>& pages);
  // Says that `page` has the very bytes that lie at `index`.
  void Adopt(int32_t index, const store::PageRef& page);
  // One in which something refers to that page, or null.
  store::PagePool* PoolWith(int32_t index);

 private:
  absl::Status ReadRange(int64_t offset, std::span<std::byte> to) const;
  absl::StatusOr<std::shared_ptr<const std::vector<uint64_t>>> Checksums() const;
  absl::Status ReadPages(int32_t& index, std::span<std::byte> to) const;
  // Needs pages_mutex_.
  std::vector<store::WeakPageRef>& PagesIn(store::PagePool& pool);

  const std::shared_ptr<BlobContext> context_;
  const Key key_;
  const BlobInfo info_;
  // The store's, when the blob was marked.
  const std::optional<int64_t> term_;

  mutable std::mutex checksums_mutex_;
  mutable std::shared_ptr<const std::vector<uint64_t>> checksums_;
  std::mutex pages_mutex_;
  std::map<store::PagePool*, std::vector<store::WeakPageRef>> pages_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_BLOB_H_
