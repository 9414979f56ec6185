// The unit of work of a store kernel, which moves tokens and states into and out of a pool.
#ifndef ATTND_KERNELS_STORE_H_
#define ATTND_KERNELS_STORE_H_

#include <cstddef>
#include <cstdint>

#include "kernels/dtype.h"

namespace attnd {

// [rows, heads] heads of `size` floats, each padded with zeros up to its HeadPitch. Addresses and
// strides are in bytes, and multiples of kRowAlignment. One thread or block takes it.
struct StoreTile {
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
  // If these are the same, so are the bits. Otherwise elements are rounded to nearest even.
  DType from_dtype = DType::kFloat32;
  DType to_dtype = DType::kFloat32;

  ATTND_HOST_DEVICE int32_t head_bytes() const { return HeadBytes(to_dtype, size); }
  void RunOnHost() const;
};

}  // namespace attnd

#endif  // ATTND_KERNELS_STORE_H_
