#ifndef ATTND_KERNELS_CUDA_ATTENTION_STAGED_MASK_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_STAGED_MASK_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/fragment.cuh"

namespace attnd::cuda {

// A warp's rows of a mask for one tile of keys, fetched into shared memory a step before they are
// needed. In the commonest cases, it reads the mask in place of ScoreOptions.
template <DType kDType, int kKeys>
class StagedMask {
 public:
  // Changes a tile's step flags to say so.
  __device__ static void Claim(TileWork& work) {
    const AttentionSequence& sequence = work.sequence;
    if (sequence.mask.column_stride == 0) return;
    if (sequence.mask.IsBool()) work.step_flags ^= KeyStep::kMaskBits | KeyStep::kStagedBits;
    if (sequence.mask.dtype == kDType && sequence.max_bias == 0 && sequence.softcap == 0 &&
        sequence.alibi_slopes == nullptr) {
      work.step_flags ^= KeyStep::kMaskValues | KeyStep::kStagedValues;
    }
  }

  __device__ __forceinline__ void FetchBits(const AttentionSequence& sequence,
                                            const RowOptions* rows, int first_key) {
    const int lane = FreshLane();
    const std::byte* row = rows[lane >> 1].mask_row + first_key / 8;
    const int keys = sequence.kv_len - first_key;
#pragma unroll
    for (int first = 0; first < kKeys / 32; first += 2) {
      const int word = first + (lane & 1);
      StartCopy<4>(SharedAddress(&rows_.bits[lane >> 1][word]), row + 4 * word, 32 * word < keys);
    }
    EndCopyGroup();
  }

  __device__ __forceinline__ void HideIn(ScoreOptions<kKeys>& options) const {
    AwaitCopies<0>();
#pragma unroll
    for (int half = 0; half < 2; ++half)
      options.AddMaskBits(half, rows_.bits[Fragment<kKeys>::Row(half)]);
  }

  __device__ __forceinline__ void FetchValues(const AttentionSequence& sequence,
                                              const RowOptions* rows, int first_key) {
    const int lane = FreshLane();
    // All at once, as no read of shared memory moves ahead of a copy.
    const std::byte* own[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) own[i] = rows[4 * i + (lane >> 3)].mask_row;
    const std::byte* further = rows[lane >> 1].mask_row;
    const int length = sequence.kv_len;
    int next = 0;
    rows_.values.template Load<kWarpSize>(
        lane, 2 * min(length - first_key, kKeys), [](int /*row*/) { return true; },
        [&](int /*row*/) { return own[next++] + 2 * int64_t{first_key}; });
    EndCopyGroup();
    // A step is too short for a read from device memory.
    const int ahead = first_key + kPrefetchedKeys + (lane & 1) * 64;
    if ((lane & 1) * 64 < kKeys && ahead < length) PrefetchToL2(further + 2 * int64_t{ahead});
  }

  __device__ __forceinline__ void ScaleAndAdd(Fragment<kKeys>& scores, float scale) const {
    AwaitCopies<0>();
    const int lane = FreshLane();
    uint32_t squares[kKeys / 16][4];
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      uint32_t (&pairs)[4] = squares[i];
      LoadMatrices<false>(pairs, rows_.values.Address(0, 16 * i, lane & 15, lane >> 4));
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

  static_assert(kKeys % 64 == 0);

  union {
    WarpTile<16, kKeys> values;
    uint32_t bits[16][kKeys / 32];
  } rows_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_STAGED_MASK_CUH_
