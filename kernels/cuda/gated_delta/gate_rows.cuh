#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_GATE_ROWS_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_GATE_ROWS_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/gated_delta.h"

namespace attnd::cuda {

// Of one element.
__device__ __forceinline__ int GateBytes(const Gate& gate) {
  return gate.dtype == DType::kFloat32 ? 4 : 2;
}

// The elements of g for one head of a token.
__device__ __forceinline__ int GateChannels(const GatedDeltaShape& shape) {
  return shape.gate_per_channel ? shape.key_size : 1;
}

// Where those start. Products without a sign take a third of the instructions.
__device__ __forceinline__ const std::byte* GateRow(const Gate& gate, uint32_t token,
                                                    uint32_t state_head) {
  const uint64_t index = uint64_t{token} * static_cast<uint32_t>(gate.token_stride) +
                         uint64_t{state_head} * static_cast<uint32_t>(gate.head_stride);
  return static_cast<const std::byte*>(gate.data) + index * static_cast<uint32_t>(GateBytes(gate));
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_GATE_ROWS_CUH_
