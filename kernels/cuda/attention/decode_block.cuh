// The sizes and the shared memory of a block of the decode kernel.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_DECODE_BLOCK_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_DECODE_BLOCK_CUH_

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/attention/code_tile.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/attention/tile_work.cuh"

namespace attnd::cuda {

// Which of the two are coded.
enum class Codes : uint8_t { kNone, kKeys, kValues, kBoth };

// Up to 68 KB of buffers at every size: any of these GPUs holds a block.
template <DType kDType, int kSize, Codes kCodes>
struct DecodeBlock {
  static constexpr int kRows = kDecodeTileRows;
  static constexpr int kHeadBytes = kSize * BitsPerElement(kDType) / 8;
  static constexpr bool kCodedKeys = kCodes == Codes::kKeys || kCodes == Codes::kBoth;
  static constexpr bool kCodedValues = kCodes == Codes::kValues || kCodes == Codes::kBoth;
  static constexpr int kTokenBytes =
      (kCodedKeys ? kSize : kHeadBytes) + (kCodedValues ? kSize : kHeadBytes);
  static constexpr int kKeys = kTokenBytes <= 256 ? 32 : 16;
  static constexpr int kWarps = DecodeWarpsFor(kHeadBytes);
  static constexpr int kBlocks = DecodeBlocks(kSize);
  static_assert(kPageTokens % kKeys == 0);

  template <bool kCoded>
  using Tile = std::conditional_t<kCoded, CodeTile<kKeys, kSize>, WarpTileOf<kDType, kKeys, kSize>>;
  struct Stage {
    Tile<kCodedKeys> k;
    Tile<kCodedValues> v;
  };
  static constexpr int kStages = std::max<int>((64 << 10) / (kWarps * sizeof(Stage)), 2);
  // A warp's result. Rows start in different banks.
  struct Part {
    float sums[kRows][kSize + 8];
    float max[kRows];
    float sum[kRows];
  };
  union Own {
    Stage stages[kStages];
    Part part;
  };

  TileWork work;
  RowOptions row_options[kRows];
  RowWriter writers[kRows];
  QueryUnits<kSize> q_units;
  WarpTileOf<kDType, kRows, kSize> q;
  // A launch of many tiles leaves out the warps that would have no keys, so that more blocks fit.
  Own warps[kWarps];
};

// Those that this launch has of kWarps.
__device__ __forceinline__ int DecodeWarps() { return static_cast<int>(blockDim.x / kWarpSize); }

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_DECODE_BLOCK_CUH_
