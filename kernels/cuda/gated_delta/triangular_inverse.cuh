// The inverse of I - N for a strictly triangular 16 x 16 matrix N, by one warp.
//
// It works by blocks, whose inverse is [[A^-1, A^-1 C B^-1], [0, B^-1]]. The shorter way, summing
// powers of N, is useless in 16 bits: when keys are alike, its terms grow huge and cancel.
// Operands are float16 whatever the request's dtype, as they are near 1 and need the digits.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_TRIANGULAR_INVERSE_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_TRIANGULAR_INVERSE_CUH_

#include "kernels/cuda/gated_delta/square.cuh"

namespace attnd::cuda {

// Replaces N by that inverse, doubling the size of solved blocks.
__device__ __forceinline__ void InvertTriangular(Sums& square) {
  using Operand = Square<DType::kFloat16>;
  const Operand transposed = Operand(square.values).Transposed();
  const Apartness apart;
  square.ForEach([&](float& value, int half, int i) {
    if (apart(half, i) != 1) value = apart(half, i) == 0 ? 1 : 0;
  });
#pragma unroll
  for (int size = 2; size < kSide; size *= 2) {
    // Only the elements that join two neighbouring blocks.
    Operand joining = transposed;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((apart(i % 2, i / 2 * 2) & -size) != size) joining.pairs[i] = 0;
    }
    const Operand inverse(square.values);
    Sums left = {};
    inverse.AddProductTo(left.values, joining);
    Operand(left.values).AddProductTo(square.values, inverse.Transposed());
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_TRIANGULAR_INVERSE_CUH_
