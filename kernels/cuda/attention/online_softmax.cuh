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
  __device__ explicit OnlineSoftmax(float unit = 1) : log2_unit_(unit * kLog2E) {}

  // Turns scores into weights. If `biased`, they may differ by little though they are huge.
  template <int kKeys>
  __device__ __forceinline__ void Weigh(Fragment<kKeys>& scores, bool biased) {
    FindMax(scores, biased);
    if (biased && __any_sync(kAllLanes, HasHugeMax())) SubtractHugeMax(scores);
    Exponentiate(scores, biased);
  }

  // The three parts of that. Rescale may come between them.
  template <int kKeys>
  __device__ __forceinline__ void FindMax(Fragment<kKeys>& scores, bool biased) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float tile_max = RowMax(scores, half);
      const float old_max = max_[half];
      const bool moves = (tile_max - old_max) * log2_unit_ > kSlack;
      if (moves) max_[half] = tile_max;
      // Times a power of two the maximum is exact, and times the real unit its rounding error could
      // overflow a weight. Scores so coarse cannot tell the two units apart. This needs no branch.
      const bool coarse = !biased && fabsf(__fmul_rn(Base(half), log2_unit_)) > kCoarse;
      unit_[half] =
          coarse ? __uint_as_float(__float_as_uint(log2_unit_) & 0x7F800000U) : log2_unit_;
      const float drop = biased && IsHuge(fmaxf(fabsf(old_max), fabsf(tile_max)))
                             ? (old_max - tile_max) * log2_unit_
                             : __fmul_rn(old_max, unit_[half]) + Exponent(half);
      shrink_[half] = moves ? FastExp2(drop) : 1;
      sum_[half] *= shrink_[half];
    }
  }

  template <int kKeys>
  __device__ __forceinline__ void SubtractHugeMax(Fragment<kKeys>& scores) const {
    const float huge[2] = {IsHuge(Base(0)) ? Base(0) : 0, IsHuge(Base(1)) ? Base(1) : 0};
    scores.ForEach([&](float& score, int half, int /*i*/) { score -= huge[half]; });
  }

  template <int kKeys>
  __device__ __forceinline__ void Exponentiate(Fragment<kKeys>& scores, bool biased) {
    float exponent[2] = {Exponent(0), Exponent(1)};
    if (biased && IsHuge(Base(0))) exponent[0] = 0;
    if (biased && IsHuge(Base(1))) exponent[1] = 0;
    scores.ForEach([&](float& score, int half, int /*i*/) {
      score = FastExp2(fmaf(score, unit_[half], exponent[half]));
      sum_[half] += score;
    });
  }

  // Brings the weighted sum of earlier tiles to the scale of the latest weights.
  template <int kColumns>
  __device__ __forceinline__ void Rescale(Fragment<kColumns>& sums) const {
    if (__all_sync(kAllLanes, shrink_[0] == 1 && shrink_[1] == 1)) return;
    sums.ForEach([&](float& sum, int half, int /*i*/) { sum *= shrink_[half]; });
  }

  // Unless this holds, SubtractHugeMax changes nothing in this thread.
  __device__ bool HasHugeMax() const { return IsHuge(fmaxf(fabsf(Base(0)), fabsf(Base(1)))); }

  // The score, in units, that has weight 1, and the sum of the row's weights.
  __device__ float max(int half) const { return max_[half]; }
  __device__ float Sum(int half) const { return SumOverLanes<4>(sum_[half]); }

 private:
  // A row keeps its maximum until a score would weigh over 2^kSlack, which float16 still holds.
  // So most tiles have nothing to rescale.
  static constexpr float kSlack = 6;
  // Past this, neighbouring floats differ 256-fold in weight.
  static constexpr float kCoarse = 0x1p26F;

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

  // Such a maximum is subtracted before the scaling, at the cost of an instruction for each score.
  __device__ bool IsHuge(float max) const { return fabsf(max) * log2_unit_ > 256; }

  // While a row has seen no key, subtracting its maximum would give NaN.
  __device__ float Base(int half) const { return max_[half] == -INFINITY ? 0 : max_[half]; }
  // The product is rounded on its own, so that every tile subtracts the very same number.
  __device__ float Exponent(int half) const { return -__fmul_rn(Base(half), unit_[half]); }

  float log2_unit_;
  // What each row's latest weights were scaled by.
  float unit_[2] = {0, 0};
  float max_[2] = {-INFINITY, -INFINITY};
  float sum_[2] = {0, 0};
  float shrink_[2] = {1, 1};
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH_
