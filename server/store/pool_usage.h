#ifndef ATTND_SERVER_STORE_POOL_USAGE_H_
#define ATTND_SERVER_STORE_POOL_USAGE_H_

#include <cstdint>

namespace attnd::store {

struct TierUsage {
  int64_t bytes = 0;
  // A spill tier's does not count spare copies, which give way to any page that needs the room.
  int64_t used_bytes = 0;
};

// Since the start.
struct PagingCounts {
  // Calls that found all their pages on the device, and calls that waited.
  int64_t hits = 0;
  int64_t misses = 0;
  double wait_seconds = 0;
  // Copied to the device from another tier, and from it to a spill tier.
  int64_t loaded_bytes = 0;
  int64_t spilled_bytes = 0;
};

struct PoolUsage {
  // On the device. What it keeps of contexts that no cache has open does not count as used.
  int64_t bytes = 0;
  int64_t used_bytes = 0;
  int64_t caches = 0;
  TierUsage spill_memory;
  TierUsage spill_disk;
  // The most that pages without a source may take in all tiers together, and what they do take.
  TierUsage unsaved;
  PagingCounts paging;
};

}  // namespace attnd::store

#endif  // ATTND_SERVER_STORE_POOL_USAGE_H_
