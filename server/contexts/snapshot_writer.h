#ifndef ATTND_SERVER_CONTEXTS_SNAPSHOT_WRITER_H_
#define ATTND_SERVER_CONTEXTS_SNAPSHOT_WRITER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/contexts/holds.h"
#include "server/contexts/small_objects.h"
#include "server/store/store.h"

namespace attnd::contexts {

std::vector<store::PageRef> PagesOf(const store::Layer& layer);

// INVALID_ARGUMENT if no server could read it back.
absl::StatusOr<std::vector<std::byte>> EncodeReadableHead(const Manifest& manifest);

// Puts a snapshot's pages in blobs. Those that lie in a sound blob already stay there, and one that
// several layers share is written once.
class SnapshotWriter {
 public:
  // Whether another context names that blob.
  using IsShared = absl::FunctionRef<bool(const Id& blob)>;

  // Decides where each page goes, and fills in the manifest's blobs and layers. The store and the
  // snapshot must outlive this.
  SnapshotWriter(ObjectStore& store, const store::Snapshot& snapshot, const Key& key,
                 IsShared is_shared, Manifest& manifest);
  // Adds a last blob, whose one page is these bytes. They too must outlive this.
  void AddBlobOf(std::span<const std::byte> bytes, Manifest& manifest);

  // Writes the new blobs and then the manifest, which is those pieces. Once this returns, all would
  // survive a power cut. The blobs are held until this is gone.
  absl::Status Write(Holds& holds, const Pieces& manifest, bool replace);
  // Tells the pages where they now lie. Only after the commit, or they would keep a failed save's
  // blobs on a full disk.
  void Adopt();

  int64_t written_bytes() const;

 private:
  struct PlannedPage {
    store::PageRef page;
    // Set if some of its rows hold no kept token, and so may hold anything.
    const store::KeyFormat* partial = nullptr;
    KeyRange rows;
  };
  struct PlannedBlob {
    BlobInfo info;
    std::shared_ptr<Blob> blob;
    // Both are empty if the blob is there already.
    std::vector<PlannedPage> pages;
    std::span<const std::byte> bytes;
  };

  void ChooseBlobsToReuse(IsShared is_shared);
  Run PlaceNew(PlannedPage page, bool lasting);
  absl::Status WriteBlobs(Holds& holds);
  absl::Status WriteBlob(const PlannedBlob& planned) const;

  ObjectStore* store_;
  const store::Snapshot* snapshot_;
  const Key key_;
  std::vector<PlannedBlob> blobs_;
  absl::flat_hash_map<const store::PageSource*, int32_t> reused_;
  // Where each new page goes, by its id and the rows that it keeps.
  absl::flat_hash_map<std::tuple<uint64_t, int32_t, int32_t>, Run> placed_;
  // The blob that is being filled, for each size of page and whether they are lasting.
  std::map<std::pair<int64_t, bool>, int32_t> filling_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_SNAPSHOT_WRITER_H_
