#ifndef ATTND_KERNELS_CPU_TILE_SIZE_H_
#define ATTND_KERNELS_CPU_TILE_SIZE_H_

#include <algorithm>
#include <cstdint>

#include "kernels/attention.h"

namespace attnd::cpu {

// Rows (queries times heads) of a full tile. Fetching and packing a key costs as much as using it
// for about 30 rows, so more are better, until the buffers (0.55 MB at head size 128) leave the L2
// cache or threads go without a tile. This is 256 rounded up to whole blocks of 6 and groups of 8.
inline constexpr int32_t kTileRows = 264;

// The heads of a group share a tile, so that even one query reads its keys once.
inline TileShape TileFor(const AttentionShape& shape) {
  int32_t heads = std::min(shape.group_size(), kTileRows / 8);
  while (shape.group_size() % heads != 0) --heads;
  return {.queries = kTileRows / heads, .heads = heads};
}

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_TILE_SIZE_H_
