// Joins the segments of a sequence: the state after each is its M times the state before, plus N.
//
// That is a chain of small float32 products, but the state's columns are independent. A block takes
// a few of them through the whole chain. A lane has four rows of M and a warp an eighth of each
// sum.
#include <cstdint>

#include "kernels/cuda/early_launch.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {
namespace {

constexpr int kRows = kLargestChunkedHead;
// Every block reads all of each M. With fewer columns L2 sets the pace; with more, the arithmetic.
constexpr int kColumns = 12;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kOwnTerms = kRows / kWarps;
constexpr int kOwnElements = kRows * kColumns / kThreads;
static_assert(kRows == 4 * kWarpSize);

struct Shared {
  alignas(16) float state[kRows][kColumns];
  // Padded, so that columns start in different banks.
  alignas(16) float sums[kWarps][kColumns][kRows + 4];
};

// A thread's part of one segment's summary.
struct Part {
  float4 transition[kOwnTerms] = {};
  float offset[kOwnElements] = {};
};

class Block {
 public:
  __device__ explicit Block(const GatedDeltaShape& shape) : shape_(shape) {}

  __device__ __forceinline__ void Fetch(const float* summary, bool with_transition,
                                        Part& own) const {
    const int pitch = shape_.transition_pitch();
    const int first_term = Warp() * kOwnTerms;
    const int terms = with_transition && 4 * Lane() < pitch ? shape_.key_size - first_term : 0;
    const float* transition = summary + shape_.transition_start() + first_term * pitch + 4 * Lane();
#pragma unroll
    for (int i = 0; i < kOwnTerms; ++i) {
      if (i < terms) own.transition[i] = *reinterpret_cast<const float4*>(transition + i * pitch);
    }
#pragma unroll
    for (int i = 0; i < kOwnElements; ++i) {
      if (Exists(i)) own.offset[i] = summary[Index(i)];
    }
  }

  __device__ __forceinline__ static void Multiply(const Part& own, Shared& shared) {
    float4 sums[kColumns] = {};
#pragma unroll
    for (int i = 0; i < kOwnTerms; ++i) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        sums[c] = MultiplyAdd(shared.state[Warp() * kOwnTerms + i][c], own.transition[i], sums[c]);
      }
    }
#pragma unroll
    for (int c = 0; c < kColumns; ++c)
      reinterpret_cast<float4*>(shared.sums[Warp()][c])[Lane()] = sums[c];
  }

  // Replaces N by the state after its segment. Rows past the state's own stay zero.
  __device__ __forceinline__ void Finish(float (&after)[kOwnElements], bool with_product,
                                         float* summary, Shared& shared) const {
#pragma unroll
    for (int i = 0; i < kOwnElements; ++i) {
      for (int warp = 0; with_product && warp < kWarps; ++warp)
        after[i] += shared.sums[warp][OwnColumn(i)][Row(i)];
    }
#pragma unroll
    for (int i = 0; i < kOwnElements; ++i) {
      shared.state[Row(i)][OwnColumn(i)] = Exists(i) ? after[i] : 0;
      if (Exists(i)) summary[Index(i)] = after[i];
    }
  }

 private:
  __device__ static int Warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
  __device__ static int Row(int i) {
    return static_cast<int>((i * kThreads + threadIdx.x) / kColumns);
  }
  __device__ static unsigned OwnColumn(int i) { return (i * kThreads + threadIdx.x) % kColumns; }
  __device__ static int Column(int i) {
    return static_cast<int>(blockIdx.y * kColumns + OwnColumn(i));
  }
  __device__ bool Exists(int i) const {
    return Row(i) < shape_.key_size && Column(i) < shape_.value_size;
  }
  __device__ int Index(int i) const { return Row(i) * shape_.value_size + Column(i); }

  const GatedDeltaShape& shape_;
};

__global__ void __launch_bounds__(kThreads, 1)
    JoinSegments(const __grid_constant__ GatedDeltaBatch batch) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  AwaitPreviousKernel();
  AdmitNextKernel();
  const GatedDeltaShape& shape = batch.shape;
  const GatedDeltaTile tile = batch.tiles[blockIdx.x];
  const GatedDeltaSequence sequence = batch.sequences[tile.sequence];
  const int state_head = shape.HeadOf(tile.head, shape.state_heads());
  const int summaries = sequence.segments() - 1;
  const Block block(shape);

  // The first segment's N started from the initial state, so it has no M.
  Part next;
  block.Fetch(SummaryOf(shape, sequence, 0, state_head), false, next);
  for (int segment = 0; segment < summaries; ++segment) {
    Part own = next;
    if (segment + 1 < summaries)
      block.Fetch(SummaryOf(shape, sequence, segment + 1, state_head), true, next);
    if (segment > 0) Block::Multiply(own, shared);
    __syncthreads();
    block.Finish(own.offset, segment > 0, SummaryOf(shape, sequence, segment, state_head), shared);
    __syncthreads();
  }
}

}  // namespace

cudaError_t LaunchJoinSegments(const GatedDeltaBatch& batch, cudaStream_t stream) {
  const dim3 blocks(batch.tile_count, CeilDiv(batch.shape.value_size, kColumns));
  return LaunchEarly(JoinSegments, blocks, kThreads, sizeof(Shared), stream, batch);
}

}  // namespace attnd::cuda
