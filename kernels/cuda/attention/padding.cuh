#ifndef ATTND_KERNELS_CUDA_ATTENTION_PADDING_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_PADDING_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/cuda/elements.cuh"

namespace attnd::cuda {

// Whether a key is gone, lies past the sequence's end or is hidden by a padding mask. Its value may
// then be anything, and must be replaced by zero: a weight of zero is not enough, as 0 x NaN is
// NaN.
__device__ __forceinline__ bool IsPadding(const AttentionSequence& sequence, int32_t key) {
  if (key < sequence.first_kept || key >= sequence.kv_len) return true;
  const Mask& mask = sequence.mask;
  if (!mask.DependsOnColumnOnly()) return false;
  const int64_t index = mask.RowStart(sequence.mask_batch, 0, 0) + key * mask.column_stride;
  return mask.IsBool() ? !mask.Bit(index) : LoadOne(mask.dtype, mask.data, index) == -INFINITY;
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_PADDING_CUH_
