#ifndef ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_TABLES_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_TABLES_CUH_

#include <cstdint>

#include "kernels/attention.h"
#include "kernels/cuda/l2_cache.cuh"

namespace attnd::cuda {

// A tile leads to its sequence, and that to its pages. This makes one trip to memory of the three.
__device__ __forceinline__ void PrefetchTables(const AttentionBatch& batch) {
  PrefetchShare(batch.sequences, batch.sequence_count * sizeof(AttentionSequence));
  PrefetchShare(batch.page_tables, batch.page_count * sizeof(int32_t));
}

// For a small launch, likewise by one warp of each block.
__device__ __forceinline__ void PrefetchQueries(const AttentionBatch& batch, DType dtype) {
  PrefetchShare(batch.q, int64_t{batch.q_rows} * batch.shape.q_heads *
                             HeadBytes(dtype, batch.shape.key_size));
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_TABLES_CUH_
