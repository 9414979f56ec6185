// The gated delta rule on tensor cores for a chunk or two, such as a draft's tokens, on any GPU.
//
// Nearly all its time goes to moving states. So it has no ring and no warps that only solve, and
// several blocks fit on a multiprocessor: one's state moves while another computes.
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/gated_delta/advance.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/prefetch_sequence.cuh"
#include "kernels/cuda/gated_delta/segment.cuh"
#include "kernels/cuda/gated_delta/solve_chunk.cuh"

namespace attnd::cuda {
namespace {

// Each has one strip of the state, and the first also solve a chunk each.
constexpr int kShortWarps = 4;

template <DType kDType, int kKeySize, bool kPerChannel>
struct ShortMemory {
  Chunk<kDType, kKeySize, kPerChannel> chunks[kMaxShortTokens / kSide];
  Segment segment;
};

template <DType kDType, int kKeySize, bool kPerChannel>
__global__ void __launch_bounds__(kShortWarps* kWarpSize, kKeySize <= 128 ? 4 : 2)
    ShortGatedDeltaKernel(const __grid_constant__ GatedDeltaBatch batch, uint32_t slices) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): nothing initialises shared memory.
  extern __shared__ __align__(kSwizzleBytes) std::byte memory[];
  auto& [chunks, segment] = *reinterpret_cast<ShortMemory<kDType, kKeySize, kPerChannel>*>(memory);
  const GatedDeltaShape& shape = batch.shape;
  const uint32_t tile = blockIdx.x / slices;
  if (threadIdx.x == 0) segment.Plan(batch, batch.tiles[tile]);
  if (threadIdx.x == kWarpSize) PrefetchSequence(batch, tile / shape.out_heads());
  __syncthreads();

  const int warp = FreshWarp();
  const int first_column = static_cast<int>(blockIdx.x % slices * kShortWarps * kSide);
  if (warp * kSide < segment.end_token) {
    // A solver has no registers for its part of the state until it is done.
    const int column = first_column + warp * kSide + Lane() % 2 * 8;
    if (segment.from != nullptr && column < shape.value_size) {
#pragma unroll 1
      for (int key = Lane() / 2; key < shape.key_size; key += kWarpSize / 2) {
        PrefetchToL2(segment.from + key * shape.value_size + column);
      }
    }
    // A chunk holds the values of a whole slice of the chunked kernel.
    LoadAndSolveChunk<true>(
        segment, shape.key_size, warp * kSide,
        segment.v.From(first_column & -SliceColumns(kKeySize)), [] {}, chunks[warp]);
  }
  StateStrips<kDType, kKeySize, 1> state(shape, first_column + warp * kSide);
  state.Load(segment.from);
  ChunkOutput output(batch, segment, state.column());
  __syncthreads();
#pragma unroll 1
  for (auto* chunk = chunks; output.tokens_left() > 0; ++chunk, output.Next()) {
    AdvanceWarp<true>(state, *chunk, output);
  }
  state.Store(segment.to);
}

}  // namespace

cudaError_t LaunchShortGatedDelta(const GatedDeltaBatch& batch, cudaStream_t stream) {
  return DispatchChunk(batch.shape, [&]<DType kDType, int kKeySize, bool kPerChannel>() {
    const uint32_t slices = CeilDiv(batch.shape.value_size, kShortWarps * kSide);
    return LaunchKernel(ShortGatedDeltaKernel<kDType, kKeySize, kPerChannel>,
                        {.blocks = batch.tile_count * slices,
                         .threads = kShortWarps * kWarpSize,
                         .shared_bytes = sizeof(ShortMemory<kDType, kKeySize, kPerChannel>)},
                        stream, batch, slices);
  });
}

}  // namespace attnd::cuda
