// Plans on the host which tiles a kernel computes, in which order and in how many launches.
#ifndef ATTND_KERNELS_ATTENTION_SCHEDULE_H_
#define ATTND_KERNELS_ATTENTION_SCHEDULE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/attention_kernel.h"

namespace attnd {

struct AttentionSchedule {
  // Covers every query of every head once. Longest first within groups whose keys and values fit
  // in a cache together.
  std::vector<AttentionTile> tiles;
  // How many tiles each launch takes in turn. Where the list is cut changes no result.
  std::vector<int32_t> launch_sizes;
};

AttentionSchedule ScheduleAttention(const AttentionShape& shape, const AttentionTraits& traits,
                                    std::span<const AttentionSequence> sequences);

// The tiles that ScheduleAttention lists for a sequence of `q_len` queries.
int64_t CountTiles(const AttentionShape& shape, const TileShape& tile, int32_t q_len);

// An estimate of one worker's time for one tile of `sequence`.
double EstimateTileSeconds(const AttentionTraits& traits, const AttentionSequence& sequence,
                           const AttentionTile& tile);

// An estimate of the device's time for one sequence, found in constant time.
double EstimateSeconds(const AttentionShape& shape, const AttentionTraits& traits,
                       const AttentionSequence& sequence);

}  // namespace attnd

#endif  // ATTND_KERNELS_ATTENTION_SCHEDULE_H_
