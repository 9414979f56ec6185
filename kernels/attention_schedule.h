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
  struct Launch {
    AttentionPhase phase = AttentionPhase::kAttend;
    int32_t tile_count = 0;
  };

  // First the mask tiles to classify, and the inputs to bound. Then every query of every head once
  // for each split, longest first within groups whose keys and values fit in a cache together. Then
  // the rows to merge.
  std::vector<AttentionTile> tiles;
  // Each takes the next tiles. Where the list is cut changes no result.
  std::vector<Launch> launches;
};

// The scratch memory that a sequence needs once its split_keys is set. A multiple of 16.
int64_t PartBytes(const AttentionShape& shape, const AttentionSequence& sequence);

// And what it needs for mask_classes: 0 if its mask is not worth a launch. A multiple of 16.
int64_t MaskClassBytes(const AttentionTraits& traits, const AttentionSequence& sequence);

// Whether the mask_classes of `a` serve for `b` too, as where a batch broadcasts its mask.
bool CanShareMaskClasses(const AttentionTraits& traits, const AttentionSequence& a,
                         const AttentionSequence& b);

// The scratch memory for input_bounds.
int64_t InputBoundBytes(const AttentionShape& shape, const AttentionTraits& traits,
                        const AttentionSequence& sequence);

AttentionSchedule ScheduleAttention(const AttentionShape& shape, const AttentionTraits& traits,
                                    std::span<const AttentionSequence> sequences);

// The tiles that ScheduleAttention lists for a sequence.
int64_t CountTiles(const AttentionShape& shape, const AttentionTraits& traits,
                   const AttentionSequence& sequence);

// An estimate of one worker's time for one tile of `sequence`.
double EstimateTileSeconds(const AttentionTraits& traits, const AttentionSequence& sequence,
                           const AttentionTile& tile);

// An estimate of the device's time for one sequence, found in constant time.
double EstimateSeconds(const AttentionShape& shape, const AttentionTraits& traits,
                       const AttentionSequence& sequence);

}  // namespace attnd

#endif  // ATTND_KERNELS_ATTENTION_SCHEDULE_H_
