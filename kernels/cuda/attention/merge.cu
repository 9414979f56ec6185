// Merges the parts that a row's splits have left. A block takes one row. Its warps each merge a
// group of parts, in one round of reads, and the groups are then merged in order. So the order of
// the sums depends on the number of splits alone, however many warps there are.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {
namespace {

constexpr int kGroupParts = 8;
// Groups that are in shared memory at once.
constexpr int kRoundGroups = 16;
constexpr int kRoundParts = kRoundGroups * kGroupParts;
// A block's columns, four to a lane.
constexpr int kColumns = 4 * kWarpSize;
// Rows get fewer warps each when they would not all fit on an H100 at once.
constexpr int kResidentWarps = 4096;

// A lane's columns of some parts' weighted values, the score that has weight 1, and the sum of the
// weights.
struct Partial {
  float4 values = {};
  float max = -INFINITY;
  float sum = 0;

  // Adds up to kCount others. `totals` are the max and sum of number Lane() % kCount, or -inf and
  // 0, and `values_of(i)` the values of number i.
  template <int kCount, typename ValuesOf>
  __device__ __forceinline__ void Add(float2 totals, ValuesOf values_of) {
    const float new_max = fmaxf(max, MaxOverLanes<kCount>(totals.x));
    const float shrink = PartWeight(max, new_max);
    const float weight = PartWeight(totals.x, new_max);
    max = new_max;
    sum = fmaf(shrink, sum, SumOverLanes<kCount>(weight * totals.y));
    values = MultiplyAdd(shrink, values, {});
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values = MultiplyAdd(__shfl_sync(kAllLanes, weight, i), values_of(i), values);
    }
  }
};

__global__ void __launch_bounds__(kRoundGroups* kWarpSize, 2)
    MergeSplits(const __grid_constant__ AttentionBatch batch) {
  __shared__ float4 group_values[kRoundGroups][kWarpSize];
  __shared__ float2 group_totals[kRoundGroups];
  constexpr float2 kNothing = {-INFINITY, 0};
  // Of this row, the launch before this one touches nothing but the query and the parts.
  const AttentionTile row = batch.tiles[blockIdx.x];
  const AttentionSequence sequence = batch.sequences[row.sequence];
  const int splits = sequence.splits();
  const int pitch = batch.shape.value_pitch();
  const int part_size = batch.shape.part_size();
  const int column = static_cast<int>(blockIdx.y) * kColumns + 4 * Lane();
  const int warp = FreshWarp();
  const float* parts = sequence.PartOf(batch.shape, row);

  Partial all;
  // The first round is a dry run, which warms the instruction cache while the parts are written.
#pragma unroll 1
  for (int first = -kRoundParts; first < splits; first += kRoundParts) {
    if (first == 0) AwaitPreviousKernel();
    const int groups = first < 0 ? 1 : min(CeilDiv(splits - first, kGroupParts), kRoundGroups);
    for (int group = warp; group < groups; group += static_cast<int>(blockDim.x / kWarpSize)) {
      const int split = first + group * kGroupParts;
      const float* part = parts + int64_t{split} * part_size;
      const int count = first < 0 ? 0 : splits - split;
      const int own = Lane() % kGroupParts;
      const float2 totals =
          own < count ? *reinterpret_cast<const float2*>(part + own * part_size + pitch) : kNothing;
      float4 values[kGroupParts] = {};
#pragma unroll
      for (int i = 0; i < kGroupParts; ++i) {
        if (i < count && column < pitch) {
          // As its last use, which lets it leave L2.
          values[i] = __ldcs(reinterpret_cast<const float4*>(part + i * part_size + column));
        }
      }
      Partial merged;
      merged.Add<kGroupParts>(totals, [&](int i) { return values[i]; });
      group_values[group][Lane()] = merged.values;
      if (Lane() == 0) group_totals[group] = {merged.max, merged.sum};
    }
    __syncthreads();
    if (warp == 0) {
      const int own = Lane() % kRoundGroups;
      all.Add<kRoundGroups>(own < groups ? group_totals[own] : kNothing,
                            [&](int i) { return i < groups ? group_values[i][Lane()] : float4{}; });
      // In every round, so that the dry run covers this code too.
      if (column < pitch) {
        RowWriter(batch, sequence, row, all.max, all.sum, column == 0).Write(column, all.values);
      }
    }
    __syncthreads();
  }
}

}  // namespace

cudaError_t LaunchMergeSplits(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  const dim3 blocks(batch.tile_count, CeilDiv(batch.shape.value_pitch(), kColumns));
  const int threads = kWarpSize * std::clamp(kResidentWarps / batch.tile_count, 1, kRoundGroups);
  if (dependent) return LaunchDependent(MergeSplits, blocks, threads, 0, stream, batch);
  MergeSplits<<<blocks, threads, 0, stream>>>(batch);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
