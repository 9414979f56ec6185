// The entry points of the CUDA attention kernels, and what their tiles hold.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_LAUNCH_H_
#define ATTND_KERNELS_CUDA_ATTENTION_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "kernels/attention.h"

namespace attnd::cuda {

// A tile's rows are (query, head) pairs, heads innermost. Heads that share keys go in one tile, so
// that few queries read them once, and causal ones waste less at the diagonal. With a group such as
// 7, that is worth leaving up to an eighth of the rows empty.
inline TileShape PackHeads(const AttentionShape& shape, int32_t rows) {
  int32_t heads = std::min(shape.group_size(), rows);
  while (shape.group_size() % heads != 0 || rows % heads > rows / 8) --heads;
  return {.queries = rows / heads, .heads = heads};
}

// For many queries, which then leave no row empty.
inline TileShape PackWholeRows(const AttentionShape& shape, int32_t rows) {
  const int32_t heads = std::gcd(shape.group_size(), rows);
  return {.queries = rows / heads, .heads = heads};
}

// AttentionPhase::kClassify, for a kernel whose tiles have `keys` keys.
cudaError_t LaunchClassifyMasks(const AttentionBatch& batch, TileShape tile, int32_t keys,
                                cudaStream_t stream);

// AttentionPhase::kBound, likewise. A `dependent` launch needs sm_90.
cudaError_t LaunchBoundInputs(const AttentionBatch& batch, TileShape tile, int32_t keys,
                              bool dependent, cudaStream_t stream);

// Each of these takes the shapes of its table in tile_sizes.h. In the first two, `workers` blocks
// or pairs of blocks stay resident and share the tiles.
cudaError_t LaunchHopperAttention(const AttentionBatch& batch, TileShape tile, int workers,
                                  bool paired, cudaStream_t stream);
cudaError_t LaunchShortHopperAttention(const AttentionBatch& batch, TileShape tile, int workers,
                                       cudaStream_t stream);
cudaError_t LaunchAmpereAttention(const AttentionBatch& batch, cudaStream_t stream);

// The general kernel keeps its rows' outputs in registers, so it takes fewer rows of large heads.
constexpr int32_t GeneralTileRows(int32_t value_size) { return value_size <= 256 ? 64 : 32; }
inline constexpr int32_t kGeneralTileKeys = 64;

cudaError_t LaunchGeneralAttention(const AttentionBatch& batch, cudaStream_t stream);

// One tensor-core instruction's rows. They take as much of a group as they can, whatever its size.
inline constexpr int32_t kDecodeTileRows = 16;
inline bool AllCoded(const KvFormat& format) {
  return format.key_dtype == DType::kCodes && format.value_dtype == DType::kCodes;
}
// The head size that it pads a shape up to.
inline int32_t DecodeSize(const AttentionShape& shape) {
  const int32_t size = RoundUp(std::max(shape.key_size, shape.value_size), 64);
  return size == 192 && shape.format.has_codes() ? 256 : size;
}
// In a whole block, for heads that are padded to so many bytes.
constexpr int32_t DecodeWarpsFor(int32_t head_bytes) { return head_bytes > 256 ? 2 : 4; }
// The blocks that fit in a multiprocessor of an H100.
constexpr int32_t DecodeBlocks(int32_t size) { return size == 192 ? 4 : 3; }
// Those that long tiles should have. On large codes, three are no faster than two, so a last wave
// would be slow wherever three of its blocks met.
inline int32_t DecodeBlocksOnLongTiles(const AttentionShape& shape) {
  const int32_t size = DecodeSize(shape);
  return AllCoded(shape.format) && size == 128 ? 2 : DecodeBlocks(size);
}
inline TileShape DecodeTile(const AttentionShape& shape) {
  int32_t heads = std::min(shape.group_size(), kDecodeTileRows);
  while (shape.group_size() % heads != 0) --heads;
  return {.queries = kDecodeTileRows / heads, .heads = heads};
}

cudaError_t LaunchDecodeAttention(const AttentionBatch& batch, bool dependent, cudaStream_t stream);

// By DecodeSize, the blocks that fit in a multiprocessor if they have one strip of keys.
constexpr int32_t FewKeysBlocks(int32_t size) {
  if (size == 64) return 10;
  return size == 128 ? 9 : 7;
}
// It has the decode kernel's tiles, of which up to `workers` start at once.
cudaError_t LaunchFewKeysAttention(const AttentionBatch& batch, int workers, cudaStream_t stream);

// AttentionPhase::kMerge, for any of them.
cudaError_t LaunchMergeSplits(const AttentionBatch& batch, bool dependent, cudaStream_t stream);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_LAUNCH_H_
