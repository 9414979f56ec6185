// Every option of a sequence that hides a key or changes a score, for one row at a time.
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_SCORES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_SCORES_INL_H_
#undef ATTND_KERNELS_CPU_SCORES_INL_H_
#else
#define ATTND_KERNELS_CPU_SCORES_INL_H_
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <limits>

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"
#include "kernels/attention.h"
#include "kernels/cpu/key_set.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

inline constexpr float kHidden = -std::numeric_limits<float>::infinity();

// What a mask row holds for the keys of one step.
struct MaskStep {
  KeySet visible;
  // Null unless the mask is additive.
  const float* bias = nullptr;
};

// The keys that `count` values of an additive mask do not hide.
HWY_INLINE KeySet VisibleUnder(const float* bias, int32_t count) {
  KeySet keys;
  for (int32_t key = 0; key < count; key += kLanes) {
    const auto visible = hn::Ne(hn::Load(kFloats, bias + key), hn::Set(kFloats, kHidden));
    keys.AddBitsFrom(key, hn::BitsFromMask(kFloats, visible));
  }
  return keys;
}

// Reads `count` keys from `first_key`, the start of a step. `bias` has room for a step.
inline MaskStep ReadMask(const Mask& mask, int64_t row_start, int32_t first_key, int32_t count,
                         float* bias) {
  if (mask.IsBool()) {
    if (mask.column_stride == 0) return {KeySet::Between(0, mask.Bit(row_start) ? count : 0)};
    const auto* bytes = static_cast<const uint8_t*>(mask.data);
    return {KeySet::FromBoolMask(bytes + (row_start + first_key) / 8)};
  }
  if (mask.column_stride == 0) {
    std::fill_n(bias, kStepKeys, LoadFloat(mask.dtype, mask.data, row_start));
  } else {
    ToFloats(mask.dtype, mask.data, row_start + first_key, count, bias);
  }
  return {.visible = VisibleUnder(bias, count), .bias = bias};
}

// Each function below changes scores[keys], which is whole vectors of one step.

inline void ApplySoftcap(float softcap, KeyRange keys, float* scores) {
  const Vector cap = hn::Set(kFloats, std::max(std::abs(softcap), FLT_MIN));
  for (int32_t key = keys.begin; key < keys.end; key += kLanes) {
    const Vector score = hn::Load(kFloats, scores + key);
    const Vector ratio = hn::Div(score, cap);
    // Under a huge cap the ratio underflows, but then tanh would have left it as it is.
    const auto unchanged = hn::Not(hn::Gt(hn::Abs(ratio), hn::Set(kFloats, 1e-4F)));
    const Vector capped = hn::Mul(cap, hn::Tanh(kFloats, ratio));
    hn::Store(hn::IfThenElse(unchanged, score, capped), kFloats, scores + key);
  }
}

HWY_INLINE void AddBias(const float* bias, float slope, KeyRange keys, float* scores) {
  const Vector slopes = hn::Set(kFloats, slope);
  for (int32_t key = keys.begin; key < keys.end; key += kLanes) {
    const Vector score = hn::Load(kFloats, scores + key);
    hn::Store(hn::MulAdd(slopes, hn::Load(kFloats, bias + key), score), kFloats, scores + key);
  }
}

// `nearest_key` is counted from the start of the step, like `keys`.
HWY_INLINE void ApplyAlibi(float slope, int32_t nearest_key, KeyRange keys, float* scores) {
  const hn::RebindToSigned<FloatTag> integers;
  const Vector slopes = hn::Set(kFloats, slope);
  for (int32_t key = keys.begin; key < keys.end; key += kLanes) {
    const Vector distance = hn::Abs(hn::ConvertTo(kFloats, hn::Iota(integers, key - nearest_key)));
    const Vector score = hn::Load(kFloats, scores + key);
    hn::Store(hn::NegMulAdd(slopes, distance, score), kFloats, scores + key);
  }
}

// Replaces the scores of hidden keys, so that a NaN among them leaves no trace.
HWY_INLINE void Hide(KeySet visible, KeyRange keys, float* scores) {
  for (int32_t key = keys.begin; key < keys.end; key += kLanes) {
    const auto bytes = std::bit_cast<std::array<uint8_t, 8>>(visible.BitsFrom(key));
    const auto lanes = hn::LoadMaskBits(kFloats, bytes.data());
    const Vector score = hn::Load(kFloats, scores + key);
    hn::Store(hn::IfThenElse(lanes, score, hn::Set(kFloats, kHidden)), kFloats, scores + key);
  }
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
