// The description of a softmax that every back end reads.
#ifndef ATTND_KERNELS_SOFTMAX_H_
#define ATTND_KERNELS_SOFTMAX_H_

#include <cmath>
#include <cstdint>

#include "kernels/dtype.h"
#include "kernels/host_device.h"
#include "kernels/mask.h"

namespace attnd {

// The most elements in a line, and the most lines in a problem.
inline constexpr int64_t kMaxSoftmaxExtent = int64_t{1} << 30;

enum class SoftmaxAxis : uint8_t { kBatch, kHead, kRow, kColumn };

// One value for each axis of a [batch, head, row, column] tensor.
template <typename T>
struct PerAxis {
  T batch{};
  T head{};
  T row{};
  T column{};

  ATTND_HOST_DEVICE T Along(SoftmaxAxis axis) const {
    if (axis == SoftmaxAxis::kColumn) return column;
    if (axis == SoftmaxAxis::kRow) return row;
    return axis == SoftmaxAxis::kHead ? head : batch;
  }

  ATTND_HOST_DEVICE PerAxis With(SoftmaxAxis axis, T value) const {
    return {axis == SoftmaxAxis::kBatch ? value : batch, axis == SoftmaxAxis::kHead ? value : head,
            axis == SoftmaxAxis::kRow ? value : row, axis == SoftmaxAxis::kColumn ? value : column};
  }
};

using SoftmaxIndex = PerAxis<int32_t>;
// In elements, of any sign.
using SoftmaxStrides = PerAxis<int64_t>;

ATTND_HOST_DEVICE inline int64_t Offset(const SoftmaxIndex& at, const SoftmaxStrides& strides) {
  return at.batch * strides.batch + at.head * strides.head + at.row * strides.row +
         at.column * strides.column;
}

inline SoftmaxStrides DenseStrides(const SoftmaxIndex& shape) {
  const int64_t head = int64_t{shape.row} * shape.column;
  return {.batch = shape.head * head, .head = head, .row = shape.column, .column = 1};
}

// out = softmax(scale * x + slope(head) * mask) along each line, which is a run of elements along
// `axis`. A line that is all hidden or -inf gives zeros. Pointers are to memory of the kernel's
// device, aligned to their elements. `out` may be `x` itself but may not otherwise overlap it.
struct SoftmaxProblem {
  // Of x and out.
  DType dtype = DType::kFloat32;
  SoftmaxAxis axis = SoftmaxAxis::kColumn;
  SoftmaxIndex shape;
  float scale = 1;
  // 0 turns it off.
  float max_bias = 0;
  const void* x = nullptr;
  SoftmaxStrides x_strides;
  void* out = nullptr;
  SoftmaxStrides out_strides;
  // [shape.head], or null; it must be null if `axis` is kHead.
  const float* sinks = nullptr;
  // With any strides. Only its own elements are read.
  Mask mask;

  ATTND_HOST_DEVICE int32_t line_length() const { return shape.Along(axis); }
  ATTND_HOST_DEVICE int64_t line_count() const {
    const SoftmaxIndex lines = shape.With(axis, 1);
    return int64_t{lines.batch} * lines.head * lines.row * lines.column;
  }

  // The first element of a line. Lines are numbered in row-major order.
  ATTND_HOST_DEVICE SoftmaxIndex LineStart(uint32_t line) const {
    const SoftmaxIndex lines = shape.With(axis, 1);
    const auto take = [&](uint32_t extent) {
      if (extent == 1) return 0;
      const auto index = static_cast<int32_t>(line % extent);
      line /= extent;
      return index;
    };
    SoftmaxIndex at;
    at.column = take(lines.column);
    at.row = take(lines.row);
    at.head = take(lines.head);
    at.batch = static_cast<int32_t>(line);
    return at;
  }

  ATTND_HOST_DEVICE int64_t MaskIndex(const SoftmaxIndex& at) const {
    return mask.RowStart(at.batch, at.head, at.row) + at.column * mask.column_stride;
  }
  ATTND_HOST_DEVICE float Sink(int32_t head) const {
    return sinks != nullptr ? sinks[head] : -INFINITY;
  }
};

}  // namespace attnd

#endif  // ATTND_KERNELS_SOFTMAX_H_
