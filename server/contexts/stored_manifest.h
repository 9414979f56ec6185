#ifndef ATTND_SERVER_CONTEXTS_STORED_MANIFEST_H_
#define ATTND_SERVER_CONTEXTS_STORED_MANIFEST_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/contexts/manifest.h"
#include "server/contexts/object_store.h"

namespace attnd::contexts {

enum class ManifestPart : bool { kHead, kWhole };

struct StoredManifest {
  Manifest head;
  int64_t head_bytes = 0;
  // Tells this manifest from any other of its name.
  uint64_t head_checksum = 0;
  // Only with ManifestPart::kWhole.
  std::vector<int32_t> tokens;
  std::string client_state;
};

// Checks all that it reads, and that it is the manifest of that name.
absl::StatusOr<StoredManifest> ReadManifest(ObjectStore& store, const Key& key, ManifestPart part);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_STORED_MANIFEST_H_
