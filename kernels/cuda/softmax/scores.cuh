// From elements of x and of a mask to scores. A hidden score is replaced, never added to, so a NaN
// there goes no further.
#ifndef ATTND_KERNELS_CUDA_SOFTMAX_SCORES_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_SCORES_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/elements.cuh"
#include "kernels/softmax.h"

namespace attnd::cuda {

// Where a thread's scores lie in their row: in runs of adjacent columns, which start at first,
// first + step and so on. Runs that start at or past `end` do not exist.
struct Runs {
  int first;
  int step;
  int end;

  __device__ int At(int run) const { return first + run * step; }
  __device__ bool Has(int run) const { return At(run) < end; }
};

// One row's part of a problem's mask.
class MaskRow {
 public:
  __device__ __forceinline__ MaskRow(const SoftmaxProblem& problem, const SoftmaxIndex& at)
      : mask_(problem.mask) {
    if (mask_.data == nullptr) return;
    start_ = mask_.RowStart(at.batch, at.head, at.row);
    slope_ = MaskSlope(problem.max_bias, at.head, problem.shape.head);
  }

  template <int kRunLength, int kCount>
  __device__ __forceinline__ void Apply(float (&scores)[kCount], const Runs& runs) const {
    if (mask_.data == nullptr) return;
    switch (mask_.dtype) {
      case DType::kFloat32:
        return Add<DType::kFloat32, kRunLength>(scores, runs);
      case DType::kFloat16:
        return Add<DType::kFloat16, kRunLength>(scores, runs);
      case DType::kBFloat16:
        return Add<DType::kBFloat16, kRunLength>(scores, runs);
      case DType::kBool:
        return Hide<kRunLength>(scores, runs);
    }
  }

 private:
  template <int kRunLength, int kCount>
  __device__ __forceinline__ void Hide(float (&scores)[kCount], const Runs& runs) const {
#pragma unroll
    for (int run = 0; run < kCount / kRunLength; ++run) {
      if (!runs.Has(run)) break;
      const int64_t first = start_ + runs.At(run) * mask_.column_stride;
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        if (!mask_.Bit(first + i * mask_.column_stride)) scores[run * kRunLength + i] = -INFINITY;
      }
    }
  }

  template <DType kDType, int kRunLength, int kCount>
  __device__ __forceinline__ void Add(float (&scores)[kCount], const Runs& runs) const {
    constexpr int kBytes = BitsPerElement(kDType) / 8;
    const int64_t stride = mask_.column_stride * kBytes;
    const std::byte* first =
        static_cast<const std::byte*>(mask_.data) + start_ * kBytes + runs.first * stride;
    const auto add = [&](int i, float value) {
      scores[i] = value == -INFINITY ? -INFINITY : fmaf(slope_, value, scores[i]);
    };
    if constexpr (kRunLength % 4 == 0) {
      if (stride == kBytes && reinterpret_cast<uintptr_t>(first) % (4 * kBytes) == 0) {
#pragma unroll
        for (int i = 0; i < kCount; i += 4) {
          const int run = i / kRunLength;
          const std::byte* at = first + (run * runs.step + i % kRunLength) * kBytes;
          const float4 values = runs.Has(run) ? LoadFour(kDType, at, 0) : float4{};
          add(i, values.x);
          add(i + 1, values.y);
          add(i + 2, values.z);
          add(i + 3, values.w);
        }
        return;
      }
    }
#pragma unroll
    for (int run = 0; run < kCount / kRunLength; ++run, first += runs.step * stride) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        add(run * kRunLength + i, runs.Has(run) ? LoadOne(kDType, first + i * stride, 0) : 0);
      }
    }
  }

  const Mask& mask_;
  int64_t start_ = 0;
  float slope_ = 1;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_SCORES_CUH_
