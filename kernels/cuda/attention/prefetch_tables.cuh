#ifndef ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_TABLES_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_TABLES_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// Run by one warp of each block, which share the cache lines out. Past 32 lines each, it stops.
__device__ __forceinline__ void PrefetchShare(const void* data, size_t bytes) {
  constexpr uint32_t kLineBytes = 128;
  const size_t at = size_t{blockIdx.x + Lane() * gridDim.x} * kLineBytes;
  if (at < bytes) PrefetchToL2(static_cast<const std::byte*>(data) + at);
}

// A tile leads to its sequence, and that to its pages. This makes one trip to memory of the three.
__device__ __forceinline__ void PrefetchTables(const AttentionBatch& batch) {
  PrefetchShare(batch.sequences, batch.sequence_count * sizeof(AttentionSequence));
  PrefetchShare(batch.page_tables, batch.page_count * sizeof(int32_t));
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_TABLES_CUH_
