// What an AttentionBatch says of all its sequences together. None of it changes a result.
#ifndef ATTND_KERNELS_LAUNCH_HINTS_H_
#define ATTND_KERNELS_LAUNCH_HINTS_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/shared_keys.h"

namespace attnd {

// Sets all of them but first_pages.
void AddLaunchHints(std::span<const PlannedSequence> sequences, AttentionBatch& batch);

// For batch.first_pages: the pages that the queries see, or if those are too many, the first of
// each split, or else none. `batch` has its other hints.
std::vector<int32_t> ListFirstPages(std::span<const PlannedSequence> sequences,
                                    const AttentionBatch& batch);

}  // namespace attnd

#endif  // ATTND_KERNELS_LAUNCH_HINTS_H_
