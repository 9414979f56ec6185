// The math of the Hopper attention kernel up to head size 256. Each warpgroup has 64 rows:
// S = QK^T, P = online softmax of S, O += PV.
//
// The warpgroups take turns at the tensor cores, so one's softmax runs beside the others' products.
// A turn is the next S and the last PV, even where the two belong to different tiles.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_HOPPER_TURNS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_HOPPER_TURNS_CUH_

#include <cstdint>

#include "kernels/cuda/attention/hopper_group.cuh"

namespace attnd::cuda {

template <DType kDType, TileSizes kSizes>
class AttendInTurns {
 public:
  using Group = MathGroup<kDType, kSizes>;

  __device__ explicit AttendInTurns(Group& group) : group_(group) {}

  // Goes on from tile to tile while they have rows for this warpgroup.
  __device__ __forceinline__ void Run() {
    KeyStep step = BeginTile<false>();
    while (true) {
      const TileWork& work = group_.work();
      softmax_ = OnlineSoftmax(work.unit);
      out_ = {};
      do {
        if (!step.plain()) ApplyOptions(work, step);
        softmax_.Weigh(scores_, weights_, out_);
        if (step.Is(KeyStep::kPadded)) [[unlikely]]
          group_.ZeroPadding(work, step.key);
        if (step.Is(KeyStep::kLast)) break;
        step = TakeQuickSteps(work);
      } while (!step.Is(KeyStep::kNone));

      const uint32_t ended = group_.EndTile();
      const bool more = group_.HasRows(group_.AwaitWork());
      if (more) {
        step = BeginTile<true>();
      } else {
        group_.StartValues(weights_, out_);
      }
      group_.Store(ended, softmax_, out_);
      if (!more) return;
    }
  }

 private:
  using Block = Group::Block;
  static constexpr int kKeys = Block::kKeys;
  // The weights that are worked out beside the warpgroup's own PV: as many as it has registers for.
  static constexpr int kEarly = Block::kHoldsQueries && kSizes.key_size <= 128 ? kKeys * 5 / 32 : 0;
  // The flags of steps that only hide keys, and of those with a staged bias.
  static constexpr uint32_t kHides =
      KeyStep::kEdge | (Block::kStagesBits ? KeyStep::kStagedBits : 0);
  static constexpr uint32_t kBias =
      KeyStep::kStagedValues | KeyStep::kBiased | KeyStep::kFetchesNext;

  // The main loop, in which a softmax also overlaps the warpgroup's own PV. It returns the first
  // step that needs more than it does, with its scores ready, or kNone after the last.
  //
  // A warp runs alone here, and waits out every branch. But what stands in one branch with the
  // exponentials is nearly free, as it fills the time between them.
  __device__ __forceinline__ KeyStep TakeQuickSteps(const TileWork& work) {
    const auto await_values = [&] { group_.AwaitValues(out_); };
    while (true) {
      const KeyStep step = Multiply<true>([] {});
      const uint32_t flags = softmax_.settled() ? step.flags & ~KeyStep::kLast : KeyStep::kNone;
      if (flags != 0) [[unlikely]] {
        if (kEarly > 0 && (flags & ~kHides) == 0) {
          Fragment<kKeys> seen = scores_;
          visible_.Hide(seen);
          if (!softmax_.template TryToWeigh<kEarly>(seen, weights_, await_values)) return step;
          if (step.Is(KeyStep::kLast)) return {0, KeyStep::kNone};
          continue;
        }
        if (Block::kStagesBias && (flags | KeyStep::kFetchesNext) == kBias) {
          await_values();
          AddStagedBias(work, step);
          if (!softmax_.template TryToWeigh<0>(scores_, weights_, [] {}))
            return {step.key, step.flags & KeyStep::kLast};
          if (step.Is(KeyStep::kLast)) return {0, KeyStep::kNone};
          continue;
        }
        if (kEarly == 0 && (flags & ~kHides) == 0) {
          visible_.Hide(scores_);
        } else if (IsStagedBias(work, flags)) {
          OnlyScale(work, step);
        } else if (flags == KeyStep::kCapped) {
          group_.Options(work, step).template Cap<kDType>(scores_);
        } else {
          await_values();
          return step;
        }
      }
      if (!softmax_.template TryToWeigh<kEarly>(scores_, weights_, await_values))
        return {step.key, step.flags & KeyStep::kLast};
      if (step.Is(KeyStep::kLast)) return {0, KeyStep::kNone};
    }
  }

  // A tile's first turn.
  template <bool kAddsValues>
  __device__ __forceinline__ KeyStep BeginTile() {
    group_.AwaitQueries();
    if constexpr (Block::kHoldsQueries)
      LoadFragment(queries_, group_.queries(), group_.FirstRow(), FreshLane());
    const KeyStep step = Multiply<kAddsValues>([&] {
      if ((group_.FindRowOptions() & KeyStep::kStagedValues) != 0)
        FetchBias(group_.work(), group_.work().first_key);
    });
    // Only once a product has used them. An arrival does not wait for an ldmatrix that is under
    // way.
    if constexpr (Block::kHoldsQueries) group_.ReleaseQueries();
    return step;
  }

