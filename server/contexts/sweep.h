#ifndef ATTND_SERVER_CONTEXTS_SWEEP_H_
#define ATTND_SERVER_CONTEXTS_SWEEP_H_

#include "absl/status/status.h"
#include "server/contexts/catalog.h"

namespace attnd::contexts {

// Deletes the blobs that no manifest names and no server holds. Other servers may do anything
// meanwhile, but each runs one sweep at a time.
absl::Status Sweep(ObjectStore& store, Catalog& catalog);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_SWEEP_H_
