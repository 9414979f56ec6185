#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_GATES_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_GATES_CUH_

#include <cstdint>

#include "kernels/cuda/elements.cuh"
#include "kernels/gated_delta.h"

namespace attnd::cuda {

// `absent` stands in for a gate that the caller left out.
__device__ __forceinline__ float LoadGate(const Gate& gate, int32_t token, int32_t state_head,
                                          int32_t channel, float absent) {
  if (gate.data == nullptr) return absent;
  return LoadOne(gate.dtype, gate.data, gate.Index(token, state_head) + channel);
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_GATES_CUH_
