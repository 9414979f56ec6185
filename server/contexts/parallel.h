#ifndef ATTND_SERVER_CONTEXTS_PARALLEL_H_
#define ATTND_SERVER_CONTEXTS_PARALLEL_H_

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/contexts/object_store.h"

namespace attnd::contexts {

using IndexedWork = absl::FunctionRef<absl::Status(size_t index)>;

// Does work(0) to work(count - 1) on so many threads, the caller's among them. It begins no more
// after an error, and returns that.
absl::Status InParallel(size_t count, size_t threads, IndexedWork work);
// The same for small calls on that store, with as many threads as hide its latency.
absl::Status InParallel(const ObjectStore& store, size_t count, IndexedWork work);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_PARALLEL_H_
