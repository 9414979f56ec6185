// A block starts by waiting for memory. So earlier blocks bring to L2 what it will read first.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_PREFETCH_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_PREFETCH_CUH_

#include "kernels/cuda/l2_cache.cuh"
#include "kernels/gated_delta.h"

namespace attnd::cuda {

// For the block that has `columns` of a state from `first_column`. It takes as many elements, but
// in one run of whole lines, and between them a tile's blocks take all.
__device__ __forceinline__ void PrefetchShareOfState(const GatedDeltaShape& shape,
                                                     const float* state, int first_column,
                                                     int columns, int thread, int threads) {
  const int first = shape.key_size * first_column;
  const int count = shape.key_size * min(columns, shape.value_size - first_column);
  PrefetchBytes(state + first, count * int{sizeof(float)}, thread, threads);
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_PREFETCH_CUH_
