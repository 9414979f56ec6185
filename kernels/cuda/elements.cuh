// Reading and writing the three float dtypes from device code.
#ifndef ATTND_KERNELS_CUDA_ELEMENTS_CUH_
#define ATTND_KERNELS_CUDA_ELEMENTS_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/dtype.h"

namespace attnd::cuda {

// Two 16-bit floats in a word, the first in the low half.
template <DType kDType>
__device__ __forceinline__ uint32_t PackPair(float first, float second) {
  static_assert(BitsPerElement(kDType) == 16);
  uint32_t pair = 0;
  if constexpr (kDType == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

__device__ __forceinline__ float2 UnpackPair(DType dtype, uint32_t pair) {
  if (dtype == DType::kBFloat16) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
  return {__half2float(__ushort_as_half(pair & 0xffffU)),
          __half2float(__ushort_as_half(pair >> 16))};
}

__device__ __forceinline__ float LoadOne(DType dtype, const void* data, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  return UnpackPair(dtype, static_cast<const uint16_t*>(data)[index]).x;
}

__device__ __forceinline__ void StoreOne(DType dtype, void* data, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = dtype == DType::kFloat16
                                              ? PackPair<DType::kFloat16>(value, 0)
                                              : PackPair<DType::kBFloat16>(value, 0);
  }
}

// `index` is a multiple of 4, and `data` is aligned to match.
__device__ __forceinline__ float4 LoadFour(DType dtype, const void* data, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float4*>(data)[index >> 2];
  const uint2 pairs = static_cast<const uint2*>(data)[index >> 2];
  const float2 low = UnpackPair(dtype, pairs.x);
  const float2 high = UnpackPair(dtype, pairs.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ void StoreFour(DType dtype, void* data, int64_t index, float4 value) {
  if (dtype == DType::kFloat32) {
    static_cast<float4*>(data)[index >> 2] = value;
  } else if (dtype == DType::kFloat16) {
    static_cast<uint2*>(data)[index >> 2] = {PackPair<DType::kFloat16>(value.x, value.y),
                                             PackPair<DType::kFloat16>(value.z, value.w)};
  } else {
    static_cast<uint2*>(data)[index >> 2] = {PackPair<DType::kBFloat16>(value.x, value.y),
                                             PackPair<DType::kBFloat16>(value.z, value.w)};
  }
}

// factor * a + b
__device__ __forceinline__ float4 MultiplyAdd(float factor, float4 a, float4 b) {
  return {fmaf(factor, a.x, b.x), fmaf(factor, a.y, b.y), fmaf(factor, a.z, b.z),
          fmaf(factor, a.w, b.w)};
}

// Between 16 bytes and the 4 or 8 floats that they hold.
template <DType kDType>
__device__ __forceinline__ void UnpackVector(uint4 vector, float* values) {
  const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kDType == DType::kFloat32) {
      values[i] = __uint_as_float(words[i]);
    } else {
      const float2 pair = UnpackPair(kDType, words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
}

template <DType kDType>
__device__ __forceinline__ uint4 PackVector(const float* values) {
  const auto word = [&](int i) {
    if constexpr (kDType == DType::kFloat32) {
      return __float_as_uint(values[i]);
    } else {
      return PackPair<kDType>(values[2 * i], values[2 * i + 1]);
    }
  };
  return {word(0), word(1), word(2), word(3)};
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ELEMENTS_CUH_
