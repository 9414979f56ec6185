// Where a row lies and which options it has. Kernels are compiled for plain problems and for the
// rest, since the code for masks and strides doubles their registers.
#ifndef ATTND_KERNELS_CUDA_SOFTMAX_PLACE_CUH_
#define ATTND_KERNELS_CUDA_SOFTMAX_PLACE_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/softmax/plan.h"
#include "kernels/cuda/softmax/scores.cuh"
#include "kernels/softmax.h"

namespace attnd::cuda {

template <DType kElements>
class PlainPlace {
 public:
  static constexpr DType kDType = kElements;
  static constexpr bool kPlain = true;

  struct Mask {
    template <int kRunLength, int kCount>
    __device__ void Apply(float (& /*scores*/)[kCount], const Runs& /*runs*/) const {}
  };

  __device__ PlainPlace(const SoftmaxProblem& /*problem*/, uint32_t line) : line_(line) {}

  __device__ int64_t Start(const SoftmaxProblem& problem, const SoftmaxStrides& /*strides*/) const {
    return static_cast<int64_t>(uint64_t{line_} * static_cast<uint32_t>(problem.shape.column));
  }
  __device__ Mask MaskOf(const SoftmaxProblem& /*problem*/) const { return {}; }
  __device__ float Sink(const SoftmaxProblem& /*problem*/) const { return -INFINITY; }

 private:
  uint32_t line_;
};

template <DType kElements>
class AnyPlace {
 public:
  static constexpr DType kDType = kElements;
  static constexpr bool kPlain = false;

  using Mask = MaskRow;

  __device__ AnyPlace(const SoftmaxProblem& problem, uint32_t line)
      : at_(problem.LineStart(line)) {}

  __device__ int64_t Start(const SoftmaxProblem& /*problem*/, const SoftmaxStrides& strides) const {
    return Offset(at_.With(SoftmaxAxis::kColumn, 0), strides);
  }
  __device__ Mask MaskOf(const SoftmaxProblem& problem) const { return {problem, at_}; }
  __device__ float Sink(const SoftmaxProblem& problem) const { return problem.Sink(at_.head); }

 private:
  SoftmaxIndex at_;
};

// Returns `function(place)`, where `place` is a null pointer to the variant's kind of place.
template <typename Function>
auto WithPlace(const SoftmaxVariant& variant, Function function) {
  const auto call = [&]<DType kDType>(PlainPlace<kDType>* plain) {
    return variant.plain ? function(plain) : function(static_cast<AnyPlace<kDType>*>(nullptr));
  };
  if (variant.dtype == DType::kFloat32)
    return call(static_cast<PlainPlace<DType::kFloat32>*>(nullptr));
  if (variant.dtype == DType::kFloat16)
    return call(static_cast<PlainPlace<DType::kFloat16>*>(nullptr));
  return call(static_cast<PlainPlace<DType::kBFloat16>*>(nullptr));
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_SOFTMAX_PLACE_CUH_
