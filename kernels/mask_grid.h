#ifndef ATTND_KERNELS_MASK_GRID_H_
#define ATTND_KERNELS_MASK_GRID_H_

#include <cstdint>

#include "kernels/attention.h"
#include "kernels/host_device.h"

namespace attnd {

// The layout of a sequence's mask_classes: [head_tiles, query_tiles, words]. Tiles between which
// the mask is broadcast share their classes.
struct MaskGrid {
  int32_t head_tiles = 0;
  int32_t query_tiles = 0;
  int32_t words = 0;

  ATTND_HOST_DEVICE static MaskGrid Of(const AttentionSequence& sequence, const TileShape& tile,
                                       int32_t tile_keys) {
    const Mask& mask = sequence.mask;
    return {.head_tiles = mask.heads % tile.heads == 0 ? mask.heads / tile.heads : mask.heads,
            .query_tiles = mask.row_stride == 0 ? 1 : (sequence.q_len - 1) / tile.queries + 1,
            .words = (sequence.kv_len - 1) / (MaskClasses::kTiles * tile_keys) + 1};
  }

  ATTND_HOST_DEVICE int64_t size() const { return int64_t{head_tiles} * query_tiles * words; }

  // The first word of the tile at a query and a head.
  ATTND_HOST_DEVICE int64_t Start(const TileShape& tile, int32_t query, int32_t head) const {
    const int32_t query_tile = query_tiles == 1 ? 0 : query / tile.queries;
    return (int64_t{head / tile.heads % head_tiles} * query_tiles + query_tile) * words;
  }
};

// The time that finding input_bounds takes, as a share of that of attending to every key.
ATTND_HOST_DEVICE inline float BoundingCost(const AttentionShape& shape,
                                            const AttentionSequence& sequence) {
  // An H100 reads a key and its value in the time of about 256 scores, and a query in half of that.
  return 256 / (static_cast<float>(sequence.q_len) * static_cast<float>(shape.group_size())) +
         128 / static_cast<float>(sequence.kv_len);
}

}  // namespace attnd

#endif  // ATTND_KERNELS_MASK_GRID_H_
