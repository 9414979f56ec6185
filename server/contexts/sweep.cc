#include "server/contexts/sweep.h"

#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "server/contexts/holds.h"
#include "server/contexts/parallel.h"
#include "server/contexts/small_objects.h"

namespace attnd::contexts {
namespace {

// Manifests are checked before marks, as a server that opens a context takes its holds while the
// manifest is there.
absl::Status KeepOnlyUnused(ObjectStore& store, Catalog& catalog, std::vector<Key>& blobs) {
  std::erase_if(blobs, [&](const Key& blob) { return catalog.Of(blob.owner).IsNeeded(blob.id); });
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> listed, store.ListMarks());
  const absl::flat_hash_set<std::string> marks(listed.begin(), listed.end());
  std::erase_if(blobs, [&](const Key& blob) { return marks.contains(HoldMark(blob.id)); });
  return absl::OkStatus();
}

}  // namespace

absl::Status Sweep(ObjectStore& store, Catalog& catalog) {
  const int64_t read_failures = catalog.pending().read_failures;
  ABSL_ASSIGN_OR_RETURN(const auto objects, store.List(kBlobFolder));
  std::vector<Key> blobs;
  for (const ObjectStore::Object& object : objects) {
    if (const auto key = Key::Parse(object.name)) blobs.push_back(*key);
  }
  catalog.NoteBlobs(read_failures, blobs);
  // A first look, which proves nothing but usually finds that there is nothing to do.
  ABSL_RETURN_IF_ERROR(KeepOnlyUnused(store, catalog, blobs));
  if (blobs.empty()) return absl::OkStatus();

  // Else a save could write its manifest after those are read, and let go before the holds are.
  const int64_t term = store.Term();
  absl::Status looked = store.Mark(kSweepMark);
  if (looked.ok()) looked = catalog.Refresh();
  if (looked.ok()) looked = KeepOnlyUnused(store, catalog, blobs);
  looked.Update(store.Unmark(kSweepMark));
  ABSL_RETURN_IF_ERROR(looked);
  if (store.Term() != term) return LostTerm();
  // Else a power cut could bring back a manifest without its blobs.
  ABSL_RETURN_IF_ERROR(store.Sync(kManifestFolder));
  return InParallel(store, blobs.size(),
                    [&](size_t i) { return DeleteIfThere(store, blobs[i].In(kBlobFolder)); });
}

}  // namespace attnd::contexts
