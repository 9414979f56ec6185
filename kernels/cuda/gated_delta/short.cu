// The gated delta rule on tensor cores for a chunk or two, such as a draft's tokens, on any GPU.
//
// Nearly all its time goes to moving states. So it has no ring and no warps that only solve, and
// several blocks fit on a multiprocessor: one's state moves while another computes.
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/gated_delta/advance.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/gated_delta/prefetch.cuh"
#include "kernels/cuda/gated_delta/segment.cuh"
#include "kernels/cuda/gated_delta/solve_chunk.cuh"
#include "kernels/cuda/l2_cache.cuh"

namespace attnd::cuda {
namespace {

// Each has one strip of the state, and the first also solve a chunk each.
constexpr int kShortWarps = 4;
constexpr int kShortColumns = kShortWarps * kSide;

template <DType kDType, int kKeySize, bool kPerChannel>
struct ShortMemory {
  Chunk<kDType, kKeySize, kPerChannel> chunks[kMaxShortTokens / kSide];
  Segment segment;
  Segment successor;
};

// Each block also brings to L2 its part of the tile that is `lead` tiles on.
template <DType kDType, int kKeySize, bool kPerChannel>
__global__ void __launch_bounds__(kShortWarps* kWarpSize, kKeySize <= 128 ? 4 : 2)
    ShortGatedDeltaKernel(const __grid_constant__ SlicedBatch batch, int32_t lead) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): nothing initialises shared memory.
  extern __shared__ __align__(kSwizzleBytes) std::byte memory[];
  auto& [chunks, segment, successor] =
      *reinterpret_cast<ShortMemory<kDType, kKeySize, kPerChannel>*>(memory);
  const GatedDeltaShape& shape = batch.shape;
  const int tile = batch.tile();
  const bool has_successor = lead < batch.tile_count - tile;
  if (threadIdx.x == 0 || (threadIdx.x == 1 && has_successor)) {
    const int own = threadIdx.x == 0 ? tile : tile + lead;
    batch.PrefetchSequence(own);
    (threadIdx.x == 0 ? segment : successor).Plan(batch, own);
  }
  __syncthreads();

  const int warp = FreshWarp();
  const int first_column = batch.slice() * kShortColumns;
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
  if (has_successor && warp == kShortWarps - 1 && successor.from != nullptr) {
    PrefetchShareOfState(shape, successor.from, first_column, kShortColumns, Lane(), kWarpSize);
  }
  if (has_successor && warp == kShortWarps - 2 && batch.slice() == 0) {
    successor.PrefetchFirstChunk(shape);
  }
  ChunkOutput output(batch, segment, state.column());
  __syncthreads();
#pragma unroll 1
  for (auto* chunk = chunks; output.tokens_left() > 0; ++chunk, output.Next()) {
    AdvanceWarp<true>(state, *chunk, output);
  }
  state.Store(segment.to);
}

}  // namespace

cudaError_t LaunchShortGatedDelta(int multiprocessors, const GatedDeltaBatch& batch,
                                  cudaStream_t stream) {
  return DispatchChunk(batch.shape, [&]<DType kDType, int kKeySize, bool kPerChannel>() {
    const SlicedBatch sliced(batch, CeilDiv(batch.shape.value_size, kShortColumns));
    // A quarter of the blocks under way. Further ahead, states are pushed out of L2 before their
    // use.
    const int32_t lead = CeilDiv(multiprocessors, sliced.slices);
    return LaunchKernel(ShortGatedDeltaKernel<kDType, kKeySize, kPerChannel>,
                        {.blocks = sliced.blocks(),
                         .threads = kShortWarps * kWarpSize,
                         .shared_bytes = sizeof(ShortMemory<kDType, kKeySize, kPerChannel>)},
                        stream, sliced, lead);
  });
}

}  // namespace attnd::cuda
