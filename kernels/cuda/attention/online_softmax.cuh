#ifndef ATTND_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH_

#include <cfloat>
#include <cmath>

#include "kernels/cuda/fragment.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// The softmax of a thread's two rows, taken one tile of keys at a time. Scores come in multiples
// of a positive `unit`, so that scaling them costs nothing.
class OnlineSoftmax {
 public:
  __device__ explicit OnlineSoftmax(float unit = 1) : log2_unit_(unit * kLog2E) {}

  // Turns scores into weights, and brings the weighted sum of earlier tiles to their scale.
  //
  // A maximum seldom moves, so this first weighs the scores without looking for one. If the weights
  // add up to less than any one that would move it, they are right. Otherwise it starts again. The
  // bits are the same either way, so a row's do not depend on the other rows of its warp.
  template <DType kDType, int kKeys, int kColumns>
  __device__ __forceinline__ void Weigh(Fragment<kKeys>& scores,
                                        PackedFragment<kDType, kKeys>& weights,
                                        Fragment<kColumns>& out) {
    bool sure = false;
#pragma unroll 1
    do {
      sure = !settled_;
      if (sure) {
        FindMax(scores);
        Rescale(out);
        settled_ = CanGuess();
        if (!settled_) SubtractHugeMax(scores);
        SetExponents();
      }
    } while (!TryToWeigh<0>(scores, weights, [] {}, sure));
  }

  // That first attempt alone, for a softmax that is settled. If it fails, Weigh must follow.
  // `weights` are in use until `await_weights()` returns. kEarly of the new ones are worked out
  // before that, in registers of their own.
  template <int kEarly, DType kDType, int kKeys>
  __device__ __forceinline__ bool TryToWeigh(const Fragment<kKeys>& scores,
                                             PackedFragment<kDType, kKeys>& weights,
                                             auto await_weights, bool sure = false) {
    Fragment<kKeys> exact;
    float sums[2] = {};
    const auto weigh = [&](int begin, int end) {
#pragma unroll
      for (int i = begin; i < end; ++i) {
        const int half = i / 2 % 2;
        exact.values[i] = Weight(scores.values[i], half);
        sums[half] = i == 2 * half ? exact.values[i] : sums[half] + exact.values[i];
      }
    };
    weigh(0, kEarly);
    const auto too_heavy = [&] {
      return __any_sync(kAllLanes, !sure && fmaxf(sums[0], sums[1]) > kSafeWeight);
    };
    // Without this branch, ptxas would put those off until after the wait.
    if (kEarly > 0 && too_heavy()) [[unlikely]] {
      await_weights();
      return settled_ = false;
    }
    await_weights();
    weigh(kEarly, kKeys / 2);
    weights.Pack(exact);
    if (too_heavy()) [[unlikely]]
      return settled_ = false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  __device__ bool settled() const { return settled_; }

  // For another thread, whose copy gives only `max` and `Sum`.
  __device__ float4 state() const { return {max_[0], max_[1], sum_[0], sum_[1]}; }
  __device__ explicit OnlineSoftmax(float4 state)
      : max_{state.x, state.y}, sum_{state.z, state.w} {}

  // Weigh in parts, in place and with no guess. Rescale may come between them.
  template <int kKeys>
  __device__ __forceinline__ void FindMax(Fragment<kKeys>& scores) {
#pragma unroll
    for (int half = 0; half < 2; ++half) MoveMax(half, RowMax(scores, half));
  }

  template <int kKeys>
  __device__ __forceinline__ void SubtractHugeMax(Fragment<kKeys>& scores) const {
    const float huge[2] = {HugeMax(0), HugeMax(1)};
    scores.ForEach([&](float& score, int half, int /*i*/) { score -= huge[half]; });
  }

  template <DType kDType, int kKeys>
  __device__ __forceinline__ void Exponentiate(Fragment<kKeys>& scores) {
    SetExponents();
    // For float32's accuracy in long rows, a tile is summed on its own first.
    constexpr bool kApart = kDType == DType::kFloat32;
    float sums[2] = {kApart ? 0 : sum_[0], kApart ? 0 : sum_[1]};
    scores.ForEach([&](float& score, int half, int /*i*/) {
      score = Weight(score, half);
      sums[half] += score;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) sum_[half] = kApart ? sum_[half] + sums[half] : sums[half];
  }

  // Brings the weighted sum of earlier tiles to the scale of the latest weights.
  template <int kColumns>
  __device__ __forceinline__ void Rescale(Fragment<kColumns>& sums) const {
    if (__all_sync(kAllLanes, shrink_[0] == 1 && shrink_[1] == 1)) return;
    sums.ForEach([&](float& sum, int half, int /*i*/) { sum *= shrink_[half]; });
  }

  // Unless this holds, SubtractHugeMax changes nothing in this thread.
  __device__ bool HasHugeMax() const { return HugeMax(0) != 0 || HugeMax(1) != 0; }

  // The score, in units, that has weight 1, and the sum of the row's weights.
  __device__ float max(int half) const { return max_[half]; }
  __device__ float Sum(int half) const { return SumOverLanes<4>(sum_[half]); }

 private:
  // A row keeps its maximum until a score would weigh over 2^kSlack, which float16 still holds.
  // So most tiles have nothing to rescale.
  static constexpr int kSlack = 12;
  // Under that, whatever the rounding.
  static constexpr float kSafeWeight = 0.99F * (1 << kSlack);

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

  __device__ __forceinline__ void MoveMax(int half, float tile_max) {
    const float old_max = max_[half];
    const bool moves = (tile_max - old_max) * log2_unit_ > kSlack;
    if (moves) max_[half] = tile_max;
    const float drop = IsHuge(fmaxf(fabsf(old_max), fabsf(tile_max)))
                           ? (old_max - tile_max) * log2_unit_
                           : Scaled(old_max) - Scaled(tile_max);
    shrink_[half] = moves && old_max != -INFINITY ? FastExp2(drop) : 1;
    sum_[half] = __fmul_rn(sum_[half], shrink_[half]);
  }

  // The product is rounded on its own, so that every tile subtracts the very same number.
  __device__ float Scaled(float max) const { return __fmul_rn(max, log2_unit_); }
  __device__ __forceinline__ void SetExponents() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      exponent_[half] = IsHuge(max_[half]) ? 0 : -Scaled(max_[half]);
      if (max_[half] == -INFINITY) exponent_[half] = FLT_MAX;
    }
  }

