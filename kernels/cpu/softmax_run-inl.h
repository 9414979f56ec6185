// Moves runs of a softmax's elements, along any axis, between its tensors and floats.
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

// Parallel runs, and the aligned floats that stand for them, `pitch` apart.
struct SoftmaxBlock {
  SoftmaxRun first;
  // From one run to the next.
  SoftmaxAxis axis;
  int32_t runs;
  float* floats;
  int64_t pitch;

  float* Floats(int32_t run) const { return floats + run * pitch; }
};

// Where a block lies in x or out, in elements.
struct BlockPlace {
  BlockPlace(const SoftmaxBlock& block, const SoftmaxStrides& strides)
      : start(Offset(block.first.start, strides)),
        step(strides.Along(block.first.axis)),
        pitch(strides.Along(block.axis)) {}

  int64_t At(int32_t run, int32_t i = 0) const { return start + run * pitch + i * step; }

  int64_t start;
  int64_t step;
  int64_t pitch;
};

// Copies `count` elements of a float dtype as they are. Strides are in elements.
HWY_NOINLINE inline void CopyElements(DType dtype, int32_t count, const void* from,
                                      int64_t from_stride, void* to, int64_t to_stride) {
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

// Memory would be idle during the exps, so they fetch what is needed next. It is only a guess, and
// may lie outside the tensors.
struct Lookahead {
  struct Tensor {
    Tensor(DType dtype, const void* data, int64_t start, int64_t pitch)
        : element_bytes(ByteOffset(dtype, 1)),
          line_bytes(pitch * element_bytes),
          address(reinterpret_cast<uintptr_t>(data) + start * element_bytes) {}

    HWY_INLINE void Fetch(int32_t i) const { PrefetchAddress(address + i * element_bytes); }
    HWY_INLINE void NextLine() { address += line_bytes; }

    int64_t element_bytes;
    int64_t line_bytes;
    uintptr_t address;
  };

  HWY_INLINE void Fetch(int32_t i) const {
    x.Fetch(i);
    mask.Fetch(i);
    out.Fetch(i);
  }
  HWY_INLINE void NextLine() {
    x.NextLine();
    mask.NextLine();
    out.NextLine();
  }

  // One that has nothing to fetch repeats x, which is cheaper than a branch.
  Tensor x, mask, out;
};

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

// A mask's values for a run of up to a step, or for a bool mask only which are true.
HWY_INLINE MaskStep GatherMask(const SoftmaxProblem& problem, const SoftmaxRun& run, float* bias) {
  const Mask& mask = problem.mask;
  KeySet visible;
  if (run.axis == SoftmaxAxis::kColumn || run.axis == SoftmaxAxis::kRow) {
    const int64_t start = problem.MaskIndex(run.start);
    const int64_t stride = run.axis == SoftmaxAxis::kRow ? mask.row_stride : mask.column_stride;
    if (mask.IsBool()) return {GatherBits(mask, start, stride, run.count)};
    GatherFloats(mask.dtype, mask.data, start, stride, run.count, bias);
  } else {
    // Batches and heads wrap around, so no stride leads from each element to the next.
    std::fill_n(bias, RoundUp(run.count, kLanes), 0.0F);
    for (int32_t i = 0; i < run.count; ++i) {
      const int64_t index = problem.MaskIndex(run.At(i));
      if (mask.IsBool()) {
        visible.AddBitsFrom(i, mask.Bit(index) ? 1 : 0);
      } else {
        bias[i] = LoadFloat(mask.dtype, mask.data, index);
      }
    }
    if (mask.IsBool()) return {visible};
  }
  return {.visible = VisibleUnder(bias, run.count), .bias = bias};
}

HWY_NOINLINE inline void MaskScores(const SoftmaxProblem& problem, const SoftmaxBlock& block) {
  const Mask& mask = problem.mask;
  const bool runs_share_mask = (block.axis == SoftmaxAxis::kRow && mask.row_stride == 0) ||
                               (block.axis == SoftmaxAxis::kColumn && mask.column_stride == 0);
  HWY_ALIGN std::array<float, kStepKeys> bias;
  for (int32_t first = 0; first < block.first.count; first += kStepKeys) {
    const int32_t count = std::min(kStepKeys, block.first.count - first);
    const KeyRange vectors = {.end = RoundUp(count, kLanes)};
    const KeySet all = KeySet::Between(0, count);
    const SoftmaxRun starts = {block.first.At(first), block.axis, block.runs};
    MaskStep step;
    float slope = 1;
    for (int32_t run = 0; run < block.runs; ++run) {
      if (run == 0 || !runs_share_mask) {
        const SoftmaxIndex start = starts.At(run);
        step = GatherMask(problem, {start, block.first.axis, count}, bias.data());
        slope = MaskSlope(problem.max_bias, start.head, problem.shape.head);
      }
      float* scores = block.Floats(run) + first;
      if (step.bias != nullptr) AddBias(step.bias, slope, vectors, scores);
      if ((step.visible & all) != all) Hide(step.visible, vectors, scores);
    }
  }
}

// Whether each run's mask is additive and lies in one stretch of memory.
HWY_INLINE bool HasAdjacentBias(const SoftmaxProblem& problem, const SoftmaxBlock& block) {
  return problem.mask.IsAdditive() && block.first.axis == SoftmaxAxis::kColumn &&
         problem.mask.column_stride == 1;
}

// MaskScores for such a block, in one pass over whole runs.
HWY_INLINE void AddAdjacentBias(const SoftmaxProblem& problem, const SoftmaxBlock& block) {
  const Mask& mask = problem.mask;
  const Vector hidden = hn::Set(kFloats, kHidden);
  const SoftmaxRun starts = {block.first.start, block.axis, block.runs};
  int64_t index = 0;
  Vector slope = hn::Zero(kFloats);
  for (int32_t run = 0; run < block.runs; ++run, index += mask.row_stride) {
    if (run == 0 || block.axis != SoftmaxAxis::kRow) {
      const SoftmaxIndex start = starts.At(run);
      index = problem.MaskIndex(start);
      slope = hn::Set(kFloats, MaskSlope(problem.max_bias, start.head, problem.shape.head));
    }
    float* scores = block.Floats(run);
    ToVectors(mask.dtype, mask.data, index, block.first.count,
              [&](int32_t i, Vector bias) HWY_ATTR {
                const Vector score = hn::MulAdd(slope, bias, hn::Load(kFloats, scores + i));
                hn::Store(hn::IfThenElse(hn::Eq(bias, hidden), hidden, score), kFloats, scores + i);
              });
  }
}

// Each run is padded with hidden scores to whole vectors.
HWY_INLINE void LoadScores(const SoftmaxProblem& problem, const SoftmaxBlock& block) {
  constexpr int32_t kRunsAhead = 8;
  const DType dtype = problem.dtype;
  const float scale = problem.scale;
  const int32_t length = block.first.count;
  const BlockPlace x(block, problem.x_strides);
  // The processor would not see the next one coming.
  const bool far_apart = x.step == 1 && block.axis == problem.axis && x.pitch != length;
  for (int32_t run = 0; run < block.runs; ++run) {
    if (far_apart) PrefetchElements(dtype, problem.x, x.At(run + kRunsAhead), length);
    float* scores = block.Floats(run);
    if (x.step == 1) {
      ToVectors(dtype, problem.x, x.At(run), length, [&](int32_t i, Vector values) HWY_ATTR {
        hn::Store(hn::Mul(values, hn::Set(kFloats, scale)), kFloats, scores + i);
      });
      continue;
    }
    for (int32_t first = 0; first < length; first += kStepKeys) {
      const int32_t count = std::min(kStepKeys, length - first);
      GatherFloats(dtype, problem.x, x.At(run, first), x.step, count, scores + first);
    }
    if (scale != 1) Scale(scores, length, scale);
  }
  if (HasAdjacentBias(problem, block)) {
    AddAdjacentBias(problem, block);
  } else if (problem.mask.data != nullptr) {
    MaskScores(problem, block);
  }
  const int32_t odd = length % kLanes;
  const auto real = hn::FirstN(kFloats, odd);
  for (int32_t run = 0; odd != 0 && run < block.runs; ++run) {
    float* last = block.Floats(run) + length - odd;
    hn::Store(hn::IfThenElse(real, hn::Load(kFloats, last), hn::Set(kFloats, kHidden)), kFloats,
              last);
  }
}

// Stores the floats times `factor(run, i)`, which gives the vector of factors from element i on.
template <typename Factor>
HWY_INLINE void StoreResults(const SoftmaxProblem& problem, const SoftmaxBlock& block,
                             const Factor& factor) {
  const DType dtype = problem.dtype;
  const int32_t length = block.first.count;
  const BlockPlace out(block, problem.out_strides);
  std::array<float, kStepKeys> staging;
  for (int32_t run = 0; run < block.runs; ++run) {
    const float* weights = block.Floats(run);
    const auto results_from = [&](int32_t first) HWY_ATTR {
      return [&, first](int32_t i) HWY_ATTR {
        return hn::Mul(hn::Load(kFloats, weights + first + i), factor(run, first + i));
      };
    };
    if (out.step == 1) {
      FromVectors(results_from(0), length, dtype, problem.out, out.At(run));
      continue;
    }
    for (int32_t first = 0; first < length; first += kStepKeys) {
      const int32_t count = std::min(kStepKeys, length - first);
      FromVectors(results_from(first), count, dtype, staging.data(), 0);
      char* to = static_cast<char*>(problem.out) + ByteOffset(dtype, out.At(run, first));
      CopyElements(dtype, count, staging.data(), 1, to, out.step);
    }
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
