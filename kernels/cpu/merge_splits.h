#ifndef ATTND_KERNELS_CPU_MERGE_SPLITS_H_
#define ATTND_KERNELS_CPU_MERGE_SPLITS_H_

#include "kernels/attention.h"

namespace attnd::cpu {

// Writes out and lse for one tile of AttentionPhase::kMerge.
void MergeSplits(const AttentionBatch& batch, const AttentionTile& row);

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_MERGE_SPLITS_H_
