// The math of the Hopper attention kernel at its largest head size, as in latent attention.
//
// A thread has registers for only half of its rows' output. So both warpgroups have the same 64
// rows, and half of the columns each. They weigh alternate tiles of keys, and each hands its
// weights and the state of the softmax to the other. Both then add up every tile's values.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_HOPPER_WIDE_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_HOPPER_WIDE_CUH_

#include <cstdint>

#include "kernels/cuda/attention/hopper_group.cuh"

namespace attnd::cuda {

template <DType kDType, TileSizes kSizes>
class AttendWide {
 public:
  using Group = MathGroup<kDType, kSizes>;

  // `hand_overs` counts them, from tile to tile.
  __device__ AttendWide(Group& group, uint32_t& hand_overs)
      : group_(group), hand_overs_(hand_overs) {}

  // One tile.
  __device__ __forceinline__ void Run() {
    const TileWork& work = group_.work();
    group_.AwaitQueries();
    LoadFragment(held_, group_.queries(), group_.FirstRow(), FreshLane());
    group_.FindRowOptions();
    softmax_ = OnlineSoftmax(work.unit);
    out_ = {};
    // Both have then read the lines that the weights go through.
    SyncNamed(Group::kTurnBarrier, 2 * kWarpgroupSize);

    // The PV of this warpgroup's last step runs while it looks at the next step.
    bool adding = false;
    const auto await_own_values = [&] {
      AwaitProduct<0>(out_);
      if (adding) group_.ReleaseValues();
    };
    for (bool follows = group_.index() == 1;; follows = adding = true) {
      KeyStep theirs = {};
      if (follows) {
        theirs = Uniform(group_.AwaitKeys());
        group_.ReleaseKeys();
        if (theirs.Is(KeyStep::kLast)) {
          await_own_values();
          Receive(work, theirs);
          break;
        }
      }
      await_own_values();
      const KeyStep own = FindScores(work);
      bool weighed = false;
      if (follows) {
        Receive(work, theirs);
        group_.StartValues(weights_, out_);
        const auto await_values = [&] { group_.AwaitValues(out_); };
        if (softmax_.settled()) {
          weighed = softmax_.template TryToWeigh<kKeys / 2>(scores_, weights_, await_values);
        } else {
          await_values();
        }
      }
      if (!weighed) softmax_.Weigh(scores_, weights_, out_);
      Send();
      if (own.Is(KeyStep::kPadded)) [[unlikely]]
        group_.ZeroPadding(work, own.key);
      if (own.Is(KeyStep::kLast)) break;
      group_.StartValues(weights_, out_);
    }
    // TMA will write where the weights were.
    FenceSharedWrites();
    group_.ReleaseQueries();
    group_.StartValues(weights_, out_);
    group_.Store(group_.EndTile(), softmax_, out_);
  }

 private:
  static constexpr int kKeys = kSizes.keys;
  // Reading Q from shared memory takes longer than multiplying it, so registers hold what they can.
  static constexpr int kHeldTerms = 2 * kPanelColumns;
  static_assert(kKeys == 32);

  __device__ __forceinline__ KeyStep FindScores(const TileWork& work) {
    const KeyStep listed = group_.AwaitKeys();
    const auto& q = group_.queries();
    const auto& k = group_.keys();
    const TileDescriptor left(q.pieces, q.kPanelBytes);
    const TileDescriptor right(k.pieces, k.kPanelBytes);
    BeginProduct();
#pragma unroll
    for (int term = 0; term < kHeldTerms; term += kTermsPerWgmma) {
      WgmmaTransposed<kDType>(scores_.values, &held_.pairs[term / 4], right.At(k.OffsetOf(term)),
                              term > 0);
    }
#pragma unroll
    for (int term = kHeldTerms; term < kSizes.key_size; term += kTermsPerWgmma) {
      WgmmaTransposed<kDType>(scores_.values, left.At(q.OffsetOf(term)), right.At(k.OffsetOf(term)),
                              true);
    }
    CommitProduct();
    const KeyStep step = Uniform(listed);
    AwaitProduct<0>(scores_);
    group_.ReleaseKeys();
    if (!step.plain()) [[unlikely]] {
      const ScoreOptions<kKeys> options = group_.Options(work, step);
      options.template Alter<kDType>(scores_);
      if (step.hides()) options.FindVisible().Hide(scores_);
    }
    return step;
  }

  // A warp hands over to the one with the same rows, through the lines of Q that both hold.
  __device__ uint4* Lines(unsigned thread) const {
    return group_.queries().pieces[0][thread / kWarpSize % 4 * 16] + thread % kWarpSize;
  }
  __device__ Barrier& HandedOver(unsigned thread) const {
    return group_.block().handed_over[thread / kWarpSize % 4];
  }

  __device__ __forceinline__ void Send() {
    const unsigned thread = FreshThread();
    uint4* lines = Lines(thread);
    const uint32_t* pairs = weights_.pairs;
    lines[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    lines[kWarpSize] = {pairs[4], pairs[5], pairs[6], pairs[7]};
    reinterpret_cast<float4&>(lines[2 * kWarpSize]) = softmax_.state();
    HandedOver(thread).Arrive();
    ++hand_overs_;
  }

  __device__ __forceinline__ void Receive(const TileWork& work, KeyStep step) {
    const unsigned thread = FreshThread();
    const uint4* lines = Lines(thread);
    HandedOver(thread).Wait(hand_overs_++ % 2);
    const float4 state = reinterpret_cast<const float4&>(lines[2 * kWarpSize]);
    const uint4 low = lines[0];
    const uint4 high = lines[kWarpSize];
    weights_ =
        PackedFragment<kDType, kKeys>{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    softmax_.Adopt(state, out_);
    if (step.Is(KeyStep::kPadded)) [[unlikely]]
      group_.ZeroPadding(work, step.key);
  }

  Group& group_;
  uint32_t& hand_overs_;
  PackedFragment<kDType, kHeldTerms> held_;
  Fragment<kKeys> scores_;
  OnlineSoftmax softmax_;
  Group::Weights weights_;
  Group::Out out_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_HOPPER_WIDE_CUH_
