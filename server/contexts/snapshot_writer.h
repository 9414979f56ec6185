#ifndef ATTND_SERVER_CONTEXTS_SNAPSHOT_WRITER_H_
#define ATTND_SERVER_CONTEXTS_SNAPSHOT_WRITER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/contexts/holds.h"
#include "server/store/store.h"

namespace attnd::contexts {

std::vector<store::PageRef> PagesOf(const store::Layer& layer);

// Puts a snapshot's pages in blobs. Those that lie in a sound blob already stay there.
class SnapshotWriter {
 public:
  // Whether another context names that blob.
  using IsShared = absl::FunctionRef<bool(const Id& blob)>;

  // Decides where each page goes, and fills in the manifest's blobs and layers. The snapshot must
  // outlive this.
  SnapshotWriter(const store::Snapshot& snapshot, const Id& owner, IsShared is_shared,
                 Manifest& manifest);

  // Once this returns, the new blobs would survive a power cut. They are held until this is gone.
  absl::Status Write(ObjectStore& store, Holds& holds);
  // That no hold has lapsed since. The manifest's producer must ask.
  absl::Status CheckHeld() const;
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
    // Empty if the blob is there already.
    std::vector<PlannedPage> pages;
  };
  struct LayerPages {
    std::vector<store::PageRef> pages;
    std::vector<store::SourcePlace> places;
  };

  void ChooseBlobsToReuse(const std::map<int32_t, LayerPages>& layers, IsShared is_shared);
  Run PlaceNew(PlannedPage page, bool lasting);
  absl::Status WriteBlob(ObjectStore& store, const PlannedBlob& planned) const;

  const store::Snapshot* snapshot_;
  const Id owner_;
  std::vector<PlannedBlob> blobs_;
  absl::flat_hash_map<const store::PageSource*, int32_t> reused_;
  // The blob that is being filled, for each size of page and whether they are lasting.
  std::map<std::pair<int64_t, bool>, int32_t> filling_;
};

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_SNAPSHOT_WRITER_H_
