// The keys and values of one step, as float panels.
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
  void Start(const AttentionBatch& batch, int32_t kv_row, int32_t kv_head) {
    const AttentionShape& shape = batch.shape;
    const int64_t first_head = int64_t{kv_row} * shape.kv_heads + kv_head;
    const auto head_of = [&](const void* data, int32_t size, int64_t pitch) HWY_ATTR {
      return Head{.data = data,
                  .start = first_head * pitch,
                  .stride = shape.kv_heads * pitch,
                  .size = size};
    };
    dtype_ = shape.dtype;
    k_ = head_of(batch.k, shape.key_size, shape.key_pitch());
    v_ = head_of(batch.v, shape.value_size, shape.value_pitch());
    key_pitch_ = RoundUp(shape.key_size, kLanes);
  }

  // Packs the span of `keys`. Keys not in the set are never read: zeros stand in for them.
  void Load(int64_t first_key, KeySet keys) {
    const KeyRange span = keys.Span();
    const KeyRange vectors = WholeVectors(span);
    for (int32_t key = vectors.begin; key < vectors.end; key += kLanes) {
      for (int32_t lane = 0; lane < kLanes; ++lane) {
        Read(k_, first_key + key + lane, keys.Contains(key + lane), 0, k_.size,
             &staging_[lane * key_pitch_]);
      }
      TransposeIntoPanel(staging_.data(), key_pitch_, k_.size, KeyPanel(key));
    }
    for (int32_t key = span.begin; key < span.end; ++key) {
      for (int32_t column = 0; column < v_.size; column += kPanelWidth) {
        Read(v_, first_key + key, keys.Contains(key), column,
             std::min(kPanelWidth, v_.size - column), ValuePanel(key, column));
      }
    }
  }

  // One head's rows lie too far apart for the processor to see the next one coming.
  HWY_INLINE void Prefetch(int64_t key) const {
    Prefetch(k_, key);
    Prefetch(v_, key);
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
  // One head of k or v, in elements.
  struct Head {
    const void* data;
    int64_t start;
    int64_t stride;
    int32_t size;
  };

  HWY_INLINE void Read(const Head& head, int64_t key, bool wanted, int32_t column, int32_t count,
                       float* to) const {
    if (wanted) {
      ToFloats(dtype_, head.data, head.start + key * head.stride + column, count, to);
    } else {
      std::fill_n(to, RoundUp(count, kLanes), 0.0F);
    }
  }

  HWY_INLINE void Prefetch(const Head& head, int64_t key) const {
    PrefetchElements(dtype_, head.data, head.start + key * head.stride, head.size);
  }

  DType dtype_;
  Head k_;
  Head v_;
  int64_t key_pitch_;
  HWY_ALIGN std::array<float, size_t{kLanes} * kMaxHeadSize> staging_;
  HWY_ALIGN std::array<float, size_t{kStepKeys} * kMaxHeadSize> keys_;
  HWY_ALIGN std::array<float, size_t{kStepKeys} * kMaxHeadSize> values_;
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
