// The store kernel. A block takes a tile, and a thread up to 16 bytes or 8 elements at a time.
#include <cstdint>

#include "kernels/cuda/coding.cuh"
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

template <typename Word>
__device__ __forceinline__ void Copy(const StoreTile& tile) {
  ForEachPiece(tile, tile.head_bytes() / sizeof(Word),
               [](const void* from, void* to, int32_t piece) {
                 static_cast<Word*>(to)[piece] = static_cast<const Word*>(from)[piece];
               });
}

__device__ __forceinline__ bool MovesWholeVectors(const StoreTile& tile) {
  const auto low_bits = [](const StoreTile::Side& side) {
    return reinterpret_cast<uintptr_t>(side.data) | side.head_stride | side.row_stride;
  };
  return (low_bits(tile.from) | low_bits(tile.to) | tile.head_bytes()) % sizeof(uint4) == 0;
}

// Encodes or decodes, a group to half of a warp.
__device__ __forceinline__ void Code(const StoreTile& tile) {
  const int groups = CodeGroups(tile.size);
  const int count = tile.rows * tile.heads * groups;
  for (int pair = 2 * FreshWarp(); pair < count; pair += kThreads / kGroupLanes) {
    // With an odd count, the last group is done twice.
    const int index = min(pair + Lane() / kGroupLanes, count - 1);
    const int row = index / groups / tile.heads;
    const int head = index / groups % tile.heads;
    const GroupLane lane(tile.size, index % groups);
    const std::byte* from = tile.from.Head(row, head);
    std::byte* to = tile.to.Head(row, head);
    float& scale = reinterpret_cast<float*>(tile.scales.Head(row, head))[index % groups];
    Octet x;
    uint2 codes = {};
    if (tile.to_dtype == DType::kCodes) {
      lane.Load(tile.from_dtype, from, tile.size, x);
      scale = lane.Encode(x, tile.from_dtype, codes);
      if (lane.in_head()) *reinterpret_cast<uint2*>(to + lane.column()) = codes;
    } else {
      if (lane.in_head()) codes = *reinterpret_cast<const uint2*>(from + lane.column());
      lane.Decode(codes, scale, x);
      lane.Store(x, tile.to_dtype, to, tile.size);
    }
  }
}

__global__ void __launch_bounds__(kThreads) StoreTiles(const StoreTile* tiles) {
  const StoreTile tile = tiles[blockIdx.x];
  const auto convert = [&](const void* from, void* to, int32_t piece) {
    const int32_t column = 4 * piece;
    StoreFour(tile.to_dtype, to, column,
              column < tile.size ? LoadFour(tile.from_dtype, from, column) : float4{});
  };
  if (tile.from_dtype == tile.to_dtype) {
    MovesWholeVectors(tile) ? Copy<uint4>(tile) : Copy<uint32_t>(tile);
  } else if (IsFloat(tile.from_dtype) && IsFloat(tile.to_dtype)) {
    ForEachPiece(tile, HeadPitch(tile.to_dtype, tile.size) / 4, convert);
  } else {
    Code(tile);
  }
}

}  // namespace

cudaError_t LaunchStore(const StoreTile* tiles, size_t count, cudaStream_t stream) {
  StoreTiles<<<count, kThreads, 0, stream>>>(tiles);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
