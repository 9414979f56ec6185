// Softmax of rows too long for registers. A block takes one slice of a row and goes over it twice:
// to summarise it and, once the summaries of all slices have met, to write it.
//   shared    the slice is the whole row, and stays in shared memory in between
//   cluster   the same, and the blocks hand each other their summaries
//   two-pass  summaries go to device memory, and a second launch reads the slice again
#include <cuda_pipeline_primitives.h>

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/softmax/launch.h"
#include "kernels/cuda/softmax/row.cuh"
#include "kernels/cuda/softmax/summary.cuh"

namespace attnd::cuda {
namespace {

// A thread takes the same vectors on each pass, so it never waits for another's.
template <typename Place>
class Slice {
 public:
  __device__ __forceinline__ Slice(const SoftmaxPlan& plan, uint32_t block)
      : line_(block / plan.slices),
        index_(static_cast<int>(block % plan.slices)),
        row_(plan.problem, line_, plan.problem.shape.column),
        mask_(row_.mask()),
        begin_(index_ * plan.slice_size),
        end_(min(begin_ + plan.slice_size, row_.vector_count())),
        edge_column_(index_ == 0 ? row_.EdgeColumn(static_cast<int>(threadIdx.x)) : -1),
        edge_(row_.LoadEdge(edge_column_)) {}

  __device__ uint32_t line() const { return line_; }
  __device__ int index() const { return index_; }
  __device__ const uint4* vectors() const { return row_.vectors() + begin_; }

  // Starts copying the thread's vectors of one round, if there is such a round.
  __device__ __forceinline__ void Fetch(int round, uint4* copy) const {
    const Runs run = Round(round);
#pragma unroll
    for (int slot = 0; slot < kVectorsInFlight; ++slot) {
      const int at = run.At(slot) - begin_;
      if (run.Has(slot)) __pipeline_memcpy_async(copy + at, vectors() + at, sizeof(uint4));
    }
    __pipeline_commit();
  }

  // Both passes read the slice from `source`. This one calls `prepare(round)` before each round.
  template <typename Prepare>
  __device__ __forceinline__ Summary Summarise(const uint4* source, Prepare prepare) const {
    Summary summary = EmptySummary();
    for (int round = 0; Round(round).Has(0); ++round) {
      prepare(round);
      Scores scores;
      Score(source, Round(round), scores);
      summary = Add(summary, scores);
    }
    summary = Merge(summary, {EdgeScore(), 1});
    return MergeWarps(MergeOverWarp(summary));
  }

  __device__ __forceinline__ void Write(const uint4* source, Summary whole) const {
    const float factor = OutScale(whole, row_.sink());
    row_.StoreEdge(edge_column_, Weight(EdgeScore(), BaseOf(whole.max)) * factor);
    for (int round = 0; Round(round).Has(0); ++round) {
      Scores scores;
      Score(source, Round(round), scores);
      Weigh(scores, whole.max);
      row_.Store(Round(round), scores, factor);
    }
  }

 private:
  using Scores = float[kVectorsInFlight * Row<Place>::kSize];

  __device__ Runs Round(int round) const {
    const auto threads = static_cast<int>(blockDim.x);
    return {begin_ + round * kVectorsInFlight * threads + static_cast<int>(threadIdx.x), threads,
            end_};
  }

  __device__ __forceinline__ void Score(const uint4* source, const Runs& run,
                                        Scores& scores) const {
    uint4 x[kVectorsInFlight];
#pragma unroll
    for (int slot = 0; slot < kVectorsInFlight; ++slot) {
      x[slot] = run.Has(slot) ? source[run.At(slot) - begin_] : uint4{};
    }
    row_.Score(mask_, run, x, scores);
  }

  __device__ float EdgeScore() const { return row_.EdgeScore(mask_, edge_column_, edge_); }

