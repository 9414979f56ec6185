#ifndef ATTND_SERVER_CONTEXTS_SNAPSHOT_READER_H_
#define ATTND_SERVER_CONTEXTS_SNAPSHOT_READER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/contexts/holds.h"
#include "server/contexts/stored_manifest.h"
#include "server/store/store.h"

namespace attnd::contexts {

// A context whose blobs no sweep can delete while this lasts.
struct HeldContext {
  StoredManifest manifest;
  // As in the manifest.
  std::vector<std::shared_ptr<Blob>> blobs;
};

// It reads no page, so it reports only such damage to blobs as has been found before.
absl::StatusOr<HeldContext> HoldContext(ObjectStore& store, Holds& holds, const Key& key);

// Whether this server has the bulk of a context's first `length` tokens open or in memory, or there
// is too little of it to matter.
bool IsResident(const HeldContext& context, int32_t length, store::CacheStore& caches);

// Starts to load the first layers. Calls ask only one layer ahead, which would leave most of the
// network to a remote store idle.
void FetchAhead(const store::Snapshot& snapshot);

// With a `length`, only so many tokens of a context that can be cut. It lies on the device that has
// the context's pages, if one does.
absl::StatusOr<store::Snapshot> SnapshotOf(const HeldContext& context,
                                           std::optional<int32_t> length,
                                           store::CacheStore& caches);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_SNAPSHOT_READER_H_
