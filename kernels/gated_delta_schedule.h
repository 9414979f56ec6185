// Plans on the host which tiles a gated delta kernel computes, and in which launches.
#ifndef ATTND_KERNELS_GATED_DELTA_SCHEDULE_H_
#define ATTND_KERNELS_GATED_DELTA_SCHEDULE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/gated_delta.h"
#include "kernels/gated_delta_kernel.h"

namespace attnd {

struct GatedDeltaSchedule {
  struct Launch {
    GatedDeltaPhase phase = GatedDeltaPhase::kOutput;
    int32_t tile_count = 0;
  };

  // Longest first within each stage.
  std::vector<GatedDeltaTile> tiles;
  // Each takes the next tiles. Long work is cut between tiles, which changes no result.
  std::vector<Launch> launches;
};

GatedDeltaSchedule ScheduleGatedDelta(const GatedDeltaShape& shape, const GatedDeltaTraits& traits,
                                      std::span<const GatedDeltaSequence> sequences);

// These read only a sequence's length and segment_length, in constant time.

// The tiles that ScheduleGatedDelta lists for it.
int64_t CountTiles(const GatedDeltaShape& shape, const GatedDeltaSequence& sequence);
// A multiple of 16.
int64_t ScratchBytes(const GatedDeltaShape& shape, const GatedDeltaSequence& sequence);

// An estimate of the device's time for one request.
double EstimateSeconds(const GatedDeltaShape& shape, const GatedDeltaTraits& traits,
                       std::span<const int32_t> lengths);

}  // namespace attnd

#endif  // ATTND_KERNELS_GATED_DELTA_SCHEDULE_H_