  uint32_t line_;
  int index_;
  Row<Place> row_;
  Place::Mask mask_;
  int begin_;
  int end_;
  int edge_column_;
  float edge_;
};

template <typename Place>
__global__ void __launch_bounds__(MaxSliceThreads(Place::kPlain))
    SharedSoftmax(const __grid_constant__ SoftmaxLaunch launch) {
  constexpr int kRoundsAhead = 2;
  extern __shared__ uint4 copy[];
  __shared__ Summary summaries[kMaxClusterBlocks];
  const SoftmaxLaunch::Entry& entry = launch.Find(blockIdx.x);
  const int slices = entry.plan.slices;
  // A block's shared memory can be written only once it has started.
  if (slices > 1) ArriveInCluster(false);

  const Slice<Place> slice(entry.plan, blockIdx.x - entry.first_block);
  for (int round = 0; round < kRoundsAhead; ++round) slice.Fetch(round, copy);
  Summary summary = slice.Summarise(copy, [&](int round) {
    slice.Fetch(round + kRoundsAhead, copy);
    __pipeline_wait_prior(kRoundsAhead);
  });
  if (slices > 1) {
    WaitForCluster();
    if (static_cast<int>(threadIdx.x) < slices) {
      *InClusterBlock(&summaries[slice.index()], threadIdx.x) = summary;
    }
    ArriveInCluster(threadIdx.x < kWarpSize);
    WaitForCluster();
    summary = MergeOverWarp(Lane() < slices ? summaries[Lane()] : EmptySummary());
  }
  slice.Write(copy, summary);
}

template <typename Place>
__global__ void __launch_bounds__(MaxSliceThreads(Place::kPlain))
    SummariseSlices(const __grid_constant__ SoftmaxLaunch launch) {
  const SoftmaxLaunch::Entry& entry = launch.Find(blockIdx.x);
  const uint32_t block = blockIdx.x - entry.first_block;
  const Slice<Place> slice(entry.plan, block);
  const Summary summary = slice.Summarise(slice.vectors(), [](int /*round*/) {});
  if (threadIdx.x == 0) entry.summaries[block] = summary;
}

template <typename Place>
__global__ void __launch_bounds__(MaxSliceThreads(Place::kPlain))
    WriteSlices(const __grid_constant__ SoftmaxLaunch launch) {
  // Backwards, since what the first pass read last is still in L2.
  const uint32_t block = gridDim.x - 1 - blockIdx.x;
  const SoftmaxLaunch::Entry& entry = launch.Find(block);
  const Slice<Place> slice(entry.plan, block - entry.first_block);
  const auto slices = static_cast<uint32_t>(entry.plan.slices);
  Summary summary = EmptySummary();
  for (uint32_t index = threadIdx.x; index < slices; index += blockDim.x) {
    summary = Merge(summary, entry.summaries[slice.line() * slices + index]);
  }
  slice.Write(slice.vectors(), MergeWarps(MergeOverWarp(summary)));
}

// Shared memory past 48 KB, and clusters past 8 blocks, have to be asked for.
template <typename Kernel>
cudaError_t RaiseLimits(Kernel kernel, int shared_bytes, bool large_clusters) {
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  if (error != cudaSuccess || !large_clusters) return error;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
}

}  // namespace

cudaError_t LaunchShared(const SoftmaxLaunch& launch, int shared_limit, cudaStream_t stream) {
  const SoftmaxVariant& variant = launch.variant();
  const auto kernel =
      WithPlace(variant, []<typename Place>(Place* /*kind*/) { return SharedSoftmax<Place>; });
  const cudaError_t error = RaiseLimits(kernel, shared_limit, variant.cluster_blocks > 8);
  if (error != cudaSuccess) return error;
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(variant.cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = launch.blocks,
                                     .blockDim = static_cast<unsigned>(variant.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(launch.shared_bytes),
                                     .stream = stream,
                                     .attrs = &cluster,
                                     .numAttrs = variant.cluster_blocks > 1 ? 1U : 0U};
  return cudaLaunchKernelEx(&config, kernel, launch);
}

cudaError_t LaunchTwoPass(const SoftmaxLaunch& launch, cudaStream_t stream) {
  const SoftmaxVariant& variant = launch.variant();
  WithPlace(variant, [&]<typename Place>(Place* /*kind*/) {
    SummariseSlices<Place><<<launch.blocks, variant.threads, 0, stream>>>(launch);
    WriteSlices<Place><<<launch.blocks, variant.threads, 0, stream>>>(launch);
  });
  return cudaGetLastError();
}

int LargestSoftmaxCluster(int shared_bytes) {
  const auto kernel = SharedSoftmax<PlainPlace<DType::kFloat32>>;
  const cudaLaunchConfig_t config = {.gridDim = kMaxClusterBlocks,
                                     .blockDim = MaxSliceThreads(true),
                                     .dynamicSmemBytes = static_cast<size_t>(shared_bytes)};
  int blocks = 1;
  if (RaiseLimits(kernel, shared_bytes, true) != cudaSuccess ||
      cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &config) != cudaSuccess) {
    cudaGetLastError();
    return 1;
  }
  return std::clamp(blocks, 1, kMaxClusterBlocks);
}

}  // namespace attnd::cuda
