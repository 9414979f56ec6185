// What one token of the gated delta rule does to each row of the state.
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_DELTA_TOKEN_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_DELTA_TOKEN_INL_H_
#undef ATTND_KERNELS_CPU_DELTA_TOKEN_INL_H_
#else
#define ATTND_KERNELS_CPU_DELTA_TOKEN_INL_H_
#endif

#include <array>
#include <cmath>
#include <cstdint>

#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"
#include "kernels/cpu/vector-inl.h"
#include "kernels/gated_delta.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// exp(g) = whole + part. Near g = 0, whole is 1: a float next to 1 holds few of g's digits, and a
// steady g would compound that one error over thousands of tokens. Elsewhere it is 0.
struct Decay {
  Vector whole;
  Vector part;
};

HWY_INLINE Decay SplitDecay(Vector g) {
  const auto near_zero = hn::Gt(g, hn::Set(kFloats, -0.5F));
  const Vector change = hn::Expm1(kFloats, hn::IfThenElseZero(near_zero, g));
  return {.whole = hn::IfThenElseZero(near_zero, hn::Set(kFloats, 1)),
          .part = hn::IfThenElse(near_zero, change, Exp(g))};
}

// A token's k u^T joins the state only during the next token's decay, so that a token takes one
// pass over the state and rounds each element of it once.
struct DeltaToken {
  // A value for each row of the state.
  using PerRow = std::array<float, kMaxGatedDeltaSize>;

  void Start() { k.fill(0); }

  // Moves on to the token at `q_start` in q, `k_start` in k and `g_start` in the sequence's g.
  HWY_INLINE void Next(const GatedDeltaBatch& batch, const GatedDeltaSequence& sequence,
                       int64_t q_start, int64_t k_start, int64_t g_start) {
    const int32_t size = batch.shape.key_size;
    LoadDecay(batch.shape, sequence.g, g_start);
    ToFloats(batch.shape.dtype, batch.q, q_start, size, q.data());
    ToFloats(batch.shape.dtype, batch.k, k_start, size, k.data());
    if (sequence.l2norm) {
      Scale(q.data(), size, 1 / std::sqrt(Dot(q, q, size) + kL2NormEpsilon));
      Scale(k.data(), size, 1 / std::sqrt(Dot(k, k, size) + kL2NormEpsilon));
    }
    q_dot_k = Dot(q, k, size);
  }

  HWY_ALIGN PerRow q;
  HWY_ALIGN PerRow k;
  HWY_ALIGN PerRow whole;
  HWY_ALIGN PerRow part;
  // The last token's k, decayed by this one.
  HWY_ALIGN PerRow last_k;
  float q_dot_k;

 private:
  static HWY_INLINE float Dot(const PerRow& a, const PerRow& b, int32_t size) {
    Vector sum = hn::Zero(kFloats);
    for (int32_t d = 0; d < size; d += kLanes) {
      sum = hn::MulAdd(hn::Load(kFloats, &a[d]), hn::Load(kFloats, &b[d]), sum);
    }
    return hn::ReduceSum(kFloats, sum);
  }

  HWY_INLINE void LoadDecay(const GatedDeltaShape& shape, const Gate& g, int64_t start) {
    const bool per_channel = shape.gate_per_channel && g.data != nullptr;
    Decay decay = {hn::Set(kFloats, 1), hn::Zero(kFloats)};
    if (per_channel) {
      ToFloats(g.dtype, g.data, start, shape.key_size, part.data());
    } else if (g.data != nullptr) {
      decay = SplitDecay(hn::Set(kFloats, LoadFloat(g.dtype, g.data, start)));
    }
    for (int32_t d = 0; d < shape.key_size; d += kLanes) {
      if (per_channel) decay = SplitDecay(hn::Load(kFloats, &part[d]));
      hn::Store(decay.whole, kFloats, &whole[d]);
      hn::Store(decay.part, kFloats, &part[d]);
      const Vector factor = hn::Add(decay.whole, decay.part);
      hn::Store(hn::Mul(hn::Load(kFloats, &k[d]), factor), kFloats, &last_k[d]);
    }
  }
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
