// Joins the segments of a sequence: the state after each is its M times the state before, plus N.
//
// That is a chain of small float32 products, but the state's columns are independent. A block takes
// eight of them through the whole chain, while it fetches the next M into registers.
#include <cstdint>

#include "kernels/cuda/gated_delta/launch.h"

namespace attnd::cuda {
namespace {

constexpr int kRows = kLargestChunkedHead;
constexpr int kColumns = 8;
// Each sum is shared by this many threads.
constexpr int kParts = 2;
constexpr int kOwnTerms = kRows / kParts;
constexpr int kThreads = kRows * kParts;
constexpr int kOwnElements = kRows * kColumns / kThreads;

__global__ void __launch_bounds__(kThreads, 1)
    JoinSegments(const __grid_constant__ GatedDeltaBatch batch) {
  alignas(16) __shared__ float state[kRows][kColumns];
  // Padded, so that 8 columns of 4 rows lie in 32 banks.
  __shared__ float sums[kParts][kColumns][kRows + 4];
  const GatedDeltaShape& shape = batch.shape;
  const GatedDeltaTile tile = batch.tiles[blockIdx.x];
  const GatedDeltaSequence& sequence = batch.sequences[tile.sequence];
  const int state_head = shape.HeadOf(tile.head, shape.state_heads());
  const int summaries = sequence.segments() - 1;
  const auto thread = static_cast<int>(threadIdx.x);
  const int row = thread % kRows;
  const int part = thread / kRows;

  float next[kOwnTerms] = {};
  for (int segment = 0; segment < summaries; ++segment) {
    float transition[kOwnTerms];
    const float* following =
        SummaryOf(shape, sequence, segment + 1, state_head) + shape.state_size();
#pragma unroll
    for (int i = 0; i < kOwnTerms; ++i) {
      const int term = part * kOwnTerms + i;
      transition[i] = next[i];
      if (segment + 1 < summaries && row < shape.key_size && term < shape.key_size) {
        next[i] = following[term * shape.key_size + row];
      }
    }

    const int column = thread % kColumns;
    const auto row_of = [&](int i) { return (i * kThreads + thread) / kColumns; };
    const int first_column = static_cast<int>(blockIdx.y) * kColumns;
    float* offsets = SummaryOf(shape, sequence, segment, state_head) + first_column + column;
    const auto exists = [&](int i) {
      return row_of(i) < shape.key_size && first_column + column < shape.value_size;
    };
    float after[kOwnElements];
#pragma unroll
    for (int i = 0; i < kOwnElements; ++i) {
      after[i] = exists(i) ? offsets[row_of(i) * shape.value_size] : 0;
    }

    // The first segment's N started from the initial state.
    if (segment > 0) {
      float own[kColumns] = {};
#pragma unroll
      for (int i = 0; i < kOwnTerms; ++i) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c)
          own[c] = fmaf(transition[i], state[part * kOwnTerms + i][c], own[c]);
      }
#pragma unroll
      for (int c = 0; c < kColumns; ++c) sums[part][c][row] = own[c];
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kOwnElements; ++i) {
      for (int p = 0; segment > 0 && p < kParts; ++p) after[i] += sums[p][column][row_of(i)];
      state[row_of(i)][column] = after[i];
      if (exists(i)) offsets[row_of(i) * shape.value_size] = after[i];
    }
    __syncthreads();
  }
}

}  // namespace

cudaError_t LaunchJoinSegments(const GatedDeltaBatch& batch, cudaStream_t stream) {
  const dim3 blocks(batch.tile_count, CeilDiv(batch.shape.value_size, kColumns));
  JoinSegments<<<blocks, kThreads, 0, stream>>>(batch);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
