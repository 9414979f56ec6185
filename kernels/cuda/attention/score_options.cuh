#ifndef ATTND_KERNELS_CUDA_ATTENTION_SCORE_OPTIONS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_SCORE_OPTIONS_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// Which of a thread's scores in its two rows are visible, a bit for each.
struct Visible {
  uint32_t rows[2];

  // Hides those that are 0 in the two rows of a bool mask, for up to 128 keys.
  __device__ __forceinline__ void AddMaskBits(const uint4 (&words)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 row = words[half];
      rows[half] &=
          OwnBits(row.x) | OwnBits(row.y) << 8 | OwnBits(row.z) << 16 | OwnBits(row.w) << 24;
    }
  }

  // A hidden score is replaced, never added to, so a NaN in its key goes no further.
  template <int kKeys>
  __device__ __forceinline__ void Hide(Fragment<kKeys>& scores) const {
    static_assert(Fragment<kKeys>::kPerRow <= 32);
    scores.ForEach([&](float& score, int half, int i) {
      if ((rows[half] & 1U << i) == 0) score = -INFINITY;
    });
  }

 private:
  // The thread's 8 elements among 32 keys. The product moves each byte's pair into the top byte.
  __device__ __forceinline__ static uint32_t OwnBits(uint32_t keys) {
    return (keys >> Fragment<8>::Column(0) & 0x03030303U) * 0x01041040U >> 24;
  }
};

// Applies a sequence's options to a warp's scores for one tile of keys. Each option is tested once
// for the tile.
template <int kKeys>
class ScoreOptions {
 public:
  using Scores = Fragment<kKeys>;

  // `rows` are for the warp's own 16, which start at `first_row` of the tile.
  __device__ __forceinline__ ScoreOptions(const TileWork& work, const RowOptions* rows,
                                          int first_row, KeyStep step)
      : work_(work), rows_(rows), first_row_(first_row), step_(step) {}

  // It needs no scores yet, so it can overlap their product.
  __device__ __forceinline__ Visible FindVisible() const {
    Visible visible = {kAllElements, kAllElements};
    if (step_.Is(KeyStep::kEdge)) {
      const int row = first_row_ + FreshLane() / 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const KeyRange window = work_.Window(row + 8 * half);
        visible.rows[half] = ElementsBefore(window.end) & ~ElementsBefore(window.begin);
      }
    }
    if (step_.Is(KeyStep::kMaskBits)) {
      uint4 words[2];
      LoadMaskBits(words);
      visible.AddMaskBits(words);
    }
    return visible;
  }

  // Of the thread's two rows. Past the tile's keys, they may be anything.
  __device__ __forceinline__ void LoadMaskBits(uint4 (&words)[2]) const {
    const std::byte* rows[2] = {Options(0).mask_row, Options(1).mask_row};
    const int keys = sequence().kv_len - step_.key;
    if (keys <= 0 || sequence().mask.column_stride == 0) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t all = (LoadIf<uint8_t>(keys > 0, rows[half]) & 1) != 0 ? UINT32_MAX : 0;
        words[half] = {all, all, all, all};
      }
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::byte* row = rows[half] + step_.key / 8;
      if constexpr (kKeys == 128) {
        words[half] = __ldg(reinterpret_cast<const uint4*>(row));
      } else if constexpr (kKeys == 64) {
        const uint2 both = __ldg(reinterpret_cast<const uint2*>(row));
        words[half] = {both.x, both.y, 0, 0};
      } else {
        uint32_t own[4] = {};
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
          own[key / 32] |= uint32_t{LoadIf<uint16_t>(key < keys, row + key / 8)} << key % 32;
        }
        words[half] = {own[0], own[1], own[2], own[3]};
      }
    }
  }

  // Leaves the scores in multiples of work.unit, and accurate enough for a result in kDType.
  template <DType kDType>
  __device__ __forceinline__ void Alter(Scores& scores) const {
    if (step_.Is(KeyStep::kCapped)) Cap<kDType>(scores);
    if (step_.Is(KeyStep::kBiased)) {
      const float unit = work_.UnbiasedUnit();
      scores.ForEach([&](float& score, int, int) { score *= unit; });
      if (sequence().alibi_slopes != nullptr) SubtractAlibi(scores);
      if (step_.Is(KeyStep::kMaskValues)) AddMask(scores);
    }
  }

  // The same where softcap is the only option.
  template <DType kDType>
  __device__ __forceinline__ void Cap(Scores& scores) const {
    const float factor = sequence().scale / sequence().softcap;
    scores.ForEach([&](float& score, int, int) {
      score = kDType == DType::kFloat32 ? tanhf(score * factor) : FastTanh(score * factor);
    });
  }

 private:
  static constexpr uint32_t kAllElements = 0xffffffffU >> (32 - Scores::kPerRow);

  __device__ const AttentionSequence& sequence() const { return work_.sequence; }
  __device__ int32_t Query(int half) const { return work_.Query(first_row_ + Scores::Row(half)); }
  __device__ const RowOptions& Options(int half) const { return rows_[Scores::Row(half)]; }

  __device__ __forceinline__ uint32_t ElementsBefore(int key) const {
    const int column = min(max(key - step_.key, 0), kKeys);
    const int count = column / 8 * 2 + min(max(column % 8 - Scores::Column(0), 0), 2);
    return __funnelshift_lc(0xffffffffU, 0, count);
  }

  __device__ __forceinline__ void SubtractAlibi(Scores& scores) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float slope = Options(half).alibi_slope;
      const auto distance =
          static_cast<float>(step_.key + Scores::Column(0) - sequence().NearestKey(Query(half)));
