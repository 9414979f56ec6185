#ifndef ATTND_KERNELS_MASK_H_
#define ATTND_KERNELS_MASK_H_

#include <cmath>
#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/host_device.h"

namespace attnd {

// A mask as the caller gave it, never expanded. A bool mask hides the columns where it is false.
// A float mask is added to the scores and hides the columns where it is -inf.
struct Mask {
  // Null for no mask.
  const void* data = nullptr;
  DType dtype = DType::kBool;
  // Read as mask[b % batches, h % heads], which is ggml's rule and contains NumPy's.
  int32_t batches = 1;
  int32_t heads = 1;
  // In elements, so in bits for kBool. A row or column stride of 0 broadcasts that axis.
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  bool operator==(const Mask&) const = default;

  ATTND_HOST_DEVICE bool IsBool() const { return data != nullptr && dtype == DType::kBool; }
  ATTND_HOST_DEVICE bool IsAdditive() const { return data != nullptr && dtype != DType::kBool; }

  // Whether all rows of all heads see the same columns, as with a padding mask.
  ATTND_HOST_DEVICE bool DependsOnColumnOnly() const {
    return data != nullptr && heads == 1 && row_stride == 0;
  }

  // The index of a row's first element.
  ATTND_HOST_DEVICE int64_t RowStart(int32_t batch, int32_t head, int64_t row) const {
    // A GPU takes longer over a division than over all the rest.
    const auto wrap = [](int32_t index, int32_t size) {
      if (size == 1) return 0;
      if (index < size) [[likely]]
        return index;
      return index % size;
    };
    return wrap(batch, batches) * batch_stride + wrap(head, heads) * head_stride + row * row_stride;
  }

  ATTND_HOST_DEVICE bool Bit(int64_t index) const {
    return (static_cast<const uint8_t*>(data)[index >> 3] >> (index & 7) & 1) != 0;
  }
};

// The factor on a float mask for one head under ggml's ALiBi; 1 when `max_bias` is 0.
template <typename Real = float>
ATTND_HOST_DEVICE Real MaskSlope(float max_bias, int32_t head, int32_t heads) {
  if (max_bias == 0) return 1;
  int32_t power_of_two = 1;
  while (power_of_two <= heads / 2) power_of_two *= 2;
  const Real steps = head < power_of_two ? static_cast<Real>(head + 1)
                                         : static_cast<Real>(head - power_of_two) + Real{0.5};
  return std::exp2(-max_bias * steps / static_cast<Real>(power_of_two));
}

}  // namespace attnd

#endif  // ATTND_KERNELS_MASK_H_
