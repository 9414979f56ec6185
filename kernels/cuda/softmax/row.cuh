#ifndef ATTND_KERNELS_CUDA_SOFTMAX_ROW_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_ROW_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/softmax/place.cuh"
#include "kernels/cuda/softmax/plan.h"

namespace attnd::cuda {

// A row of adjacent elements, seen as aligned vectors and a few edge elements before and after. Its
// Runs count vectors, one to a slot.
template <typename Place>
class Row {
 public:
  using Mask = Place::Mask;
  static constexpr DType kDType = Place::kDType;
  static constexpr int kSize = VectorSize(kDType);
  static constexpr int kBytes = kVectorBytes / kSize;

  // `length` is the problem's, or 0 for a thread that has no row.
  __device__ __forceinline__ Row(const SoftmaxProblem& problem, uint32_t line, int length)
      : problem_(problem), place_(problem, line), length_(length) {
    x_ = static_cast<const std::byte*>(problem.x) +
         place_.Start(problem, problem.x_strides) * kBytes;
    const auto to_boundary = static_cast<int>(-reinterpret_cast<uintptr_t>(x_) % kVectorBytes);
    lead_ = min(length, to_boundary / kBytes);
  }

  __device__ int vector_count() const { return static_cast<unsigned>(length_ - lead_) / kSize; }
  __device__ const uint4* vectors() const {
    return reinterpret_cast<const uint4*>(x_ + lead_ * kBytes);
  }
  __device__ Mask mask() const { return place_.MaskOf(problem_); }
  __device__ float sink() const { return place_.Sink(problem_); }

  // The column of edge element `index`, or -1. There are fewer than 2 * kSize.
  __device__ int EdgeColumn(int index) const {
    const int column = index < lead_ ? index : index + vector_count() * kSize;
    return column < length_ ? column : -1;
  }
  __device__ float LoadEdge(int column) const {
    return column < 0 ? 0 : LoadOne(kDType, x_, column);
  }
  __device__ __forceinline__ float EdgeScore(const Mask& mask, int column, float x) const {
    float score[1] = {-INFINITY};
    if (column >= 0) {
      score[0] = x * problem_.scale;
      mask.template Apply<1>(score, {column, 1, length_});
    }
    return score[0];
  }
  __device__ void StoreEdge(int column, float value) const {
    if (column >= 0) StoreOne(kDType, out(), column, value);
  }

  // Slots that `run` does not have must hold zeros, and get scores of -inf.
  template <int kSlots>
  __device__ __forceinline__ void Score(const Mask& mask, const Runs& run, const uint4 (&x)[kSlots],
                                        float (&scores)[kSlots * kSize]) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const float absent = run.Has(slot) ? 0 : -INFINITY;
      float* own = &scores[slot * kSize];
      UnpackVector<kDType>(x[slot], own);
#pragma unroll
      for (int i = 0; i < kSize; ++i) own[i] = fmaf(own[i], problem_.scale, absent);
    }
    mask.template Apply<kSize>(
        scores, {lead_ + run.first * kSize, run.step * kSize, lead_ + run.end * kSize});
  }

  template <int kCount>
  __device__ __forceinline__ void Store(const Runs& run, float (&weights)[kCount],
                                        float factor) const {
    std::byte* target = out() + lead_ * kBytes;
#pragma unroll
    for (int i = 0; i < kCount; ++i) weights[i] *= factor;
    if (Place::kPlain || reinterpret_cast<uintptr_t>(target) % kVectorBytes == 0) {
#pragma unroll
      for (int slot = 0; slot < kCount / kSize; ++slot) {
        if (!run.Has(slot)) continue;
        reinterpret_cast<uint4*>(target)[run.At(slot)] = PackVector<kDType>(&weights[slot * kSize]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (!run.Has(i / kSize)) continue;
        StoreOne(kDType, target, run.At(i / kSize) * kSize + i % kSize, weights[i]);
      }
    }
  }

 private:
  __device__ std::byte* out() const {
    return static_cast<std::byte*>(problem_.out) +
           place_.Start(problem_, problem_.out_strides) * kBytes;
  }

  const SoftmaxProblem& problem_;
  Place place_;
  int length_;
  const std::byte* x_;
  // Elements before the first vector.
  int lead_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_ROW_CUH_
