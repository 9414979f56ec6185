#ifndef ATTND_KERNELS_CPU_TILE_SIZE_H_
#define ATTND_KERNELS_CPU_TILE_SIZE_H_

#include <algorithm>
#include <cstdint>

#include "kernels/attention.h"

namespace attnd::cpu {

// Rows (queries times heads) of a full tile. Packing a key costs as much as using it for about ten
// rows, so more are better, until a tile's buffers (0.4 MB at head size 128) leave the L2 cache.
inline constexpr int32_t kTileRows = 192;

// The heads of a group share a tile, so that even one query reads its keys once.
inline TileShape TileFor(const AttentionShape& shape) {
  int32_t heads = std::min(shape.group_size(), kTileRows / 6);
  while (shape.group_size() % heads != 0) --heads;
  return {.queries = kTileRows / heads, .heads = heads};
}

}  // namespace attnd::cpu

#endif  // ATTND_KERNELS_CPU_TILE_SIZE_H_
