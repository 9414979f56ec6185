#ifndef ATTND_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH_

#include <cmath>

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// The softmax of a thread's two rows, taken one tile of keys at a time. Scores come in multiples
// of a positive `unit`, so that scaling them costs nothing.
class OnlineSoftmax {
 public:
  __device__ explicit OnlineSoftmax(float unit) : log2_unit_(unit * kLog2E) {}

  // Turns scores into weights. With `huge`, a score may be as large as a float holds, at the cost
  // of an instruction for each; otherwise it must be under about 1e8.
  template <int kKeys>
  __device__ __forceinline__ void Weigh(Fragment<kKeys>& scores, bool huge) {
    float exponent[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float tile_max = RowMax(scores, half);
      const float old_max = max_[half];
      const bool moves = (tile_max - old_max) * log2_unit_ > kSlack;
      if (moves) max_[half] = tile_max;
      // The product is rounded on its own, so that every tile subtracts the very same number.
      exponent[half] = -__fmul_rn(Base(half), log2_unit_);
      const float drop = huge ? (old_max - tile_max) * log2_unit_
                              : __fmul_rn(old_max, log2_unit_) + exponent[half];
      shrink_[half] = moves ? FastExp2(drop) : 1;
      sum_[half] *= shrink_[half];
    }
    if (huge) {
      scores.ForEach([&](float& score, int half, int /*i*/) { score -= Base(half); });
      exponent[0] = exponent[1] = 0;
    }
    scores.ForEach([&](float& score, int half, int /*i*/) {
      score = FastExp2(fmaf(score, log2_unit_, exponent[half]));
      sum_[half] += score;
    });
  }

  // Brings the weighted sum of earlier tiles to the scale of the latest weights.
  template <int kColumns>
  __device__ __forceinline__ void Rescale(Fragment<kColumns>& sums) const {
    if (__all_sync(kAllLanes, shrink_[0] == 1 && shrink_[1] == 1)) return;
    sums.ForEach([&](float& sum, int half, int /*i*/) { sum *= shrink_[half]; });
  }

  // The score, in units, that has weight 1, and the sum of the row's weights.
  __device__ float max(int half) const { return max_[half]; }
  __device__ float Sum(int half) const { return SumOverLanes<4>(sum_[half]); }

 private:
  // A row keeps its maximum until a score would weigh over 2^kSlack, which float16 still holds.
  // So most tiles have nothing to rescale.
  static constexpr float kSlack = 6;

  template <int kKeys>
  __device__ __forceinline__ static float RowMax(Fragment<kKeys>& scores, int half) {
    float even = scores(half, 0);
    float odd = scores(half, 1);
#pragma unroll
    for (int i = 2; i < scores.kPerRow; i += 2) {
      even = fmaxf(even, scores(half, i));
      odd = fmaxf(odd, scores(half, i + 1));
    }
    return MaxOverLanes<4>(fmaxf(even, odd));
  }

  // While a row has seen no key, subtracting its maximum would give NaN.
  __device__ float Base(int half) const { return max_[half] == -INFINITY ? 0 : max_[half]; }

  float log2_unit_;
  float max_[2] = {-INFINITY, -INFINITY};
  float sum_[2] = {0, 0};
  float shrink_[2] = {1, 1};
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH_
