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
// With more rows than this, they do not all fit on an H100 unless threads keep few registers.
constexpr int kMostDeepRows = 512;

// The time goes in waiting for reads, so a thread starts kDepth of them before it uses any.
template <int kDepth>
class Parts {
 public:
  __device__ Parts(const AttentionShape& shape, const AttentionSequence& sequence,
                   const AttentionTile& row)
      : first_(sequence.PartOf(shape, row)),
        count_(sequence.splits()),
        size_(shape.part_size()),
        pitch_(shape.value_pitch()) {}

  __device__ __forceinline__ float Max() const {
    constexpr int kReads = kDepth / 2;
    float max = -INFINITY;
#pragma unroll 1
    for (int first = Lane(); first < count_; first += kReads * kWarpSize) {
#pragma unroll
      for (int i = 0; i < kReads; ++i) max = fmaxf(max, Clamped(first + i * kWarpSize)[pitch_]);
    }
    return MaxOverLanes<kWarpSize>(max);
  }

  // After Max, what this reads is in L1.
  __device__ __forceinline__ float Sum(float max) const {
    float sum = 0;
#pragma unroll 1
    for (int split = Lane(); split < count_; split += kWarpSize) {
      sum = fmaf(Weight(split, max), Clamped(split)[pitch_ + 1], sum);
    }
    return SumOverLanes<kWarpSize>(sum);
  }

  // Four columns, over a warp's parts. Every lane calls it.
  __device__ __forceinline__ float4 WeightedValues(int warp, int column, float max) const {
    float4 sums = {};
#pragma unroll 1
    for (int first = warp; first < count_; first += kDepth * kWarps) {
      float4 values[kDepth];
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        values[i] = *reinterpret_cast<const float4*>(Clamped(first + i * kWarps) + column);
      }
      const float own_weight = Weight(first + Lane() % kDepth * kWarps, max);
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const float weight = __shfl_sync(kAllLanes, own_weight, i);
        if (first + i * kWarps < count_) sums = MultiplyAdd(weight, values[i], sums);
      }
    }
    return sums;
  }

 private:
  // The last part stands in for those past it, as a read behind a branch would start late.
  __device__ const float* Clamped(int split) const {
    return first_ + int64_t{min(split, count_ - 1)} * size_;
  }
  __device__ float Weight(int split, float max) const {
    return PartWeight(Clamped(split)[pitch_], max);
  }

  const float* first_;
  int count_;
  int size_;
  int pitch_;
};

template <int kDepth>
__global__ void __launch_bounds__(kThreads, kDepth > 2 ? 4 : 16)
    MergeSplits(const __grid_constant__ AttentionBatch batch) {
  extern __shared__ float4 warp_sums[];
  // The launch before this one wrote nothing but parts.
  const AttentionTile& row = batch.tiles[blockIdx.x];
  const AttentionSequence& sequence = batch.sequences[row.sequence];
  const Parts<kDepth> parts(batch.shape, sequence, row);
  AwaitPreviousKernel();

  const int pitch = batch.shape.value_pitch();
  const int warp = static_cast<int>(threadIdx.x / kWarpSize);
  const float max = parts.Max();
#pragma unroll 1
  for (int first = 0; first < pitch; first += 4 * kWarpSize) {
    const int column = first + 4 * Lane();
    const float4 sums = parts.WeightedValues(warp, min(column, pitch - 4), max);
    if (column < pitch) warp_sums[(warp * pitch + column) / 4] = sums;
  }
  const float sum = parts.Sum(max);
  __syncthreads();

  const RowWriter writer(batch, sequence, row, max, sum, threadIdx.x == 0);
  for (int column = 4 * static_cast<int>(threadIdx.x); column < pitch; column += 4 * kThreads) {
    float4 sums = {};
    for (int i = 0; i < kWarps; ++i) {
      sums = MultiplyAdd(1, warp_sums[(i * pitch + column) / 4], sums);
    }
    writer.Write(column, sums);
  }
}

}  // namespace

cudaError_t LaunchMergeSplits(const AttentionBatch& batch, bool early, cudaStream_t stream) {
  const size_t bytes = sizeof(float) * kWarps * batch.shape.value_pitch();
  const auto kernel = batch.tile_count <= kMostDeepRows ? MergeSplits<16> : MergeSplits<2>;
  if (early) return LaunchEarly(kernel, batch.tile_count, kThreads, bytes, stream, batch);
  kernel<<<batch.tile_count, kThreads, bytes, stream>>>(batch);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
