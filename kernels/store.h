// The unit of work of a store kernel, which moves tokens and states into and out of a pool.
#ifndef ATTND_KERNELS_STORE_H_
#define ATTND_KERNELS_STORE_H_

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace attnd {

// [rows, heads] heads of `size` elements. One thread or block takes it. Addresses and strides are
// in bytes. Those of floats are multiples of kRowAlignment, and their heads are padded with zeros
// up to their HeadPitch. From codes to codes, a head is any `size` bytes, in words of 4.
struct StoreTile {
  // Coding a byte takes about as long as copying so many.
  static constexpr int32_t kCodingCost = 8;

  struct Side {
    std::byte* data = nullptr;
    int32_t head_stride = 0;
    int32_t row_stride = 0;

    ATTND_HOST_DEVICE std::byte* Head(int64_t row, int64_t head) const {
      return data + row * row_stride + head * head_stride;
    }
  };

  Side from;
  Side to;
  int32_t rows = 1;
  int32_t heads = 1;
  int32_t size = 0;
  // If these are the same, so are the bits. Otherwise elements are rounded to nearest even, or
  // coded or decoded.
  DType from_dtype = DType::kFloat32;
  DType to_dtype = DType::kFloat32;
  // Of the side that has codes, if the other does not.
  Side scales{};

  ATTND_HOST_DEVICE int32_t head_bytes() const {
    return to_dtype == DType::kCodes ? size : HeadBytes(to_dtype, size);
  }
  // As bytes that are copied.
  int64_t cost() const {
    return int64_t{rows} * heads * head_bytes() *
           (IsFloat(from_dtype) == IsFloat(to_dtype) ? 1 : kCodingCost);
  }
  void RunOnHost() const;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_STORE_H_