  // One turn: the next tile of keys' scores, and with kAddsValues, the values of the one before.
  // It returns once the scores are there. The second product cannot start until the first is nearly
  // done, which leaves time for `meanwhile()`, and to find what is visible.
  template <bool kAddsValues>
  __device__ __forceinline__ KeyStep Multiply(auto meanwhile) {
    const KeyStep listed = group_.AwaitKeys();
    group_.TakeTurn();
    StartProductTransposed<Block::kHoldsQueries ? kSizes.key_size : 0>(
        scores_, queries_, group_.queries(), FirstRowOfGroup(), group_.keys(), [](int) {});
    const KeyStep step = Uniform(listed);
    if constexpr (!kAddsValues) group_.PassTurn();
    meanwhile();
    FindVisible(step);
    if constexpr (kAddsValues) {
      group_.StartValues(weights_, out_);
      group_.PassTurn();
    }
    AwaitProduct<kAddsValues ? 1 : 0>(scores_);
    group_.ReleaseKeys();
    if (!Block::kHoldsQueries && step.Is(KeyStep::kLast)) group_.ReleaseQueries();
    return step;
  }

  __device__ int FirstRowOfGroup() const {
    if (Block::kHoldsQueries) return 0;
    // A constant would have ptxas keep a descriptor in registers for each 16 of Q's columns.
    if (kSizes.key_size > 128) return group_.Warp() / 4 * kWarpgroupRows;
    return Block::kRowGroups == 1 ? 0 : group_.index() * kWarpgroupRows;
  }

  // As far as kHides goes.
  __device__ __forceinline__ void FindVisible(KeyStep step) {
    visible_ = {UINT32_MAX, UINT32_MAX};
    if (!step.Is(kHides)) return;
    if (step.Is(KeyStep::kEdge))
      visible_ = group_.Options(group_.work(), {step.key, KeyStep::kEdge}).FindVisible();
    if constexpr (Block::kStagesBits) {
      if (!step.Is(KeyStep::kStagedBits)) return;
      group_.block().masks[group_.Warp()].bits[group_.key_stage()].AddTo(visible_);
    }
  }

  __device__ __forceinline__ void ApplyOptions(const TileWork& work, KeyStep step) {
    // Hiding alone comes apart, as each branch in the general case leads to code that is cold.
    const uint32_t flags = step.flags & ~KeyStep::kLast;
    if ((flags & ~(kHides | KeyStep::kPadded)) != 0) [[unlikely]] {
      const ScoreOptions<kKeys> options = group_.Options(work, step);
      if (IsStagedBias(work, 0)) {
        if (step.Is(KeyStep::kFetchesOwn)) FetchBias(work, step.key);
        if (step.Is(KeyStep::kStagedValues)) {
          AddStagedBias(work, step);
        } else {
          OnlyScale(work, step);
        }
      } else {
        options.template Alter<kDType>(scores_);
      }
      if (!step.hides()) return;
      // Finding it again leaves Alter more registers.
      visible_ = options.FindVisible();
    }
    visible_.Hide(scores_);
  }

  __device__ __forceinline__ static bool IsStagedBias(const TileWork& work, uint32_t flags) {
    return Block::kStagesBias && (flags & ~kBias) == 0 &&
           (Group::StepFlags(work) & KeyStep::kStagedValues) != 0;
  }

  // Once the last PV is done, as this needs its weights' registers.
  __device__ __forceinline__ void AddStagedBias(const TileWork& work, KeyStep step) {
    if constexpr (Block::kStagesBias) {
      auto& bias = group_.block().masks[group_.Warp()].bias;
      bias.ScaleAndAdd(scores_, work.sequence.scale);
      Pin(scores_);
      if (step.Is(KeyStep::kFetchesNext))
        bias.Fetch(work.sequence, group_.row_options(), step.key + kKeys);
    }
  }

  // For a step where a staged bias adds nothing.
  __device__ __forceinline__ void OnlyScale(const TileWork& work, KeyStep step) {
    const float scale = work.sequence.scale;
    scores_.ForEach([&](float& score, int /*half*/, int /*i*/) { score *= scale; });
    if (step.Is(KeyStep::kFetchesNext)) FetchBias(work, step.key + kKeys);
  }

  __device__ __forceinline__ void FetchBias(const TileWork& work, int key) {
    if constexpr (Block::kStagesBias) {
      // The last fetch may have gone unused.
      AwaitCopies<0>();
      group_.block().masks[group_.Warp()].bias.Fetch(work.sequence, group_.row_options(), key);
    }
  }

  Group& group_;
  PackedFragment<kDType, kSizes.key_size> queries_;
  Fragment<kKeys> scores_;
  Visible visible_;
  OnlineSoftmax softmax_;
  Group::Weights weights_;
  Group::Out out_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_HOPPER_TURNS_CUH_
