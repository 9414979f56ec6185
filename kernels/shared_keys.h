// Finds the keys that several sequences have in common, so that a launch reads them once for all.
#ifndef ATTND_KERNELS_SHARED_KEYS_H_
#define ATTND_KERNELS_SHARED_KEYS_H_

#include <cstdint>
#include <vector>

#include "kernels/attention.h"

namespace attnd {

struct PlannedSequence {
  AttentionSequence sequence;
  // A copy of its page table, or null.
  const int32_t* pages_on_host = nullptr;
};

// Whether a sequence that has been split can take part. Options that differ from one of its rows to
// the next rule that out.
bool MayShareKeys(const AttentionSequence& sequence, TileShape tile);

// Sorts the sequences by q_row, and adds a stand-in wherever neighbours start with the same whole
// splits: fewer than there are sequences that may share keys. A row's part of a split has the same
// bits in a stand-in's tile as in its own.
void ShareKeys(std::vector<PlannedSequence>& sequences, TileShape tile);

}  // namespace attnd

#endif  // ATTND_KERNELS_SHARED_KEYS_H_
