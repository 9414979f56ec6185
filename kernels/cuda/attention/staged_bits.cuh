#ifndef ATTND_KERNELS_CUDA_ATTENTION_STAGED_BITS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_STAGED_BITS_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// A warp's rows of a bool mask for one tile of keys, which come to shared memory with those keys.
// Where nothing else alters the scores, it reads the mask in place of ScoreOptions.
class StagedBits {
 public:
  static constexpr int kKeys = 128;

  __device__ static bool Takes(const TileWork& work) {
    return (work.step_flags & ~KeyStep::kPadded) == KeyStep::kMaskBits &&
           work.first_key < work.sequence.kv_len;
  }

  // One warp starts copying all kRows rows of a tile, to `bits_of(warp)` for each warp's.
  template <int kRows>
  __device__ __forceinline__ static void Fetch(const TileWork& work, unsigned key, auto bits_of) {
    const unsigned lane = FreshLane();
    // All at once, as no read of shared memory moves ahead of a copy.
    const std::byte* own[kRows / kWarpSize];
#pragma unroll
    for (int i = 0; i < kRows / kWarpSize; ++i)
      own[i] = work.MaskRow(static_cast<int>(i * kWarpSize + lane));
#pragma unroll
    for (int i = 0; i < kRows / kWarpSize; ++i) {
      StartCopy<16>(SharedAddress(&bits_of(2 * i + lane / 16)->rows_[lane % 16]), own[i] + key / 8,
                    true);
    }
  }

  __device__ __forceinline__ void AddTo(Visible& visible) const {
    const uint4* own = &rows_[static_cast<unsigned>(FreshLane()) / 4];
    visible.AddMaskBits({own[0], own[8]});
  }

 private:
  uint4 rows_[16];
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_STAGED_BITS_CUH_
