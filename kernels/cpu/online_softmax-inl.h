// One row's softmax-weighted sum of values, built up a step of keys at a time.
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_ONLINE_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_ONLINE_SOFTMAX_INL_H_
#undef ATTND_KERNELS_CPU_ONLINE_SOFTMAX_INL_H_
#else
#define ATTND_KERNELS_CPU_ONLINE_SOFTMAX_INL_H_
#endif

#include <algorithm>
#include <cfloat>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/attention.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

class OnlineSoftmax {
 public:
  // The floats that one row's sums take: a vector of weights follows the `value_pitch` values.
  static constexpr int32_t SumsPitch(int32_t value_pitch) { return value_pitch + kLanes; }

  // `sums` and `flushed` each have SumsPitch elements. The caller adds weighted values to `sums`.
  void Start(float* sums, double* flushed, int32_t value_pitch) {
    sums_ = sums;
    flushed_ = flushed;
    value_pitch_ = value_pitch;
    has_flushed_ = false;
    // Finite, so that a hidden score minus it is -inf and not NaN.
    max_ = -FLT_MAX;
    std::fill_n(sums_, size(), 0.0F);
  }

  // Turns scores[keys], which is whole vectors, into their weights exp(score - max()).
  HWY_INLINE void Weigh(KeyRange keys, float* scores) {
    Vector top = hn::Set(kFloats, max_);
    // From both ends at once, which halves the chain of dependent instructions.
    for (int32_t low = keys.begin, high = keys.end - kLanes; low <= high;
         low += kLanes, high -= kLanes) {
      top =
          hn::Max(hn::Max(hn::Load(kFloats, scores + low), hn::Load(kFloats, scores + high)), top);
    }
    if (!hn::AllFalse(kFloats, hn::Gt(top, hn::Set(kFloats, max_ + kSlack)))) {
      Raise(hn::ReduceMax(kFloats, top));
    }
    const Vector max = hn::Set(kFloats, max_);
    Vector total = hn::Zero(kFloats);
    for (int32_t key = keys.begin; key < keys.end; key += kLanes) {
      const Vector weight = Exp(hn::Sub(hn::Load(kFloats, scores + key), max));
      hn::Store(weight, kFloats, scores + key);
      total = hn::Add(total, weight);
    }
    float* weights = sums_ + value_pitch_;
    hn::Store(hn::Add(total, hn::Load(kFloats, weights)), kFloats, weights);
  }

  // Sets the sums so far aside. A float that has taken thousands of terms drops the low bits of
  // the next, so a long row moves them to doubles now and then.
  void FlushSums() {
    for (int32_t i = 0; i < size(); ++i) flushed_[i] = sums_[i] + (has_flushed_ ? flushed_[i] : 0);
    std::fill_n(sums_, size(), 0.0F);
    has_flushed_ = true;
  }

  // Leaves the whole row's weighted values in `sums`, and returns the sum of the weights.
  float Finish() {
    if (has_flushed_) {
      for (int32_t i = 0; i < size(); ++i) sums_[i] = static_cast<float>(sums_[i] + flushed_[i]);
    }
    return hn::ReduceSum(kFloats, hn::Load(kFloats, sums_ + value_pitch_));
  }

  // A score of the row that is within kSlack of its largest.
  float max() const { return max_; }

 private:
  // Weights of up to e^4 do no harm, while each rescaling costs time and adds a rounding error.
  static constexpr float kSlack = 4;

  int32_t size() const { return SumsPitch(value_pitch_); }

  void Raise(float max) {
    const float factor = hn::GetLane(Exp(hn::Set(kFloats, max_ - max)));
    Scale(sums_, size(), factor);
    if (has_flushed_) {
      for (int32_t i = 0; i < size(); ++i) flushed_[i] *= factor;
    }
    max_ = max;
  }

  float* sums_ = nullptr;
  double* flushed_ = nullptr;
  int32_t value_pitch_ = 0;
  float max_ = 0;
  bool has_flushed_ = false;
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