#pragma unroll
      for (int i = 0; i < Scores::kPerRow; ++i) {
        const int further = i / 2 * 8 + i % 2;
        scores(half, i) -= slope * fabsf(distance + static_cast<float>(further));
      }
    }
  }

  __device__ __forceinline__ void AddMask(Scores& scores) const {
    const Mask& mask = sequence().mask;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowOptions row = Options(half);
      const auto add = [&](int i, float2 values) {
        const auto one = [&](float& score, float value) {
          // Choosing after the product would make ptxas keep a second copy of the scores.
          score = fmaf(row.mask_slope, value, value == -INFINITY ? 0 : score);
        };
        one(scores(half, i), values.x);
        one(scores(half, i + 1), values.y);
      };
      if (mask.column_stride == 0) {
        const float value = LoadOne(mask.dtype, row.mask_row, 0);
#pragma unroll
        for (int i = 0; i < Scores::kPerRow; i += 2) add(i, {value, value});
      } else if (mask.dtype == DType::kFloat32) {
        ReadPairs<float2>(row.mask_row, add);
      } else if constexpr (kKeys % 32 == 0) {
        ReadHalves(row.mask_row, mask.dtype, add);
      } else {
        ReadPairs<uint32_t>(row.mask_row,
                            [&](int i, uint32_t pair) { add(i, UnpackPair(mask.dtype, pair)); });
      }
    }
  }

  // These call `use(i, values)` with the mask's values at the thread's elements i and i + 1.
  template <typename Pair, typename Use>
  __device__ __forceinline__ void ReadPairs(const std::byte* row, Use use) const {
    const int first = step_.key + Scores::Column(0);
    const auto* values = reinterpret_cast<const Pair*>(row) + (first >> 1);
    const int keys = sequence().kv_len - first;
#pragma unroll
    for (int key = 0; key < kKeys; key += 8) {
      use(key / 4, LoadIf<Pair>(key < keys, values + key / 2));
    }
  }

  // A lane reads 8 keys at once, and its quad transposes them.
  template <typename Use>
  __device__ __forceinline__ void ReadHalves(const std::byte* row, DType dtype, Use use) const {
    const int first = step_.key + 4 * Scores::Column(0);
    const auto* values = reinterpret_cast<const uint16_t*>(row) + first;
    const int keys = sequence().kv_len - first;
#pragma unroll
    for (int key = 0; key < kKeys; key += 32) {
      const auto piece = LoadIf<uint4>(key < keys, values + key);
      uint32_t pairs[4] = {piece.x, piece.y, piece.z, piece.w};
      TransposeInQuads(pairs);
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) use(key / 4 + 2 * pair, UnpackPair(dtype, pairs[pair]));
    }
  }

  template <typename T>
  __device__ __forceinline__ static T LoadIf(bool wanted, const void* address) {
    return wanted ? __ldg(static_cast<const T*>(address)) : T{};
  }

  const TileWork& work_;
  const RowOptions* rows_;
  int first_row_;
  KeyStep step_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_SCORE_OPTIONS_CUH_
