#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_PREFETCH_SEQUENCE_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_PREFETCH_SEQUENCE_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/gated_delta.h"

namespace attnd::cuda {

// A tile leads to its sequence. The two take one trip to memory if each block calls this with its
// tile's number over the output heads: between them, they fetch the table. No sequence may be cut
// into segments.
__device__ __forceinline__ void PrefetchSequence(const GatedDeltaBatch& batch, uint32_t index) {
  const GatedDeltaSequence* sequence = batch.sequences + index;
  PrefetchToL2(sequence);
  PrefetchToL2(reinterpret_cast<const std::byte*>(sequence + 1) - 1);
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_PREFETCH_SEQUENCE_CUH_
