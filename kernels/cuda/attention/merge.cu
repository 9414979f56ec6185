// Merges the parts that a row's splits have left. Each of a row's warps merges a
// group of parts, in one round of reads, and the groups are then merged in order. So the order of
// the sums depends on the number of splits alone, however many warps there are.
#include <algorithm>
#include <cmath>
#include <cstddef>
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
// More rows seldom find room beside the launch before, so they have no time to spare.
constexpr int kMaxDryRunRows = 256;

// AttentionShape's value_pitch and part_size, which would each cost a division.
struct PartSizes {
  int32_t pitch;
  int32_t size;
};

struct Group {
  float4 values[kWarpSize];
  // The score that has weight 1, and the sum of the weights.
  float2 totals;
};

// A lane's columns of some parts.
struct Merged {
  float4 values = {};
  float max = -INFINITY;
  float sum = 0;

  __device__ __forceinline__ void StoreIn(Group& group) const {
    group.values[Lane()] = values;
    if (Lane() == 0) group.totals = {max, sum};
  }

  __device__ __forceinline__ void Add(const Group* groups, int count) {
    float new_max = max;
#pragma unroll 2
    for (int i = 0; i < count; ++i) new_max = fmaxf(new_max, groups[i].totals.x);
    const float shrink = PartWeight(max, new_max);
    max = new_max;
    sum = __fmul_rn(shrink, sum);
    values = MultiplyAdd(shrink, values, {});
#pragma unroll 2
    for (int i = 0; i < count; ++i) {
      const float weight = PartWeight(groups[i].totals.x, max);
      sum = fmaf(weight, groups[i].totals.y, sum);
      values = MultiplyAdd(weight, groups[i].values[Lane()], values);
    }
  }
};

// By kGroupParts lanes or more, of the first `count` parts from `part`, up to kGroupParts.
__device__ __forceinline__ Merged MergeParts(const float* part, int count, int column,
                                             PartSizes sizes) {
  const auto [pitch, size] = sizes;
  const int own = Lane() % kGroupParts;
  const float2 totals = own < count ? *reinterpret_cast<const float2*>(part + own * size + pitch)
                                    : float2{-INFINITY, 0};
  float4 values[kGroupParts] = {};
  part += column;
#pragma unroll
  for (int i = 0; i < kGroupParts; ++i, part += size) {
    // As its last use, which lets it leave L2.
    if (i < count && column < pitch) values[i] = __ldcs(reinterpret_cast<const float4*>(part));
  }
  const float max = MaxOverLanes<kGroupParts>(totals.x);
  const float weight = PartWeight(totals.x, max);
  const float sum = SumOverLanes<kGroupParts>(__fmul_rn(weight, totals.y));
  float4 sums = {};
#pragma unroll
  for (int i = 0; i < kGroupParts; ++i) {
    sums = MultiplyAdd(__shfl_sync(kAllLanes, weight, i, kGroupParts), values[i], sums);
  }
  return {sums, max, sum};
}