  // In a row that has seen no key, any score that is not hidden then weighs infinitely much.
  __device__ bool CanGuess() const {
    const auto can = [&](float max) {
      return !IsHuge(max == -INFINITY && log2_unit_ < 1 ? 0 : max);
    };
    const bool first = can(max_[0]);
    const bool second = can(max_[1]);
    return __all_sync(kAllLanes, first && second);
  }

  __device__ float Weight(float score, int half) const {
    return FastExp2(fmaf(score, log2_unit_, exponent_[half]));
  }

  // Scaling such a maximum would round it too coarsely. It is subtracted before the scaling, at the
  // cost of an instruction for each score.
  __device__ bool IsHuge(float max) const { return fabsf(max) * log2_unit_ > 1024; }
  // While a row has seen no key, subtracting its maximum would give NaN.
  __device__ float HugeMax(int half) const {
    return IsHuge(max_[half]) && max_[half] != -INFINITY ? max_[half] : 0;
  }

  float log2_unit_ = 0;
  float max_[2] = {-INFINITY, -INFINITY};
  // Minus the scaled maximum, or 0 if that is huge, or FLT_MAX if there is none.
  float exponent_[2] = {0, 0};
  float sum_[2] = {0, 0};
  float shrink_[2] = {1, 1};
  // CanGuess, as of the latest maximum.
  bool settled_ = false;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_ONLINE_SOFTMAX_CUH_
