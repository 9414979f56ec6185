#ifndef ATTND_KERNELS_CUDA_ATTENTION_SCORE_OPTIONS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_SCORE_OPTIONS_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// Applies a sequence's options to a warp's scores for one tile of keys. Each option is tested once
// for the tile. A hidden score is replaced, never added to, so a NaN in its key goes no further.
template <int kKeys>
class ScoreOptions {
 public:
  using Scores = Fragment<kKeys>;

  // `rows` are for the warp's own 16, which start at `first_row` of the tile.
  __device__ __forceinline__ ScoreOptions(const TileWork& work, const RowOptions* rows,
                                          int first_row, KeyStep step)
      : work_(work), rows_(rows), first_row_(first_row), step_(step) {}

  // Comes before Hide. It needs no scores yet, so its loads can overlap their product.
  __device__ __forceinline__ void FindVisible() {
    if (step_.Is(KeyStep::kEdge)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const KeyRange window = work_.Window(first_row_ + Scores::Row(half));
        visible_[half] = ElementsBefore(window.end) & ~ElementsBefore(window.begin);
      }
    }
    if (step_.Is(KeyStep::kMaskBits)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) visible_[half] &= MaskBits(Options(half).mask_row);
    }
  }

  // After FindVisible, for a row of a bool mask that the caller has read.
  template <int kWords>
  __device__ __forceinline__ void AddMaskBits(int half, const uint32_t (&words)[kWords]) {
    uint32_t bits = 0;
#pragma unroll
    for (int word = 0; word < kWords; ++word) bits |= OwnBits(words[word]) << 8 * word;
    visible_[half] &= bits;
  }

  // Leaves the scores in multiples of work.unit, and accurate enough for a result in kDType.
  template <DType kDType>
  __device__ __forceinline__ void Alter(Scores& scores) const {
    if (step_.Is(KeyStep::kCapped)) {
      const float factor = sequence().scale / sequence().softcap;
      scores.ForEach([&](float& score, int, int) {
        score = kDType == DType::kFloat32 ? tanhf(score * factor) : FastTanh(score * factor);
      });
    }
    if (step_.Is(KeyStep::kBiased)) {
      const float unit = work_.UnbiasedUnit();
      scores.ForEach([&](float& score, int, int) { score *= unit; });
      if (sequence().alibi_slopes != nullptr) SubtractAlibi(scores);
      if (step_.Is(KeyStep::kMaskValues)) AddMask(scores);
    }
  }

  __device__ __forceinline__ void Hide(Scores& scores) const {
    if (!step_.Is(KeyStep::kEdge | KeyStep::kMaskBits | KeyStep::kStagedBits)) return;
    scores.ForEach([&](float& score, int half, int i) {
      if ((visible_[half] & 1U << i) == 0) score = -INFINITY;
    });
  }

 private:
  // Sets of a thread's elements in one row are bits of a word.
  static_assert(Scores::kPerRow <= 32);
  static constexpr uint32_t kAllElements = 0xffffffffU >> (32 - Scores::kPerRow);

  __device__ const AttentionSequence& sequence() const { return work_.sequence; }
  __device__ int32_t Query(int half) const { return work_.Query(first_row_ + Scores::Row(half)); }
  __device__ const RowOptions& Options(int half) const { return rows_[Scores::Row(half)]; }

  __device__ __forceinline__ uint32_t ElementsBefore(int key) const {
    const int column = min(max(key - step_.key, 0), kKeys);
    const int count = column / 8 * 2 + min(max(column % 8 - Scores::Column(0), 0), 2);
    return __funnelshift_lc(0xffffffffU, 0, count);
  }

  // The thread's 8 elements among 32 keys. The product moves each byte's pair into the top byte.
  __device__ __forceinline__ static uint32_t OwnBits(uint32_t keys) {
    return (keys >> Scores::Column(0) & 0x03030303U) * 0x01041040U >> 24;
  }

  __device__ __forceinline__ uint32_t MaskBits(const std::byte* row) const {
    const int keys = sequence().kv_len - step_.key;
    if (keys <= 0) return 0;
    if (sequence().mask.column_stride == 0) {
      return (static_cast<uint32_t>(*row) & 1) != 0 ? kAllElements : 0;
    }
    row += step_.key / 8;
    if constexpr (kKeys == 128) {
      const uint4 words = __ldg(reinterpret_cast<const uint4*>(row));
      return OwnBits(words.x) | OwnBits(words.y) << 8 | OwnBits(words.z) << 16 |
             OwnBits(words.w) << 24;
    } else if constexpr (kKeys == 64) {
      const uint2 words = __ldg(reinterpret_cast<const uint2*>(row));
      return OwnBits(words.x) | OwnBits(words.y) << 8;
    } else {
      uint32_t bits = 0;
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        bits |= OwnBits(LoadIf<uint16_t>(key < keys, row + key / 8)) << key / 4;
      }
      return bits;
    }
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
        ReadFloats(row.mask_row, add);
      } else {
        ReadHalves(row.mask_row, mask.dtype, add);
      }
    }
  }

  // These call `use(i, values)` with the mask's values at the thread's elements i and i + 1.
  template <typename Use>
  __device__ __forceinline__ void ReadFloats(const std::byte* row, Use use) const {
    const int first = step_.key + Scores::Column(0);
    const auto* values = reinterpret_cast<const float*>(row) + first;
    const int keys = sequence().kv_len - first;
#pragma unroll
    for (int key = 0; key < kKeys; key += 8) {
      use(key / 4, LoadIf<float2>(key < keys, values + key));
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
      for (int pair = 0; pair < 4; ++pair) {
        if (key + 8 * pair < kKeys) use(key / 4 + 2 * pair, UnpackPair(dtype, pairs[pair]));
      }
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
  uint32_t visible_[2] = {kAllElements, kAllElements};
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_SCORE_OPTIONS_CUH_