// A block is [its rows, their warps, lanes].
__global__ void __launch_bounds__(kRoundGroups* kWarpSize, 2)
    MergeSplits(const __grid_constant__ AttentionBatch batch, PartSizes sizes, int32_t row_groups,
                bool dry_run) {
  extern __shared__ Group block_groups[];
  Group* own_groups = block_groups + Uniform(static_cast<int>(threadIdx.z) * row_groups);
  const int index = Uniform(static_cast<int>(blockIdx.x * blockDim.z + threadIdx.z));
  // Of this row, the launch before this one touches nothing but the query and the parts.
  const AttentionTile row = batch.tiles[min(index, batch.tile_count - 1)];
  const AttentionSequence& sequence = batch.sequences[row.sequence];
  const int splits = index < batch.tile_count ? sequence.splits() : 0;
  const int column = static_cast<int>(blockIdx.y) * kColumns + 4 * Lane();
  const int warp = Uniform(static_cast<int>(threadIdx.y));
  const float* parts = batch.PartOf(sequence, row);
  // In registers, it would leave too few for a group's reads, and ptxas would make them two rounds.
  alignas(RowWriter) __shared__ std::byte writer_bytes[kMinBlockWarps][sizeof(RowWriter)];
  auto& writer = reinterpret_cast<RowWriter&>(writer_bytes[threadIdx.z]);
  if (warp == 0 && Lane() == 0) writer = RowWriter(batch, sequence, row);
  __syncwarp();

  // Adding one group to nothing changes no bit.
  const bool adds_groups = row_groups > 1;
  Merged all;
  // A dry run warms the instruction cache while the parts are written.
#pragma unroll 1
  for (int first = dry_run ? -kRoundParts : 0; first < batch.max_splits; first += kRoundParts) {
    if (first == 0) AwaitPreviousKernel();
    const int groups = min(CeilDiv(splits - max(first, 0), kGroupParts), kRoundGroups);
#pragma unroll 1
    for (int group = warp; group < groups; group += static_cast<int>(blockDim.y)) {
      const int split = first + group * kGroupParts;
      const Merged merged = MergeParts(parts + int64_t{split} * sizes.size,
                                       first < 0 ? 0 : splits - split, column, sizes);
      if (adds_groups) {
        merged.StoreIn(own_groups[group]);
      } else {
        all = merged;
      }
    }
    if (adds_groups) __syncthreads();
    // In every round, so that the dry run covers this code too.
    if (warp == 0 && groups > 0 && column < sizes.pitch) {
      if (adds_groups) all.Add(own_groups, groups);
      writer.Write(batch.shape.dtype, column, all.values,
                   writer.Finish(sequence, all.max, all.sum, column == 0));
    }
    if (adds_groups) __syncthreads();
  }
}

// The same for many rows with one group each, which need no loop, and may need only half a warp.
// A block is [its rows, lanes].
__global__ void __launch_bounds__(kMinBlockWarps* kWarpSize, 8)
    MergeFewSplits(const __grid_constant__ AttentionBatch batch, PartSizes sizes) {
  const auto index = static_cast<int>(blockIdx.x * blockDim.y + threadIdx.y);
  const AttentionTile row = batch.tiles[min(index, batch.tile_count - 1)];
  const AttentionSequence& sequence = batch.sequences[row.sequence];
  const int splits = sequence.splits();
  const int column = static_cast<int>(blockIdx.y) * kColumns + 4 * Lane();
  const float* parts = batch.PartOf(sequence, row);
  const RowWriter writer(batch, sequence, row);
  AwaitPreviousKernel();
  const Merged all = MergeParts(parts, splits, column, sizes);
  if (index >= batch.tile_count || column >= sizes.pitch) return;
  writer.Write(batch.shape.dtype, column, all.values,
               writer.Finish(sequence, all.max, all.sum, column == 0));
}

}  // namespace

cudaError_t LaunchMergeSplits(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  const PartSizes sizes = {batch.shape.value_pitch(), batch.shape.part_size()};
  const int column_blocks = CeilDiv(sizes.pitch, kColumns);
  const int groups = std::min(CeilDiv(batch.max_splits, kGroupParts), kRoundGroups);
  if (groups == 1 && batch.tile_count > kMaxDryRunRows) {
    const int lanes = sizes.pitch <= kColumns / 2 ? kWarpSize / 2 : kWarpSize;
    const int rows = kMinBlockWarps * kWarpSize / lanes;
    return LaunchKernel(
        MergeFewSplits,
        {dim3(CeilDiv(batch.tile_count, rows), column_blocks), dim3(lanes, rows), 0, dependent},
        stream, batch, sizes);
  }
  const int room = kResidentWarps / column_blocks / batch.tile_count;
  const int warps = std::clamp(room, 1, groups);
  const int rows = std::max(kMinBlockWarps / warps, 1);
  return LaunchKernel(MergeSplits,
                      {dim3(CeilDiv(batch.tile_count, rows), column_blocks),
                       dim3(kWarpSize, warps, rows), sizeof(Group) * rows * groups, dependent},
                      stream, batch, sizes, groups,
                      dependent && batch.tile_count <= kMaxDryRunRows);
}

}  // namespace attnd::cuda
