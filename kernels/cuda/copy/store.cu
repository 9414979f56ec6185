// The store kernel. A block takes a tile, and a thread 16 bytes or 4 converted elements at a time.
#include <cstdint>

#include "kernels/cuda/copy/launch.h"
#include "kernels/cuda/elements.cuh"

namespace attnd::cuda {
namespace {

constexpr int kThreads = 512;

// Calls `move(from, to, piece)` on `pieces` pieces of each head.
__device__ __forceinline__ void ForEachPiece(const StoreTile& tile, uint32_t pieces, auto move) {
  for (uint32_t index = threadIdx.x; index < pieces * tile.heads * tile.rows; index += kThreads) {
    const uint32_t row = index / pieces / tile.heads;
    const uint32_t head = index / pieces % tile.heads;
    move(tile.from.Head(row, head), tile.to.Head(row, head), index % pieces);
  }
}

__global__ void __launch_bounds__(kThreads) StoreTiles(const StoreTile* tiles) {
  const StoreTile tile = tiles[blockIdx.x];
  const auto copy = [](const void* from, void* to, uint32_t piece) {
    static_cast<uint4*>(to)[piece] = static_cast<const uint4*>(from)[piece];
  };
  const auto convert = [&](const void* from, void* to, int32_t piece) {
    const int32_t column = 4 * piece;
    StoreFour(tile.to_dtype, to, column,
              column < tile.size ? LoadFour(tile.from_dtype, from, column) : float4{});
  };
  if (tile.from_dtype == tile.to_dtype) {
    ForEachPiece(tile, tile.head_bytes() / sizeof(uint4), copy);
  } else {
    ForEachPiece(tile, HeadPitch(tile.to_dtype, tile.size) / 4, convert);
  }
}

}  // namespace

cudaError_t LaunchStore(const StoreTile* tiles, size_t count, cudaStream_t stream) {
  StoreTiles<<<count, kThreads, 0, stream>>>(tiles);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
