// Softmax of short rows that are not a whole number of vectors, such as 77 floats.
//
// Such a row is mostly ragged ends. But a block's rows lie end to end, so it moves them all as
// aligned vectors, into shared memory and out again. In between, a few lanes take each row.
#include <cuda_pipeline_primitives.h>

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/softmax/launch.h"
#include "kernels/cuda/softmax/place.cuh"
#include "kernels/cuda/softmax/summary.cuh"

namespace attnd::cuda {
namespace {

constexpr int kPerThread = kShortRowElementsPerThread;

// Copies `count` elements between aligned places with the whole block.
template <DType kDType, typename CopyVector>
__device__ __forceinline__ void Copy(const uint4* from, uint4* to, int count, CopyVector copy) {
  constexpr int kSize = VectorSize(kDType);
  const int thread = static_cast<int>(threadIdx.x);
  const int vectors = count / kSize;
#pragma unroll
  for (int i = 0; i < kPerThread / kSize; ++i) {
    const int vector = i * kShortRowThreads + thread;
    if (vector < vectors) copy(from + vector, to + vector);
  }
  if (const int last = vectors * kSize + thread; last < count) {
    StoreOne(kDType, to, last, LoadOne(kDType, from, last));
  }
}

// The rows that a warp takes are kLanes apart. With an odd length, its reads then hit every bank.
template <int kLanes>
__device__ __forceinline__ int RowOfThread() {
  const unsigned warp = threadIdx.x / kWarpSize;
  return static_cast<int>(warp / kLanes * kWarpSize + warp % kLanes) + (Lane() & -kLanes);
}

template <typename Place, int kLanes>
__global__ void __launch_bounds__(kShortRowThreads, Place::kPlain ? 6 : 5)
    ShortRowSoftmax(const __grid_constant__ SoftmaxLaunch launch) {
  constexpr DType kDType = Place::kDType;
  constexpr int kSize = VectorSize(kDType);
  __shared__ uint4 tile[kShortRowThreads * kPerThread / kSize];
  const SoftmaxLaunch::Entry& entry = launch.Find(blockIdx.x);
  const SoftmaxProblem& problem = entry.plan.problem;
  const int length = problem.shape.column;
  const uint32_t first_line = (blockIdx.x - entry.first_block) * entry.plan.lines_per_block;
  const int rows = min(entry.plan.lines_per_block, static_cast<int>(entry.plan.lines - first_line));
  const int64_t first_vector = int64_t{first_line / kSize} * length;

  Copy<kDType>(
      static_cast<const uint4*>(problem.x) + first_vector, tile, rows * length,
      [](const uint4* from, uint4* to) { __pipeline_memcpy_async(to, from, sizeof(uint4)); });
  __pipeline_commit();
  const int row = RowOfThread<kLanes>();
  const Place place(problem, first_line + min(row, rows - 1));
  const auto mask = place.MaskOf(problem);
  const Runs columns = {Lane() & (kLanes - 1), kLanes, row < rows ? length : 0};
  std::byte* own =
      reinterpret_cast<std::byte*>(tile) + (row * length + columns.first) * (kVectorBytes / kSize);
  __pipeline_wait_prior(0);
  __syncthreads();

  float scores[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    scores[i] = columns.Has(i) ? LoadOne(kDType, own, i * kLanes) * problem.scale : -INFINITY;
  }
  mask.template Apply<1>(scores, columns);
  float no_edge = -INFINITY;
  const float factor = OutScale(WeighOverLanes(scores, no_edge, kLanes), place.Sink(problem));
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (columns.Has(i)) StoreOne(kDType, own, i * kLanes, scores[i] * factor);
  }
  __syncthreads();

  Copy<kDType>(tile, static_cast<uint4*>(problem.out) + first_vector, rows * length,
               [](const uint4* from, uint4* to) { *to = *from; });
}

}  // namespace

cudaError_t LaunchShortRows(const SoftmaxLaunch& launch, cudaStream_t stream) {
  const int lanes = launch.variant().width;
  const auto kernel = WithPlace(launch.variant(), [&]<typename Place>(Place* /*kind*/) {
    if (lanes <= 2) return lanes == 1 ? ShortRowSoftmax<Place, 1> : ShortRowSoftmax<Place, 2>;
    return lanes == 4 ? ShortRowSoftmax<Place, 4> : ShortRowSoftmax<Place, 8>;
  });
  kernel<<<launch.blocks, kShortRowThreads, 0, stream>>>(launch);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
