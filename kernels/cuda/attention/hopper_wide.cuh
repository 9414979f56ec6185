// The scores of the Hopper attention kernel at its largest head size, as in latent attention.
//
// Both warpgroups need all of a tile's scores, and reading Q from shared memory for them is what
// takes the time. So each sums half of the terms, with part of its Q in registers, and they swap.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_HOPPER_WIDE_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_HOPPER_WIDE_CUH_

#include <cstdint>

#include "kernels/cuda/hopper/move_fragment.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace attnd::cuda {

// Of Q's 9 panels, warpgroup g holds 2g and 2g + 1, and reads 4 + 2g, 5 + 2g and half of the last.
template <DType kDType>
class WideQueries {
 public:
  static constexpr int kSize = 576;
  static constexpr int kKeys = 32;
  using Queries = SharedTile<kWarpgroupRows, kSize>;
  using Keys = SharedTile<kKeys, kSize>;

  __device__ __forceinline__ void Load(Queries& q, int group, int first_row) {
    LoadFragment(held_, q, first_row, FreshLane(), group * kHeldTerms);
    // Other lanes will write to these lines.
    __syncwarp();
  }

  __device__ __forceinline__ void StartHalfScores(Fragment<kKeys>& scores, const Queries& q,
                                                  const Keys& k, int group) const {
    const TileDescriptor left(q.pieces[2 * group], Queries::kPanelBytes);
    const TileDescriptor right(k.pieces[2 * group], Keys::kPanelBytes);
    const TileDescriptor last_left(&q.pieces[8][0][4 * group], Queries::kPanelBytes);
    const TileDescriptor last_right(&k.pieces[8][0][4 * group], Keys::kPanelBytes);
    BeginProduct();
#pragma unroll
    for (int term = 0; term < kHeldTerms; term += kTermsPerWgmma) {
      WgmmaTransposed<kDType>(scores.values, &held_.pairs[term / 4], right.At(Keys::OffsetOf(term)),
                              term > 0);
    }
#pragma unroll
    for (int term = 2 * kHeldTerms; term < 3 * kHeldTerms; term += kTermsPerWgmma) {
      WgmmaTransposed<kDType>(scores.values, left.At(Queries::OffsetOf(term)),
                              right.At(Keys::OffsetOf(term)), true);
    }
#pragma unroll
    for (int term = 0; term < kPanelColumns / 2; term += kTermsPerWgmma) {
      WgmmaTransposed<kDType>(scores.values, last_left.At(2 * term), last_right.At(2 * term), true);
    }
    CommitProduct();
  }

  // Adds the other warpgroup's half. The swap goes through the lines that the two warps hold, and
  // `turn` alternates between their two panels, so that one barrier is enough.
  __device__ __forceinline__ static void AddOtherHalf(Fragment<kKeys>& scores, Queries& q,
                                                      int group, int first_row, uint32_t turn,
                                                      int barrier) {
    const auto lines = [&](int of) {
      return reinterpret_cast<float4*>(q.pieces[2 * of + turn][first_row]) + Lane();
    };
    float* own = scores.values;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      lines(group)[i * kWarpSize] = {own[4 * i], own[4 * i + 1], own[4 * i + 2], own[4 * i + 3]};
    }
    SyncNamed(barrier, 2 * kWarpSize);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 other = lines(1 - group)[i * kWarpSize];
      own[4 * i] += other.x;
      own[4 * i + 1] += other.y;
      own[4 * i + 2] += other.z;
      own[4 * i + 3] += other.w;
    }
  }

 private:
  static constexpr int kHeldTerms = 2 * kPanelColumns;

  PackedFragment<kDType, kHeldTerms> held_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_HOPPER_WIDE_CUH_
