// The CPU's loader: the keys and values of one step, from any format into float panels. Codes are
// scaled, and stay rotated.
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_KEY_STEP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_KEY_STEP_INL_H_
#undef ATTND_KERNELS_CPU_KEY_STEP_INL_H_
#else
#define ATTND_KERNELS_CPU_KEY_STEP_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/attention.h"
#include "kernels/cpu/key_set.h"
#include "kernels/cpu/panel-inl.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

static_assert(kMaxHeadSize % kPanelWidth == 0 && kStepKeys % kPanelWidth == 0);

inline KeyRange WholeVectors(KeyRange keys) {
  return {.begin = keys.begin / kLanes * kLanes, .end = RoundUp(keys.end, kLanes)};
}

class KeyStep {
 public:
  // Chooses the key/value head that the calls below read.
  void Start(const AttentionBatch& batch, const AttentionSequence& sequence, int32_t kv_head) {
    kv_ = &batch.kv;
    sequence_ = &sequence;
    kv_head_ = kv_head;
    key_pitch_ = RoundUp(batch.kv.keys.size, kLanes);
  }

  // Packs the span of `keys`. Keys not in the set are never read: zeros stand in for them.
  void Load(int32_t first_key, KeySet keys) {
    const KeyRange span = keys.Span();
    const KeyRange vectors = WholeVectors(span);
    for (int32_t key = vectors.begin; key < vectors.end; key += kLanes) {
      for (int32_t lane = 0; lane < kLanes; ++lane) {
        Read(kv_->keys, first_key + key + lane, keys.Contains(key + lane), 0, kv_->keys.size,
             &staging_[lane * key_pitch_]);
      }
      TransposeIntoPanel(staging_.data(), key_pitch_, kv_->keys.size, KeyPanel(key));
    }
    for (int32_t key = span.begin; key < span.end; ++key) {
      for (int32_t column = 0; column < kv_->values.size; column += kPanelWidth) {
        Read(kv_->values, first_key + key, keys.Contains(key), column,
             std::min(kPanelWidth, kv_->values.size - column), ValuePanel(key, column));
      }
    }
  }

  // One head's rows lie too far apart for the processor to see the next one coming.
  HWY_INLINE void Prefetch(int32_t key) const {
    PrefetchElements(kv_->keys.dtype, HeadOf(kv_->keys, key), 0, kv_->keys.size);
    PrefetchElements(kv_->values.dtype, HeadOf(kv_->values, key), 0, kv_->values.size);
  }

  // K transposed, from column `key` to the end of its panel.
  float* KeyPanel(int32_t key) {
    const int32_t within = key % kPanelWidth;
    return &keys_[(key - within) * key_pitch_ + within];
  }

  // V from row `key` on, in the panel that starts at `column`.
  float* ValuePanel(int64_t key, int64_t column) {
    return &values_[column * kStepKeys + key * kPanelWidth];
  }

 private:
  HWY_INLINE const std::byte* HeadOf(const KvView& view, int32_t key) const {
    return sequence_->RowsOf(view, kv_head_, key).first;
  }

  HWY_INLINE void Read(const KvView& view, int32_t key, bool wanted, int32_t column, int32_t count,
                       float* to) const {
    if (!wanted) {
      std::fill_n(to, RoundUp(count, kLanes), 0.0F);
    } else if (view.coded()) {
      ReadCodes(view, key, column, count, to);
    } else {
      ToFloats(view.dtype, HeadOf(view, key), column, count, to);
    }
  }

  void ReadCodes(const KvView& view, int32_t key, int32_t column, int32_t count, float* to) const {
    const auto* codes = reinterpret_cast<const int8_t*>(HeadOf(view, key));
    const auto* scales = reinterpret_cast<const float*>(HeadOf(view.scales(), key));
    Widen(codes + column, count, [&](int32_t i, Vector values) HWY_ATTR {
      const Vector scale = hn::Set(kFloats, scales[(column + i) / kCodeGroup]);
      hn::Store(hn::Mul(values, scale), kFloats, to + i);
    });
  }

  const KvViews* kv_;
  const AttentionSequence* sequence_;
  int32_t kv_head_;
  int64_t key_pitch_;
  HWY_ALIGN std::array<float, size_t{kLanes} * kMaxHeadSize> staging_;
  HWY_ALIGN std::array<float, size_t{kStepKeys} * kMaxHeadSize> keys_;
  HWY_ALIGN std::array<float, size_t{kStepKeys} * kMaxHeadSize> values_;
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
