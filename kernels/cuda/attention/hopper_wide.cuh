// The math of the Hopper attention kernel at its largest head size, as in latent attention.
//
// A thread has registers for half of its rows' output, or for most of their queries, but not for
// both. So three warpgroups have the same 64 rows. The first finds and weighs the scores. The
// others each add up half of the values' columns, while it weighs the next step's.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_HOPPER_WIDE_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_HOPPER_WIDE_CUH_

#include <cstdint>

#include "kernels/cuda/attention/hopper_group.cuh"

namespace attnd::cuda {

// What the first warpgroup hands to the others: each step's weights, and after a tile's last, the
// state of its softmax. It writes one slot while they read the other.
template <typename Group>
class HandOver {
 public:
  __device__ explicit HandOver(const Group& group) : block_(group.block()) {}

  // By all three warpgroups. It ends the writing of one slot, and the reading of the other.
  __device__ __forceinline__ void Swap() {
    SyncNamed(Group::kTurnBarrier, 3 * kWarpgroupSize);
    slot_ ^= 1;
  }

  // `shrink` brings the sums of earlier steps to the scale of these weights.
  __device__ __forceinline__ void Write(const Group::Weights& weights, float2 shrink) {
    StoreFragment(weights, block_.weights, Thread() / kWarpSize * 16, Column(slot_));
    if (Thread() % 4 == 0) block_.shrink[slot_][Thread() / 4] = shrink;
    // Without this, ptxas would take the warp for diverged from here on.
    __syncwarp();
  }
  __device__ float2 shrink() const { return block_.shrink[slot_ ^ 1][Thread() / 4]; }
  __device__ TileDescriptor weights() const {
    return {&block_.weights.Piece(0, Column(slot_ ^ 1)), block_.weights.kPanelBytes};
  }

  __device__ void Write(const OnlineSoftmax& softmax) { State(slot_) = softmax.state(); }
  __device__ OnlineSoftmax softmax() const { return OnlineSoftmax(State(slot_ ^ 1)); }

 private:
  __device__ static unsigned Thread() { return threadIdx.x % kWarpgroupSize; }
  __device__ static unsigned Column(unsigned slot) { return slot % 2 * Group::kKeys; }
  __device__ float4& State(unsigned slot) const {
    uint4& piece = block_.weights.Piece(Thread() / 2, Column(slot) + Thread() % 2 * 8);
    return reinterpret_cast<float4&>(piece);
  }

  Group::Block& block_;
  // The one being written.
  unsigned slot_ = 0;
};

// The first warpgroup's part of a tile.
template <DType kDType, TileSizes kSizes>
class WeighWide {
 public:
  using Group = MathGroup<kDType, kSizes>;

  __device__ WeighWide(Group& group, HandOver<Group>& hand_over)
      : group_(group), hand_over_(hand_over) {}

  __device__ __forceinline__ void Run() {
    const TileWork& work = group_.work();
    group_.AwaitQueries();
    LoadFragment(held_, group_.queries(), group_.FirstRow(), FreshLane());
    group_.FindRowOptions();
    softmax_ = OnlineSoftmax(work.unit);
    for (KeyStep step = FindScores<false>();; step = TakeQuickSteps()) {
      if (!step.plain()) {
        const ScoreOptions<kKeys> options = group_.Options(work, step);
        options.template Alter<kDType>(scores_);
        if (step.hides()) options.FindVisible().Hide(scores_);
      }
      // It stands in for the sums, and so becomes their factors.
      Fragment<8> shrink = {{1, 1, 1, 1}};
      softmax_.Weigh(scores_, weights_, shrink);
      hand_over_.Write(weights_, {shrink(0, 0), shrink(1, 0)});
      if (step.Is(KeyStep::kLast)) break;
    }
    hand_over_.Swap();
    group_.ReleaseQueries();
    group_.SkipValues();
    hand_over_.Write(softmax_);
    hand_over_.Swap();
    group_.ReleaseWork(group_.EndTile());
  }

 private:
  static constexpr int kKeys = kSizes.keys;
  // Reading Q from shared memory takes longer than multiplying it, so registers hold what they can.
  static constexpr int kHeldTerms = 7 * kPanelColumns;
  // Weights passed on at this term of the next scores are multiplied just as those are done. Any
  // sooner would hold the scores up, and leave the tensor cores idle during their softmax.
  static constexpr int kPassingTerm = 352;

  // The main loop. It returns the first step that needs more than it does, with its scores ready.
  __device__ __forceinline__ KeyStep TakeQuickSteps() {
    while (true) {
      const KeyStep step = FindScores<true>();
      if (step.flags != 0 || !softmax_.settled()) [[unlikely]]
        return step;
      const bool weighed = softmax_.template TryToWeigh<0>(scores_, weights_, [] {});
      // Before the branch, where finding the addresses fills the time between the exponentials.
      hand_over_.Write(weights_, {1, 1});
      if (!weighed) return step;
    }
  }

  // With kPassesWeights, those of the step before go to the other warpgroups meanwhile.
  template <bool kPassesWeights>
  __device__ __forceinline__ KeyStep FindScores() {
    const KeyStep listed = group_.AwaitKeys();
    const auto pass_weights = [&](int term) {
      if (kPassesWeights && term == kPassingTerm) hand_over_.Swap();
    };
    StartProductTransposed<kHeldTerms>(scores_, held_, group_.queries(), 0, group_.keys(),
                                       pass_weights);
    const KeyStep step = Uniform(listed);
    if (kPassesWeights) group_.SkipValues();
    AwaitProduct<0>(scores_);
    group_.ReleaseKeys(/*skips_values=*/true);
    return step;
  }

  Group& group_;
  HandOver<Group>& hand_over_;
  PackedFragment<kDType, kHeldTerms> held_;
  Fragment<kKeys> scores_;
  OnlineSoftmax softmax_;
  Group::Weights weights_;
};

// The part of each of the others.
template <typename Group>
__device__ __forceinline__ void AddWideValues(Group& group, HandOver<Group>& hand_over) {
  group.AwaitQueries();
  group.ReleaseQueries();
  typename Group::Out out = {};
  for (bool last = false; !last;) {
    const KeyStep step = Uniform(group.AwaitKeys());
    group.ReleaseKeys();
    last = step.Is(KeyStep::kLast);
    hand_over.Swap();
    if (step.Is(KeyStep::kPadded)) [[unlikely]]
      group.ZeroPadding(group.work(), step.key);
    const float2 shrink = hand_over.shrink();
    // Here, and not in the warps that wrote, as they would have to wait for it.
    FenceSharedWrites();
    if (__any_sync(kAllLanes, shrink.x != 1 || shrink.y != 1)) [[unlikely]]
      out.ForEach([&](float& sum, int half, int /*i*/) { sum *= half == 0 ? shrink.x : shrink.y; });
    group.StartValues(hand_over.weights(), out);
    group.AwaitValues(out);
  }
  hand_over.Swap();
  group.Store(group.EndTile(), hand_over.softmax(), out);
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_HOPPER_WIDE_CUH_
