// How a summary holds M: as the join gives it to the tensor cores, so that the join's chain of
// steps has nothing to convert. Each float is the sum of two bfloat16, which keeps 16 of its bits.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_TRANSITION_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_TRANSITION_CUH_

#include <cstdint>

#include "kernels/cuda/elements.cuh"
#include "kernels/gated_delta.h"

namespace attnd::cuda {

// Two floats: x has them rounded, and y what that left.
__device__ __forceinline__ uint2 SplitPair(float first, float second) {
  const uint32_t rounded = PackPair<DType::kBFloat16>(first, second);
  const float2 taken = UnpackPair(DType::kBFloat16, rounded);
  return {rounded, PackPair<DType::kBFloat16>(first - taken.x, second - taken.y)};
}

// 16 x 16 of M. At [r][c], x is row r and y row r + 8, each as the pair of columns c and c + 8.
struct alignas(16) TransitionSquare {
  uint2 rounded[8][8];
  uint2 rest[8][8];

  // Along each side of M, which is stored by rows of squares.
  __device__ static int Count(const GatedDeltaShape& shape) {
    return shape.transition_pitch() / 16;
  }
};
static_assert(sizeof(TransitionSquare) == sizeof(float) * 16 * 16);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_TRANSITION_CUH_
