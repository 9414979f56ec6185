// Moves a run of a softmax's elements, along any axis, between its tensors and floats.
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_SOFTMAX_RUN_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_SOFTMAX_RUN_INL_H_
#undef ATTND_KERNELS_CPU_SOFTMAX_RUN_INL_H_
#else
#define ATTND_KERNELS_CPU_SOFTMAX_RUN_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "kernels/cpu/key_set.h"
#include "kernels/cpu/scores-inl.h"
#include "kernels/cpu/vector-inl.h"
#include "kernels/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// `count` elements from `start` on along `axis`.
struct SoftmaxRun {
  SoftmaxIndex start;
  SoftmaxAxis axis;
  int32_t count;

  SoftmaxIndex At(int32_t i) const { return start.With(axis, start.Along(axis) + i); }
};

// Copies `count` elements of a float dtype as they are. Strides are in elements.
inline void CopyElements(DType dtype, int32_t count, const void* from, int64_t from_stride,
                         void* to, int64_t to_stride) {
  const auto copy = [&](auto element) HWY_ATTR {
    using T = decltype(element);
    for (int64_t i = 0; i < count; ++i) {
      hwy::CopyBytes<sizeof(T)>(static_cast<const T*>(from) + i * from_stride,
                                static_cast<T*>(to) + i * to_stride);
    }
  };
  dtype == DType::kFloat32 ? copy(uint32_t{}) : copy(uint16_t{});
}

// Element `index`, which may be negative, is this many bytes from element 0.
HWY_INLINE int64_t ByteOffset(DType dtype, int64_t index) {
  return index * (BitsPerElement(dtype) / 8);
}

// ToFloats for up to a step of elements, `stride` apart.
HWY_INLINE void GatherFloats(DType dtype, const void* data, int64_t start, int64_t stride,
                             int32_t count, float* to) {
  if (stride == 1) {
    ToFloats(dtype, data, start, count, to);
    return;
  }
  std::array<float, kStepKeys> staging;
  CopyElements(dtype, count, static_cast<const char*>(data) + ByteOffset(dtype, start), stride,
               staging.data(), 1);
  ToFloats(dtype, staging.data(), 0, count, to);
}

// Up to a step of a bool mask's bits, `stride` apart. Only bytes that hold one of them are read.
inline KeySet GatherBits(const Mask& mask, int64_t start, int64_t stride, int32_t count) {
  if (stride == 0) return KeySet::Between(0, mask.Bit(start) ? count : 0);
  // What a word holds wherever in a byte it starts.
  constexpr int32_t kWordBits = 56;
  KeySet keys;
  for (int32_t first = 0; first < count; first += kWordBits) {
    const int32_t bits = std::min(kWordBits, count - first);
    const int64_t index = start + first * stride;
    uint64_t word = 0;
    if (stride == 1) {
      const uint8_t* bytes = static_cast<const uint8_t*>(mask.data) + (index >> 3);
      std::memcpy(&word, bytes, CeilDiv((index & 7) + bits, 8));
      word >>= index & 7;
    } else {
      for (int32_t i = 0; i < bits; ++i) word |= uint64_t{mask.Bit(index + i * stride)} << i;
    }
    keys.AddBitsFrom(first, word);
  }
  return keys;
}

// Applies the mask to a run of up to a step.
inline void MaskScores(const SoftmaxProblem& problem, const SoftmaxRun& run, float* scores) {
  const Mask& mask = problem.mask;
  const KeyRange vectors = {.end = RoundUp(run.count, kLanes)};
  HWY_ALIGN std::array<float, kStepKeys> bias;
  KeySet visible;
  if (run.axis == SoftmaxAxis::kColumn || run.axis == SoftmaxAxis::kRow) {
    const int64_t start = problem.MaskIndex(run.start);
    const int64_t stride = run.axis == SoftmaxAxis::kRow ? mask.row_stride : mask.column_stride;
    if (mask.IsBool()) {
      visible = GatherBits(mask, start, stride, run.count);
    } else {
      GatherFloats(mask.dtype, mask.data, start, stride, run.count, bias.data());
    }
  } else {
    // Batches and heads wrap around, so no stride leads from each element to the next.
    std::fill_n(bias.data(), vectors.end, 0.0F);
    for (int32_t i = 0; i < run.count; ++i) {
      const int64_t index = problem.MaskIndex(run.At(i));
      if (mask.IsBool()) {
        visible.AddBitsFrom(i, mask.Bit(index) ? 1 : 0);
      } else {
        bias[i] = LoadFloat(mask.dtype, mask.data, index);
      }
    }
  }
  if (mask.IsAdditive()) {
    visible = VisibleUnder(bias.data(), run.count);
    const float slope = MaskSlope(problem.max_bias, run.start.head, problem.shape.head);
    AddBias(bias.data(), slope, vectors, scores);
  }
  if (visible != KeySet::Between(0, vectors.end)) Hide(visible, vectors, scores);
}

// `scores` is aligned, and is padded with hidden ones to whole vectors.
HWY_INLINE void LoadScores(const SoftmaxProblem& problem, const SoftmaxRun& run, float* scores) {
  const int64_t start = Offset(run.start, problem.x_strides);
  const int64_t stride = problem.x_strides.Along(run.axis);
  for (int32_t first = 0; first < run.count; first += kStepKeys) {
    const int32_t count = std::min(kStepKeys, run.count - first);
    GatherFloats(problem.dtype, problem.x, start + first * stride, stride, count, scores + first);
    if (problem.scale != 1) Scale(scores + first, count, problem.scale);
    if (problem.mask.data != nullptr) {
      MaskScores(problem, {run.At(first), run.axis, count}, scores + first);
    }
  }
  if (const int32_t odd = run.count % kLanes; odd != 0) {
    float* last = scores + run.count - odd;
    const Vector padded = hn::IfThenElse(hn::FirstN(kFloats, odd), hn::Load(kFloats, last),
                                         hn::Set(kFloats, kHidden));
    hn::Store(padded, kFloats, last);
  }
}

HWY_INLINE void StoreResults(const SoftmaxProblem& problem, const SoftmaxRun& run,
                             const float* results) {
  const DType dtype = problem.dtype;
  const int64_t start = Offset(run.start, problem.out_strides);
  const int64_t stride = problem.out_strides.Along(run.axis);
  if (stride == 1) {
    FromFloats(results, run.count, dtype, problem.out, start);
    return;
  }
  std::array<float, kStepKeys> staging;
  for (int32_t first = 0; first < run.count; first += kStepKeys) {
    const int32_t count = std::min(kStepKeys, run.count - first);
    FromFloats(results + first, count, dtype, staging.data(), 0);
    char* to = static_cast<char*>(problem.out) + ByteOffset(dtype, start + first * stride);
    CopyElements(dtype, count, staging.data(), 1, to, stride);
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
