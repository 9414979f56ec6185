// The CUDA attention kernels. Each runs on the calling thread's current GPU.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_H_
#define ATTND_KERNELS_CUDA_ATTENTION_H_

#include <cstdint>
#include <memory>

#include "kernels/attention_kernel.h"
#include "kernels/cuda/gpu.h"
#include "kernels/problem.h"

namespace attnd::cuda {

struct TileSizes;

enum class AttentionKind : uint8_t {
  // Up to 16 rows at a time, on the tensor cores of any GPU.
  kDecode,
  // The same tiles for small requests of plain sequences, in 16 bits on sm_90.
  kFewKeys,
  // Many queries at a time, at the sizes of tile_sizes.h: wgmma and TMA, on sm_90 alone.
  kHopper,
  // The same with tiles of only as many heads as divide their rows, where a group does not.
  kUngroupedHopper,
  // That by pairs of blocks, which share each load of K and V.
  kPairedHopper,
  // Such pairs with the tiles of kHopper.
  kGroupedPairHopper,
  // kHopper with small tiles, for head sizes up to 128.
  kShortHopper,
  // Likewise with mma.sync and cp.async, from sm_80, and for float32 too.
  kAmpere,
  // Float32 arithmetic for every shape, format and GPU.
  kGeneral,
};

std::unique_ptr<const AttentionKernel> MakeAttention(AttentionKind kind, const Gpu& gpu);

constexpr bool IsPaired(AttentionKind kind) {
  return kind == AttentionKind::kPairedHopper || kind == AttentionKind::kGroupedPairHopper;
}

// For a kernel with tiles of many queries: its entry for a shape, or null if it has none.
const TileSizes* SizesOf(AttentionKind kind, const Gpu& gpu, const AttentionShape& shape);
TileShape TileOf(AttentionKind kind, const AttentionShape& shape, const TileSizes& sizes);

// Those of MakeAttention's kernel, which takes the shape.
AttentionTraits TraitsOf(AttentionKind kind, const Gpu& gpu, const AttentionShape& shape);

// Whether kDecode reads a shape's codes itself.
bool DecodeTakesCodes(const AttentionShape& shape);

// The fastest that takes the shape, or for one with codes, that takes it once it is Expanded.
AttentionKind ChooseAttention(const Gpu& gpu, const AttentionShape& shape,
                              const AttentionExtent& extent);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_H_
