// A math warpgroup of the Hopper attention kernel: its place in the block's rings, and what it does
// with their contents whichever way it shares a tile's work with the other warpgroups.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_HOPPER_GROUP_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_HOPPER_GROUP_CUH_

#include <cstdint>

#include "kernels/cuda/attention/hopper_block.cuh"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/hopper/move_fragment.cuh"

namespace attnd::cuda {

template <DType kDType, TileSizes kSizes>
class MathGroup {
 public:
  using Block = HopperBlock<kDType, kSizes>;
  static constexpr int kKeys = Block::kKeys;
  static constexpr int kColumns = kSizes.value_size / kSizes.column_groups();
  using Weights = PackedFragment<kDType, kKeys>;
  using Out = Fragment<kColumns>;

  // Named barriers: one for each warpgroup's turn, and one within each.
  static constexpr int kTurnBarrier = 1;
  static constexpr int kGroupBarrier = kTurnBarrier + Block::kMathGroups;

  __device__ MathGroup(const HopperArguments& arguments, Block& block, int index)
      : arguments_(arguments), block_(block), index_(index) {
    if (index == Block::kMathGroups - 1) PassTurn();
  }

  __device__ int index() const { return index_; }
  __device__ Block& block() const { return block_; }
  // Among the math warps.
  __device__ static int Warp() { return FreshWarp() - 4; }
  // Where this warp's 16 rows start.
  __device__ static int FirstRow() { return 16 * (Block::kWide ? Warp() & 3 : Warp()); }

  // Returns the tile's rows.
  __device__ __forceinline__ int AwaitWork() {
    block_.work_ring.Await(item_);
    return Uniform(work().rows);
  }
  __device__ bool HasRows(int rows) const {
    return rows > (Block::kRowGroups == 1 ? 0 : index_ * kWarpgroupRows);
  }
  __device__ const TileWork& work() const { return block_.Work(item_); }
  // Goes on to the next work, and returns what Store needs for this one.
  __device__ uint32_t EndTile() { return item_++; }
  __device__ __forceinline__ void ReleaseWork(uint32_t item) { block_.work_ring.Release(item); }

  __device__ __forceinline__ void AwaitQueries() { block_.q_ring.Await(item_); }
  __device__ auto& queries() const { return block_.q[block_.q_ring.Stage(item_)]; }
  __device__ __forceinline__ void ReleaseQueries() { block_.q_ring.Release(item_); }

  // What it returns is for Uniform.
  __device__ __forceinline__ KeyStep AwaitKeys() {
    block_.k_ring.Await(key_tile_);
    return block_.steps[key_stage()];
  }
  __device__ uint32_t key_stage() const { return block_.k_ring.Stage(key_tile_); }
  __device__ const auto& keys() const { return block_.k[key_stage()]; }
  // Every warp releases every stage once. So where keys are values, that waits for ReleaseValues,
  // unless the warpgroup only skips those.
  __device__ __forceinline__ void ReleaseKeys(bool skips_values = false) {
    if (skips_values || !Block::KeysAreValues(arguments_))
      block_.k_ring.Release(key_tile_, Block::Paired(arguments_));
    key_tile_ += Block::RingStep(arguments_);
  }

  // `weights` are Weights, or else a TileDescriptor.
  __device__ __forceinline__ void StartValues(const auto& weights, Out& out) {
    block_.ValueRing().Await(value_tile_);
    StartAddingProduct<kDType>(out, weights, block_.ValuesAt(value_tile_),
                               FirstColumn() / kPanelColumns);
  }
  __device__ __forceinline__ void AwaitValues(Out& out) {
    AwaitProduct<0>(out);
    ReleaseValues();
  }
  __device__ __forceinline__ void ReleaseValues() {
    block_.ValueRing().Release(value_tile_, Block::Paired(arguments_));
    value_tile_ += Block::RingStep(arguments_);
  }

  // For a warpgroup that reads only keys.
  __device__ __forceinline__ void SkipValues() {
    if (Block::KeysAreValues(arguments_)) {
      ++value_tile_;
      return;
    }
    block_.ValueRing().Await(value_tile_);
    ReleaseValues();
  }

  // In the values that come next. Each warpgroup writes the same zeros, so none waits for another.
  __device__ __forceinline__ void ZeroPadding(const TileWork& work, int first_key) {
    const int row = (Warp() * kWarpSize + Lane()) & (kWarpgroupSize - 1);
    const bool padding = row < kKeys && IsPadding(work.sequence, first_key + row);
    block_.ValueRing().Await(value_tile_);
    if (padding) block_.ValuesAt(value_tile_).ZeroRow(row);
    FenceSharedWrites();
    SyncNamed(kGroupBarrier + index_, kWarpgroupSize);
  }

  __device__ static uint32_t StepFlags(const TileWork& work) {
    return static_cast<uint32_t>(Uniform(static_cast<int>(work.step_flags)));
  }

