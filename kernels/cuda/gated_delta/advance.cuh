#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_ADVANCE_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_ADVANCE_CUH_

#include "kernels/cuda/gated_delta/chunk.cuh"
#include "kernels/cuda/gated_delta/state_strips.cuh"

namespace attnd::cuda {

// Takes a warp's state through a solved chunk, with mma.sync.
template <bool kOutputs, DType kDType, int kKeySize, int kStrips, bool kPerChannel>
__device__ __forceinline__ void AdvanceWarp(StateStrips<kDType, kKeySize, kStrips>& state,
                                            Chunk<kDType, kKeySize, kPerChannel>& chunk,
                                            const ChunkOutput& output) {
  using Operand = Square<kDType>;
  Fragment<2 * kSide> products[kStrips] = {};
#pragma unroll
  for (int key = 0; key < kKeySize; key += kSide) {
    const Operand k = chunk.keys.Right(key, kK);
    const Operand q = kOutputs ? chunk.keys.Right(key, kQ) : k;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Operand rounded(SquareOf(state[strip], key));
      rounded.AddProductTo(SquareOf(products[strip], kK * kSide), k);
      if (kOutputs) rounded.AddProductTo(SquareOf(products[strip], kQ * kSide), q);
    }
  }
  const auto values = state.ValuesOf(chunk);
  Operand residuals[kStrips];
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    residuals[strip] = values.Residual(strip, products[strip]);
    state.Decay(strip, chunk);
  }
  if constexpr (kOutputs) state.Output(chunk, products, residuals, output);
#pragma unroll
  for (int key = 0; key < kKeySize; key += kSide) {
    const Operand write = chunk.write.RightTransposed(key);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      residuals[strip].AddProductTo(SquareOf(state[strip], key), write);
    }
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_ADVANCE_CUH_
