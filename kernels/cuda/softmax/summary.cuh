// Softmax state as a value that merges: within a thread, across lanes and across a block.
#ifndef ATTND_KERNELS_CUDA_SOFTMAX_SUMMARY_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_SUMMARY_CUH_

#include <cmath>

#include "kernels/cuda/softmax/launch.h"
#include "kernels/cuda/warp.cuh"
#include "kernels/softmax_row.h"

namespace attnd::cuda {

__device__ __forceinline__ Summary EmptySummary() { return {-INFINITY, 0}; }

// What is subtracted from scores. While all are -inf, subtracting their maximum would give NaN.
__device__ __forceinline__ float BaseOf(float max) { return max == -INFINITY ? 0 : max; }

// The subtraction comes first, since a huge score times log2(e) would overflow.
__device__ __forceinline__ float Weight(float score, float base) {
  return FastExp2((score - base) * kLog2E);
}

__device__ __forceinline__ Summary Merge(Summary a, Summary b) {
  const float max = fmaxf(a.max, b.max);
  return {max, a.sum * Weight(a.max, BaseOf(max)) + b.sum * Weight(b.max, BaseOf(max))};
}

template <int kCount>
__device__ __forceinline__ float MaxOf(const float (&scores)[kCount], float max) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) max = fmaxf(max, scores[i]);
  return max;
}

// Turns scores into weights and returns their sum.
template <int kCount>
__device__ __forceinline__ float Weigh(float (&scores)[kCount], float max) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    scores[i] = Weight(scores[i], BaseOf(max));
    sum += scores[i];
  }
  return sum;
}

template <int kCount>
__device__ __forceinline__ Summary Add(Summary summary, float (&scores)[kCount]) {
  const float max = MaxOf(scores, summary.max);
  return {max, fmaf(summary.sum, Weight(summary.max, BaseOf(max)), Weigh(scores, max))};
}

// Over each aligned group of `lanes` lanes, a power of two.
template <typename Combine>
__device__ __forceinline__ float OverLanes(float value, int lanes, Combine combine) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    if (step >= lanes) break;
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// Turns the scores of `lanes` lanes, and one more in each, into weights against their maximum.
template <int kCount>
__device__ __forceinline__ Summary WeighOverLanes(float (&scores)[kCount], float& extra,
                                                  int lanes) {
  const float max =
      OverLanes(MaxOf(scores, extra), lanes, [](float a, float b) { return fmaxf(a, b); });
  extra = Weight(extra, BaseOf(max));
  return {max,
          OverLanes(Weigh(scores, max) + extra, lanes, [](float a, float b) { return a + b; })};
}

__device__ __forceinline__ Summary MergeOverWarp(Summary summary) {
  const float max = MaxOverLanes<kWarpSize>(summary.max);
  return {max, SumOverLanes<kWarpSize>(summary.sum * Weight(summary.max, BaseOf(max)))};
}

// Every thread of the block passes its warp's summary, at most once in a kernel.
__device__ __forceinline__ Summary MergeWarps(Summary warp_summary) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory is never initialised.
  __shared__ Summary warps[kWarpSize];
  if (Lane() == 0) warps[threadIdx.x / kWarpSize] = warp_summary;
  __syncthreads();
  return MergeOverWarp(Lane() < static_cast<int>(blockDim.x / kWarpSize) ? warps[Lane()]
                                                                         : EmptySummary());
}

// What turns a weight against the line's maximum into a probability.
__device__ __forceinline__ float OutScale(Summary line, float sink) {
  return FinishSoftmax(line.max, line.sum, sink).out_scale;
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_SUMMARY_CUH_