  // Once for each tile, before its options are applied. Returns its step flags.
  __device__ __forceinline__ uint32_t FindRowOptions() {
    const uint32_t flags = StepFlags(work());
    if ((flags & (KeyStep::kMaskBits | KeyStep::kBiased)) == 0) [[likely]]
      return flags;
    const int row = FirstRow() + Lane() % 16;
    RowOptions& own = row_options()[Lane() % 16];
    __syncwarp();
    if (Block::kStagesBias && (flags & KeyStep::kStagedValues) != 0) {
      const std::byte* mask_row = work().MaskRow(row);
      if (Lane() < 16) own.mask_row = mask_row;
    } else {
      const RowOptions options = RowOptions::For(work(), row, arguments_.batch.shape.q_heads);
      if (Lane() < 16) own = options;
    }
    __syncwarp();
    return flags;
  }
  __device__ RowOptions* row_options() const { return block_.row_options[Warp()]; }
  __device__ __forceinline__ ScoreOptions<kKeys> Options(const TileWork& work, KeyStep step) const {
    return {work, row_options(), FirstRow(), step};
  }

  // Once the tile's last PV has started, or in a wide block, once it is done.
  __device__ __forceinline__ void Store(uint32_t item, const OnlineSoftmax& softmax, Out& out) {
    const AttentionBatch& batch = arguments_.batch;
    const TileWork& work = block_.Work(item);
    const int first_row = FirstRow();
    if constexpr (Block::kStagesOut) {
      // The usual case needs only these, which are worked out beside that product.
      const float sums[2] = {softmax.Sum(0), softmax.Sum(1)};
      float scales[2] = {1 / sums[0], 1 / sums[1]};
      const bool unusual =
          __any_sync(kAllLanes, (sums[0] == 0) | (sums[1] == 0) | (work.sequence.split_keys != 0) |
                                    (batch.lse != nullptr) | (work.sequence.sinks != nullptr));
      Barrier& written = block_.out_ring.Reserve(item);
      const int lane = FreshLane();
      AwaitValues(out);
      // NOLINTNEXTLINE(readability-inconsistent-ifelse-braces): it stumbles on the attribute.
      if (unusual && work.sequence.split_keys != 0) [[unlikely]] {
        StoreParts<kDType>(batch, work, first_row, 0, softmax, out);
      } else {
        if (unusual) [[unlikely]] {
          FinishRows(batch, work, first_row, 0, softmax, scales);
          // A row that saw no key is zero, whatever the values that it gave no weight.
          out.ForEach([&](float& sum, int half, int /*i*/) { sum = scales[half] == 0 ? 0 : sum; });
        }
        out.ForEach([&](float& sum, int half, int /*i*/) { sum *= scales[half]; });
        PackedFragment<kDType, kColumns> packed;
        packed.Pack(out);
        StoreFragment(packed, block_.out, first_row, 0, lane);
      }
      written.ArriveAsWarp();
    } else {
      if (!Block::kWide) AwaitValues(out);
      StoreRows<kDType>(batch, work, first_row, FirstColumn(), softmax, out);
    }
    ReleaseWork(item);
  }

  // Keeps the rings and turns moving through a tile that has no rows for this warpgroup.
  __device__ __forceinline__ void SkipTile() {
    AwaitQueries();
    ReleaseQueries();
    for (bool last = false; !last;) {
      last = __any_sync(kAllLanes, AwaitKeys().Is(KeyStep::kLast));
      TakeTurn();
      PassTurn();
      ReleaseKeys();
      block_.ValueRing().Await(value_tile_);
      ReleaseValues();
    }
    if constexpr (Block::kStagesOut) block_.out_ring.Reserve(item_).ArriveAsWarp();
    ReleaseWork(EndTile());
  }

  // At the tensor cores, among warpgroups that have rows of their own.
  __device__ void TakeTurn() {
    if (Block::kRowGroups > 1) SyncNamed(kTurnBarrier + index_, 2 * kWarpgroupSize);
  }
  __device__ void PassTurn() {
    if (Block::kRowGroups == 1) return;
    const int next = index_ + 1 == Block::kMathGroups ? 0 : index_ + 1;
    ArriveNamed(kTurnBarrier + next, 2 * kWarpgroupSize);
  }

 private:
  __device__ int FirstColumn() const { return Block::kWide ? (index_ - 1) * kColumns : 0; }

  const HopperArguments& arguments_;
  Block& block_;
  int index_;
  // Positions in the rings: of the work, of the keys whose scores come next, and of the values.
  uint32_t item_ = 0;
  uint32_t key_tile_ = 0;
  uint32_t value_tile_ = Block::RingStep(arguments_) - 1;
};

// The first lane's, which the compiler then knows that every lane has.
__device__ __forceinline__ KeyStep Uniform(KeyStep step) {
  return {Uniform(step.key), static_cast<uint32_t>(Uniform(static_cast<int>(step.flags)))};
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_HOPPER_GROUP_CUH_
