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
// they are needed. In the commonest cases, it reads the mask in place of ScoreOptions.
template <DType kDType, int kKeys>
class StagedBias {
 public:
  __device__ static bool Takes(const TileWork& work) {
    const AttentionSequence& sequence = work.sequence;
    return (work.step_flags & (KeyStep::kMaskValues | KeyStep::kCapped)) == KeyStep::kMaskValues &&
           sequence.mask.dtype == kDType && sequence.max_bias == 0 &&
           sequence.alibi_slopes == nullptr;
  }

  __device__ __forceinline__ void Fetch(const AttentionSequence& sequence, const RowOptions* rows,
                                        int first_key) {
    const int lane = FreshLane();
    // All at once, as no read of shared memory moves ahead of a copy.
    const std::byte* own[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) own[i] = rows[4 * i + (lane >> 3)].mask_row;
    const int length = sequence.kv_len;
    int next = 0;
    values_.template Load<kWarpSize>(
        lane, 2 * min(length - first_key, kKeys), [](int /*row*/) { return true; },
        [&](int /*row*/) { return own[next++] + 2 * int64_t{first_key}; });
    EndCopyGroup();
  }

  // The tile may then be fetched again.
  __device__ __forceinline__ void ScaleAndAdd(Fragment<kKeys>& scores, float scale) const {
    PackedFragment<kDType, kKeys> bias;
    AwaitCopies<0>();
    const int lane = FreshLane();
    uint32_t largest = 0;
#pragma unroll
    for (int square = 0; square < kKeys / 16; ++square) {
      uint32_t pairs[4];
      LoadMatrices<false>(pairs, values_.Address(0, 16 * square, lane & 15, lane >> 4));
#pragma unroll
      for (int i = 0; i < 4; ++i) bias.pairs[4 * square + i] = pairs[i];
      largest = __vimax3_u16x2(__vimax3_u16x2(largest, pairs[0], pairs[1]), pairs[2], pairs[3]);
    }
    // Other lanes will fetch over these.
    __syncwarp();
    // A score that -inf hides may be NaN. As an integer, no finite value is as large as -inf.
    constexpr uint32_t kHidden = kDType == DType::kFloat16 ? 0xfc00 : 0xff80;
    if (__any_sync(kAllLanes, max(largest >> 16, largest & 0xffffU) >= kHidden)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if ((bias.pairs[i / 2] >> i % 2 * 16 & 0xffffU) == kHidden) scores.values[i] = 0;
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const float2 pair = UnpackPair(kDType, bias.pairs[i / 2]);
      scores.values[i] = fmaf(scores.values[i], scale, i % 2 == 0 ? pair.x : pair.y);
    }
  }

 private:
  static_assert(kKeys % 64 == 0);

  WarpTile<16, kKeys> values_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_STAGED_BIAS_CUH_
