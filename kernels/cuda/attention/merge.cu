// Merges the parts that a row's splits have left. A block takes one row, and each of its warps
// every fourth part, so the order of the sums depends on the number of splits alone.
#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/early_launch.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;

__global__ void __launch_bounds__(kThreads)
    MergeSplits(const __grid_constant__ AttentionBatch batch) {
  extern __shared__ float4 warp_sums[];
  // The launch before this one wrote nothing but parts.
  const AttentionTile row = batch.tiles[blockIdx.x];
  const AttentionSequence& sequence = batch.sequences[row.sequence];
  const int splits = sequence.splits();
  const int pitch = batch.shape.value_pitch();
  const float* first_part = sequence.PartOf(batch.shape, row);
  const auto part = [&](int64_t split) { return first_part + split * batch.shape.part_size(); };
  AwaitPreviousKernel();

  float max = -INFINITY;
  for (int split = Lane(); split < splits; split += kWarpSize) max = fmaxf(max, part(split)[pitch]);
  max = MaxOverLanes<kWarpSize>(max);
  float sum = 0;
  for (int split = Lane(); split < splits; split += kWarpSize) {
    sum = fmaf(PartWeight(part(split)[pitch], max), part(split)[pitch + 1], sum);
  }
  sum = SumOverLanes<kWarpSize>(sum);

  const int warp = static_cast<int>(threadIdx.x / kWarpSize);
  for (int column = 4 * Lane(); column < pitch; column += 4 * kWarpSize) {
    float4 sums = {};
#pragma unroll 8
    for (int split = warp; split < splits; split += kWarps) {
      sums = MultiplyAdd(PartWeight(part(split)[pitch], max),
                         *reinterpret_cast<const float4*>(part(split) + column), sums);
    }
    warp_sums[(warp * pitch + column) / 4] = sums;
  }
  __syncthreads();

  const RowWriter writer(batch, sequence, row, max, sum, threadIdx.x == 0);
  for (int column = 4 * static_cast<int>(threadIdx.x); column < pitch; column += 4 * kThreads) {
    float4 sums = {};
    for (int i = 0; i < kWarps; ++i)
      sums = MultiplyAdd(1, warp_sums[(i * pitch + column) / 4], sums);
    writer.Write(column, sums);
  }
}

}  // namespace

cudaError_t LaunchMergeSplits(const AttentionBatch& batch, bool early, cudaStream_t stream) {
  const size_t bytes = sizeof(float) * kWarps * batch.shape.value_pitch();
  if (early) return LaunchEarly(MergeSplits, batch.tile_count, kThreads, bytes, stream, batch);
  MergeSplits<<<batch.tile_count, kThreads, bytes, stream>>>(batch);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
