#ifndef ATTND_KERNELS_DTYPE_H_
#define ATTND_KERNELS_DTYPE_H_

#include <cstdint>
#include <string_view>

#include "kernels/host_device.h"
#include "kernels/integer_math.h"

namespace attnd {

// kBool is one bit an element, lowest bit first, and is for masks only. kCodes is for stored keys
// and values only, as coding.h defines them.
enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kBool, kCodes };

ATTND_HOST_DEVICE constexpr bool IsFloat(DType dtype) { return dtype <= DType::kBFloat16; }

ATTND_HOST_DEVICE constexpr int BitsPerElement(DType dtype) {
  if (!IsFloat(dtype)) return dtype == DType::kBool ? 1 : 8;
  return dtype == DType::kFloat32 ? 32 : 16;
}

// The bytes that hold `count` consecutive elements.
ATTND_HOST_DEVICE constexpr int64_t ByteCount(DType dtype, int64_t count) {
  return (count * BitsPerElement(dtype) + 7) / 8;
}

// Tensors, heads of floats and attention's mask rows start on multiples of this many bytes, as TMA
// and 16-byte loads need.
inline constexpr int64_t kRowAlignment = 16;

// The elements that a head of `size` floats takes up, so that the next one is aligned.
ATTND_HOST_DEVICE constexpr int32_t HeadPitch(DType dtype, int32_t size) {
  return RoundUp(size, dtype == DType::kFloat32 ? 4 : 8);
}

ATTND_HOST_DEVICE constexpr int32_t HeadBytes(DType dtype, int32_t size) {
  return HeadPitch(dtype, size) * (BitsPerElement(dtype) / 8);
}

// "float32", "float16", "bfloat16", "bool" or "codes".
std::string_view DTypeName(DType dtype);

// Element `index` of a float array in host memory, of any alignment.
float LoadFloat(DType dtype, const void* data, int64_t index);

// Writes element `index` of such an array, rounded to nearest even.
void StoreFloat(DType dtype, void* data, int64_t index, float value);

}  // namespace attnd

#endif  // ATTND_KERNELS_DTYPE_H_
