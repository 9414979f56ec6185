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
    const int32_t whole = Quotient(mask.heads, tile.heads);
    return {
        .head_tiles = whole * tile.heads == mask.heads ? whole : mask.heads,
        .query_tiles = mask.row_stride == 0 ? 1 : Quotient(sequence.q_len - 1, tile.queries) + 1,
        .words = Words(sequence, tile_keys)};
  }

  ATTND_HOST_DEVICE int64_t size() const { return int64_t{head_tiles} * query_tiles * words; }

  // A tile's first word.
  ATTND_HOST_DEVICE static MaskClasses* Find(const AttentionSequence& sequence,
                                             const TileShape& shape, int32_t tile_keys,
                                             const AttentionTile& tile) {
    int64_t row = sequence.mask.row_stride == 0 ? 0 : Quotient(tile.first_query, shape.queries);
    // A block waits for these divisions before it can start, and most masks need none.
    if (sequence.mask.heads > 1) {
      const MaskGrid grid = Of(sequence, shape, tile_keys);
      const int32_t head_tile = Quotient(tile.first_head, shape.heads);
      row += int64_t{head_tile < grid.head_tiles ? head_tile : head_tile % grid.head_tiles} *
             grid.query_tiles;
    }
    return sequence.mask_classes + row * Words(sequence, tile_keys);
  }

 private:
  ATTND_HOST_DEVICE static int32_t Words(const AttentionSequence& sequence, int32_t tile_keys) {
    return Quotient(sequence.kv_len - 1, MaskClasses::kTiles * tile_keys) + 1;
  }
  // A GPU divides faster without signs.
  ATTND_HOST_DEVICE static int32_t Quotient(uint32_t a, uint32_t b) {
    return static_cast<int32_t>(a / b);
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
