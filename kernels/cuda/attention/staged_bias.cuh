#ifndef ATTND_KERNELS_CUDA_ATTENTION_STAGED_BIAS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_STAGED_BIAS_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/fragment.cuh"

namespace attnd::cuda {

// A warp's rows of an additive mask for one tile of keys, fetched into shared memory a step before
// they are needed. It stands in for ScoreOptions::Alter in the commonest case.
template <DType kDType, int kKeys>
class StagedBias {
 public:
  __device__ static bool Takes(const AttentionSequence& sequence) {
    return sequence.mask.dtype == kDType && sequence.mask.column_stride != 0 &&
           sequence.max_bias == 0 && sequence.softcap == 0 && sequence.alibi_slopes == nullptr;
  }

  __device__ __forceinline__ void Fetch(const AttentionSequence& sequence, const RowOptions* rows,
                                        int first_key) {
    // All at once, as no read of shared memory moves ahead of a copy.
    const std::byte* own[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) own[i] = rows[4 * i + Lane() / 8].mask_row;
    const std::byte* further = rows[Lane() / 2].mask_row;
    const int length = sequence.kv_len;
    int next = 0;
    tile_.template Load<kWarpSize>(
        Lane(), 2 * min(length - first_key, kKeys), [](int /*row*/) { return true; },
        [&](int /*row*/) { return own[next++] + 2 * int64_t{first_key}; });
    EndCopyGroup();
    // A step is too short for a read from device memory.
    const int ahead = first_key + kPrefetchedKeys + Lane() % 2 * 64;
    if (Lane() % 2 * 64 < kKeys && ahead < length) PrefetchToL2(further + 2 * int64_t{ahead});
  }

  __device__ __forceinline__ void ScaleAndAdd(Fragment<kKeys>& scores, float scale) const {
    AwaitCopies<0>();
    uint32_t squares[kKeys / 16][4];
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      uint32_t (&pairs)[4] = squares[i];
      tile_.ReadSquare(pairs, 0, 16 * i);
      largest = __vimax3_u16x2(__vimax3_u16x2(largest, pairs[0], pairs[1]), pairs[2], pairs[3]);
    }
    const auto for_each = [&](auto function) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        const float2 pair = UnpackPair(kDType, squares[i / 8][i / 2 % 4]);
        function(scores.values[i], i % 2 == 0 ? pair.x : pair.y);
      }
    };
    // Read as an integer, no finite value is as large as -inf.
    constexpr uint32_t kHidden = kDType == DType::kFloat16 ? 0xfc00 : 0xff80;
    if (__any_sync(kAllLanes, max(largest >> 16, largest & 0xffffU) >= kHidden)) {
      for_each([&](float& score, float bias) {
        score = fmaf(bias == -INFINITY ? 0 : score, scale, bias);
      });
    } else {
      for_each([&](float& score, float bias) { score = fmaf(score, scale, bias); });
    }
  }

 private:
  static constexpr int kPrefetchedKeys = 256;

  WarpTile<16, kKeys> tile_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_STAGED_BIAS_CUH_
