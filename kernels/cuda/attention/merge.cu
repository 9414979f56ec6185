// Merges the parts that a row's splits have left. Each of a row's warps merges a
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
// Blocks start at a limited rate, so rows with few warps share one.
constexpr int kMinBlockWarps = 4;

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

struct Group {
  float4 values[kWarpSize];
  float2 totals;
};

// A block is [its rows, their warps, lanes].
__global__ void __launch_bounds__(kRoundGroups* kWarpSize, 2)
    MergeSplits(const __grid_constant__ AttentionBatch batch, int32_t row_groups, bool dry_run) {
  extern __shared__ Group block_groups[];
  Group* own_groups = block_groups + Uniform(static_cast<int>(threadIdx.z) * row_groups);
  constexpr float2 kNothing = {-INFINITY, 0};
  const int index = Uniform(static_cast<int>(blockIdx.x * blockDim.z + threadIdx.z));
  // Of this row, the launch before this one touches nothing but the query and the parts.
  const AttentionTile& row = batch.tiles[min(index, batch.tile_count - 1)];
  const AttentionSequence& sequence = batch.sequences[row.sequence];
  const int splits = index < batch.tile_count ? sequence.splits() : 0;
  const int pitch = batch.shape.value_pitch();
  const int part_size = batch.shape.part_size();
  const int column = static_cast<int>(blockIdx.y) * kColumns + 4 * Lane();
  const int warp = Uniform(static_cast<int>(threadIdx.y));
  const float* parts = batch.PartOf(sequence, row);

  Partial all;
  // A dry run warms the instruction cache while the parts are written.
#pragma unroll 1
  for (int first = dry_run ? -kRoundParts : 0; first < batch.max_splits; first += kRoundParts) {
    if (first == 0) AwaitPreviousKernel();
    const int groups = first < 0 ? 1 : min(CeilDiv(splits - first, kGroupParts), kRoundGroups);
    for (int group = warp; group < groups; group += static_cast<int>(blockDim.y)) {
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
      own_groups[group].values[Lane()] = merged.values;
      if (Lane() == 0) own_groups[group].totals = {merged.max, merged.sum};
    }
    __syncthreads();
    if (warp == 0 && first < splits) {
      const int own = Lane() % kRoundGroups;
      all.Add<kRoundGroups>(own < groups ? own_groups[own].totals : kNothing, [&](int i) {
        return i < groups ? own_groups[i].values[Lane()] : float4{};
      });
      // In every round, so that the dry run covers this code too.
      if (splits > 0 && column < pitch) {
        RowWriter(batch, sequence, row, all.max, all.sum, column == 0).Write(column, all.values);
      }
    }
    __syncthreads();
  }
}

}  // namespace

cudaError_t LaunchMergeSplits(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  const int column_blocks = CeilDiv(batch.shape.value_pitch(), kColumns);
  const int groups = std::min(CeilDiv(batch.max_splits, kGroupParts), kRoundGroups);
  const int room = kResidentWarps / column_blocks / batch.tile_count;
  const int warps = std::clamp(room, 1, groups);
  const int rows = std::max(kMinBlockWarps / warps, 1);
  return LaunchKernel(MergeSplits,
                      {dim3(CeilDiv(batch.tile_count, rows), column_blocks),
                       dim3(kWarpSize, warps, rows), sizeof(Group) * rows * groups, dependent},
                      stream, batch, groups, dependent && room > 0);
}

}  // namespace attnd::cuda
