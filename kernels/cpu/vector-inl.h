// Vectors of floats: conversion from and to the stored dtypes, and exp.
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_VECTOR_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_VECTOR_INL_H_
#undef ATTND_KERNELS_CPU_VECTOR_INL_H_
#else
#define ATTND_KERNELS_CPU_VECTOR_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "hwy/highway.h"
#include "kernels/dtype.h"
#include "kernels/integer_math.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Vector = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
inline constexpr int32_t kLanes = hn::MaxLanes(kFloats);

// Where the processor cannot convert float16, Highway's emulation turns infinities into numbers.
inline constexpr bool kConvertsFloat16 = HWY_TARGET != HWY_SSE2 && HWY_TARGET != HWY_EMU128;

template <typename T, typename Sink>
HWY_INLINE void Widen(const T* from, int32_t count, const Sink& to) {
  const hn::Rebind<T, FloatTag> stored;
  const auto widen = [](auto vector) HWY_ATTR {
    if constexpr (std::is_same_v<T, float>) {
      return vector;
    } else if constexpr (std::is_same_v<T, int8_t>) {
      return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<FloatTag>(), vector));
    } else {
      return hn::PromoteTo(kFloats, vector);
    }
  };
  int32_t i = 0;
  for (; i + kLanes <= count; i += kLanes) to(i, widen(hn::LoadU(stored, from + i)));
  if (i < count) to(i, widen(hn::LoadN(stored, from + i, count - i)));
}

// Reads `count` elements from data[start] on, and no others. `to(i, vector)` takes the vector that
// starts with element i; the last is padded with zeros.
template <typename Sink>
HWY_INLINE void ToVectors(DType dtype, const void* data, int64_t start, int32_t count,
                          const Sink& to) {
  if (dtype == DType::kFloat32) {
    Widen(static_cast<const float*>(data) + start, count, to);
  } else if (dtype == DType::kBFloat16) {
    Widen(static_cast<const hwy::bfloat16_t*>(data) + start, count, to);
  } else if constexpr (kConvertsFloat16) {
    Widen(static_cast<const hwy::float16_t*>(data) + start, count, to);
  } else {
    for (int32_t i = 0; i < count; i += kLanes) {
      HWY_ALIGN std::array<float, kLanes> lanes = {};
      for (int32_t lane = 0; lane < std::min(kLanes, count - i); ++lane) {
        lanes[lane] = LoadFloat(dtype, data, start + i + lane);
      }
      to(i, hn::Load(kFloats, lanes.data()));
    }
  }
}

// The same into aligned memory.
inline void ToFloats(DType dtype, const void* data, int64_t start, int32_t count, float* to) {
  ToVectors(dtype, data, start, count,
            [to](int32_t i, Vector values) HWY_ATTR { hn::Store(values, kFloats, to + i); });
}

// Starts to bring a cache line into the L2 cache. The address need not be valid.
HWY_INLINE void PrefetchAddress(uintptr_t address) {
  constexpr int kSecondLevel = 2;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kSecondLevel);
}

// The same for what ToFloats will read.
HWY_INLINE void PrefetchElements(DType dtype, const void* data, int64_t start, int32_t count) {
  constexpr int kCacheLine = 64;
  const int64_t element_bytes = BitsPerElement(dtype) / 8;
  const uintptr_t first = reinterpret_cast<uintptr_t>(data) + start * element_bytes;
  for (int64_t i = 0; i < count * element_bytes; i += kCacheLine) PrefetchAddress(first + i);
}

template <typename T, typename Source>
HWY_INLINE void Narrow(const Source& from, int32_t count, T* to) {
  const hn::Rebind<T, FloatTag> stored;
  const auto narrowed = [&](int32_t i) HWY_ATTR {
    if constexpr (std::is_same_v<T, float>) {
      return from(i);
    } else {
      return hn::DemoteTo(stored, from(i));
    }
  };
  int32_t i = 0;
  for (; i + kLanes <= count; i += kLanes) hn::StoreU(narrowed(i), stored, to + i);
  if (i < count) hn::StoreN(narrowed(i), stored, to + i, count - i);
}

// Writes `count` elements from data[start] on, rounded to nearest even. `from(i)` gives the vector
// that starts with element i.
template <typename Source>
HWY_INLINE void FromVectors(const Source& from, int32_t count, DType dtype, void* data,
                            int64_t start) {
  if (dtype == DType::kFloat32) {
    Narrow(from, count, static_cast<float*>(data) + start);
  } else if (dtype == DType::kBFloat16) {
    Narrow(from, count, static_cast<hwy::bfloat16_t*>(data) + start);
  } else if constexpr (kConvertsFloat16) {
    Narrow(from, count, static_cast<hwy::float16_t*>(data) + start);
  } else {
    for (int32_t i = 0; i < count; ++i) {
      StoreFloat(dtype, data, start + i, hn::ExtractLane(from(i - i % kLanes), i % kLanes));
    }
  }
}

// The reverse of ToFloats.
inline void FromFloats(const float* from, int32_t count, DType dtype, void* data, int64_t start) {
  FromVectors([from](int32_t i) HWY_ATTR { return hn::Load(kFloats, from + i); }, count, dtype,
              data, start);
}

// `values` is aligned and padded to whole vectors.
HWY_INLINE void Scale(float* values, int32_t count, float factor) {
  const Vector factors = hn::Set(kFloats, factor);
  for (int32_t i = 0; i < count; i += kLanes) {
    hn::Store(hn::Mul(hn::Load(kFloats, values + i), factors), kFloats, values + i);
  }
}

// e^x for x below 88, to 2e-7 of the result: exactly 1 at 0, and 0 from -87 down to -inf. It has
// half the operations of Highway's Exp, which also covers overflow and denormal results.
HWY_INLINE Vector Exp(Vector x) {
  const auto all = [](float value) HWY_ATTR { return hn::Set(kFloats, value); };
  // e^x = 2^n * 2^f with n whole and |f| <= 1/2. Adding 1.5 * 2^23 rounds to a whole number and
  // leaves it in the low bits, here with float's exponent bias.
  const Vector log2e = all(std::numbers::log2e_v<float>);
  const Vector rounder = all(0x1.8p23F + 127);
  const Vector biased_n = hn::MulAdd(x, log2e, rounder);
  const Vector f = hn::MulSub(x, log2e, hn::Sub(biased_n, rounder));
  const Vector two_to_n =
      hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(hn::ScalableTag<uint32_t>(), biased_n)));
  // The polynomial with the least relative error, 9.2e-8, among those that start with 1.
  Vector two_to_f = hn::MulAdd(all(0.00132647272F), f, all(0.00967151281F));
  two_to_f = hn::MulAdd(two_to_f, f, all(0.0555073374F));
  two_to_f = hn::MulAdd(two_to_f, f, all(0.240222421F));
  two_to_f = hn::MulAdd(two_to_f, f, all(0.693146978F));
  two_to_f = hn::MulAdd(two_to_f, f, all(1));
  return hn::IfThenZeroElse(hn::Lt(x, all(-87)), hn::Mul(two_to_f, two_to_n));
}

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
