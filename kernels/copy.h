// Copies within a device's memory, which move tokens and states into and out of its pool.
#ifndef ATTND_KERNELS_COPY_H_
#define ATTND_KERNELS_COPY_H_

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace attnd {

// [heads, rows] runs of `bytes`. Addresses, strides and `bytes` are multiples of kRowAlignment.
// It is one thread's or block's work, so it should be no more than about a page.
struct Copy {
  struct Side {
    std::byte* data = nullptr;
    int32_t head_stride = 0;
    int32_t row_stride = 0;
  };

  Side from;
  Side to;
  int32_t heads = 1;
  int32_t rows = 1;
  int32_t bytes = 0;

  void RunOnHost() const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t head = 0; head < heads; ++head) {
        std::memcpy(to.data + head * to.head_stride + row * to.row_stride,
                    from.data + head * from.head_stride + row * from.row_stride, bytes);
      }
    }
  }
};

}  // namespace attnd

#endif  // ATTND_KERNELS_COPY_H_
