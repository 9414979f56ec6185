// A cache and its forks as they are stored in a hand-over.
#ifndef ATTND_SERVER_CONTEXTS_FAMILY_RECORD_H_
#define ATTND_SERVER_CONTEXTS_FAMILY_RECORD_H_

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/store.h"

namespace attnd::contexts {

struct FamilyRecord {
  // The layers of all the caches, numbered from 0, so that one manifest can name them.
  store::Snapshot layers;
  // All the rest.
  std::vector<std::byte> bytes;
};

// Of at least one cache.
FamilyRecord EncodeFamily(std::span<const store::WholeCache> caches);
// DATA_LOSS unless it is sound, or FAILED_PRECONDITION if a later release wrote it.
absl::StatusOr<std::vector<store::WholeCache>> DecodeFamily(const FamilyRecord& record,
                                                            store::HostBudget& budget);

}  // namespace attnd::contexts

#endif  // ATTND_SERVER_CONTEXTS_FAMILY_RECORD_H_
