// The store kernel, and the one that expands pages of codes. A block takes a tile, and a thread up
// to 16 bytes or 8 elements at a time.
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/coding.cuh"
#include "kernels/cuda/copy/launch.h"
#include "kernels/cuda/elements.cuh"

namespace attnd::cuda {
namespace {

constexpr int kStoreThreads = 512;
// An expansion's tile is one head of a page.
constexpr int kExpansionThreads = 128;
// Each waits for two tables before it reads, so many share a multiprocessor.
constexpr int kExpansionBlocks = 8;

// Calls `move(from, to, piece)` on `pieces` pieces of each head.
__device__ __forceinline__ void ForEachPiece(const StoreTile& tile, uint32_t pieces, auto move) {
  for (uint32_t index = threadIdx.x; index < pieces * tile.heads * tile.rows; index += blockDim.x) {
    const uint32_t row = index / pieces / tile.heads;
    const uint32_t head = index / pieces % tile.heads;
    move(tile.from.Head(row, head), tile.to.Head(row, head), index % pieces);
  }
}

template <typename Word>
__device__ __forceinline__ void Copy(const StoreTile& tile) {
  ForEachPiece(tile, tile.head_bytes() / sizeof(Word),
               [](const void* from, void* to, uint32_t piece) {
                 static_cast<Word*>(to)[piece] = static_cast<const Word*>(from)[piece];
               });
}

__device__ __forceinline__ bool MovesWholeVectors(const StoreTile& tile) {
  const auto low_bits = [](const StoreTile::Side& side) {
    return reinterpret_cast<uintptr_t>(side.data) | side.head_stride | side.row_stride;
  };
  return (low_bits(tile.from) | low_bits(tile.to) | tile.head_bytes()) % sizeof(uint4) == 0;
}

__device__ __forceinline__ void Convert(const StoreTile& tile) {
  ForEachPiece(tile, HeadPitch(tile.to_dtype, tile.size) / 4,
               [&](const void* from, void* to, int32_t piece) {
                 const int32_t column = 4 * piece;
                 StoreFour(tile.to_dtype, to, column,
                           column < tile.size ? LoadFour(tile.from_dtype, from, column) : float4{});
               });
}

__device__ __forceinline__ float& ScaleOf(const StoreTile& tile, int row, int head, int group) {
  return reinterpret_cast<float*>(tile.scales.Head(row, head))[group];
}

// Half of a warp takes any group of any head, so that even one token is done in one round.
__device__ __forceinline__ void Encode(const StoreTile& tile) {
  const int groups = CodeGroups(tile.size);
  const int count = tile.rows * tile.heads * groups;
  for (int pair = 2 * FreshWarp(); pair < count; pair += kStoreThreads / kGroupLanes) {
    const int index = min(pair + Lane() / kGroupLanes, count - 1);
    const int row = index / groups / tile.heads;
    const int head = index / groups % tile.heads;
    const GroupLane lane(tile.size, index % groups);
    Octet x;
    uint2 codes = {};
    lane.Load(tile.from_dtype, tile.from.Head(row, head), tile.size, x);
    const float scale = lane.Encode(x, tile.from_dtype, codes);
    if (!lane.in_head() || pair + Lane() / kGroupLanes == count) continue;
    *reinterpret_cast<uint2*>(tile.to.Head(row, head) + lane.column()) = codes;
    if (lane.column() % kCodeGroup == 0) ScaleOf(tile, row, head, index % groups) = scale;
  }
}

// Of at most a page. Half of a warp takes several rows, and reads them all before it needs the
// first.
template <int kThreads>
__device__ __forceinline__ void Decode(const StoreTile& tile, int head, int group) {
  constexpr int kRowsAtOnce = kThreads / kGroupLanes;
  constexpr int kOwnRows = kPageTokens / kRowsAtOnce;
  const GroupLane lane(tile.size, group);
  const auto first_row = static_cast<int>(threadIdx.x / kGroupLanes);
  const int rows = lane.in_head() ? tile.rows - first_row : 0;
  const std::byte* from = tile.from.Head(first_row, head) + lane.column();
  const auto* scale = reinterpret_cast<const std::byte*>(&ScaleOf(tile, first_row, head, group));
  uint2 codes[kOwnRows] = {};
  float scales[kOwnRows] = {};
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    if (i * kRowsAtOnce < rows) {
      codes[i] = __ldcs(reinterpret_cast<const uint2*>(from));
      scales[i] = __ldg(reinterpret_cast<const float*>(scale));
    }
    from += int64_t{kRowsAtOnce} * tile.from.row_stride;
    scale += int64_t{kRowsAtOnce} * tile.scales.row_stride;
  }
  std::byte* to = tile.to.Head(first_row, head);
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    Octet x;
    lane.Decode(codes[i], scales[i], x);
    if (i * kRowsAtOnce < rows) lane.Store(x, tile.to_dtype, to, tile.size);
    to += int64_t{kRowsAtOnce} * tile.to.row_stride;
  }
}

__global__ void __launch_bounds__(kStoreThreads) StoreTiles(const StoreTile* tiles) {
  const StoreTile tile = tiles[blockIdx.x];
  if (tile.from_dtype == tile.to_dtype) {
    MovesWholeVectors(tile) ? Copy<uint4>(tile) : Copy<uint32_t>(tile);
  } else if (tile.to_dtype == DType::kCodes) {
    Encode(tile);
  } else if (tile.from_dtype == DType::kCodes) {
    for (int i = 0; i < tile.heads * CodeGroups(tile.size); ++i) {
      Decode<kStoreThreads>(tile, i % tile.heads, i / tile.heads);
    }
  } else {
    Convert(tile);
  }
}

__global__ void __launch_bounds__(kExpansionThreads, kExpansionBlocks)
    ExpandPages(const __grid_constant__ Expansion expansion) {
  const auto block = static_cast<int32_t>(blockIdx.x);
  const StoreTile tile = expansion.TileOf(block / expansion.heads, block % expansion.heads,
                                          static_cast<int32_t>(blockIdx.y));
  if (tile.from_dtype != DType::kCodes) return Copy<uint4>(tile);
  for (int group = 0; group < CodeGroups(tile.size); ++group)
    Decode<kExpansionThreads>(tile, 0, group);
}

}  // namespace

cudaError_t LaunchStore(const StoreTile* tiles, size_t count, cudaStream_t stream) {
  StoreTiles<<<count, kStoreThreads, 0, stream>>>(tiles);
  return cudaGetLastError();
}

cudaError_t LaunchExpansion(const Expansion& expansion, cudaStream_t stream) {
  const dim3 blocks(expansion.page_count * expansion.heads, expansion.halves);
  ExpandPages<<<blocks, kExpansionThreads, 0, stream>>>(expansion);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
