// How a warp of the decode kernel copies its steps of keys and values into its own buffers.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_DECODE_LOADER_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_DECODE_LOADER_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/attention/decode_block.cuh"
#include "kernels/cuda/attention/kv_loaders.cuh"
#include "kernels/cuda/l2_cache.cuh"

namespace attnd::cuda {

template <DType kDType, int kSize, Codes kCodes>
class DecodeLoader {
 public:
  using Block = DecodeBlock<kDType, kSize, kCodes>;

  __device__ DecodeLoader(const AttentionBatch& batch, Block& block, const TileWork& work, int warp,
                          bool evict_first)
      : batch_(batch),
        stages_(block.warps[warp].stages),
        first_key_(work.first_key + warp * kKeys),
        end_key_(work.end_key),
        kv_head_(work.kv_head),
        has_padding_mask_(work.sequence.mask.DependsOnColumnOnly()),
        policy_(evict_first ? EvictFirst() : EvictUnchanged()) {}

  __device__ int KeyOf(unsigned step) const {
    return first_key_ + static_cast<int>(step) * kStride;
  }
  __device__ bool HasStep(unsigned step) const { return KeyOf(step) < end_key_; }
  __device__ Block::Stage& StageOf(unsigned step) const { return stages_[step % Block::kStages]; }

  // Starts each step in turn. It always ends a group of copies, so that a count of groups is a
  // count of steps.
  __device__ __forceinline__ void Load(const TileWork& work, unsigned step) {
    if (HasStep(step)) {
      const int lane = static_cast<int>(step % kWarpSize);
      if (lane == 0) FindSteps(work, step);
      const uint32_t live =
          has_padding_mask_
              ? __ballot_sync(kAllLanes, !IsPadding(work.sequence, KeyOf(step) + Lane() % kKeys))
              : __shfl_sync(kAllLanes, found_live_, lane);
      const int key = kStride % kPageTokens == 0 ? first_key_ : KeyOf(step);
      KeyPlace place = {kNoPage, key & (kPageTokens - 1)};
      if constexpr (kCodes != Codes::kNone) place.page = __shfl_sync(kAllLanes, found_page_, lane);
      const auto load_floats = [&](auto& tile, const KvView& view, const HeadRows& found) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes can exchange only numbers.
        const auto* first = reinterpret_cast<const std::byte*>(
            __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(found.first), lane));
        LoadAsync<kDType, kWarpSize>(
            tile, Lane(), view, {first, found.stride}, 0,
            [&](int row) { return (live >> row & 1) != 0; }, policy_);
      };
      const KvViews& kv = batch_.kv;
      auto& [k, v] = PerLane(StageOf(step));
      if constexpr (!kCodedKeys) load_floats(k, kv.keys, found_k_);
      if constexpr (!kCodedValues) load_floats(v, kv.values, found_v_);
      if (~live << (kWarpSize - kKeys) == 0 && CodesFillRows()) {
        if constexpr (kCodedKeys) k.LoadWhole(kv.keys, kv_head_, place, policy_);
        if constexpr (kCodedValues) v.LoadWhole(kv.values, kv_head_, place, policy_);
      } else {
        if constexpr (kCodedKeys) k.Load(kv.keys, kv_head_, place, live, policy_);
        if constexpr (kCodedValues) v.Load(kv.values, kv_head_, place, live, policy_);
      }
    }
    EndCopyGroup();
  }

 private:
  static constexpr int kKeys = Block::kKeys;
  static constexpr int kStride = kKeys * Block::kWarps;
  static constexpr bool kCodedKeys = Block::kCodedKeys;
  static constexpr bool kCodedValues = Block::kCodedValues;

  // Finding a step's keys takes longer than starting their copies, so each lane does it for one.
  __device__ __forceinline__ void FindSteps(const TileWork& work, unsigned first_step) {
    const AttentionSequence& sequence = work.sequence;
    const int key = KeyOf(first_step + Lane());
    const KeyPlace place = sequence.PlaceOf(key);
    const HeadRows k = sequence.HeadOrigin(batch_.kv.keys, work.kv_head);
    const HeadRows v = sequence.HeadOrigin(batch_.kv.values, work.kv_head);
    const auto before = [&](int end) {
      return static_cast<uint32_t>((uint64_t{1} << min(max(end - key, 0), kKeys)) - 1);
    };
    found_live_ = before(sequence.kv_len) & ~before(sequence.first_kept);
    if constexpr (kCodes != Codes::kNone) found_page_ = place.page;
    if constexpr (!kCodedKeys) found_k_ = k.From(place);
    if constexpr (!kCodedValues) found_v_ = v.From(place);
  }

  __device__ bool CodesFillRows() const {
    return (!kCodedKeys || CodeTile<kKeys, kSize>::FillsRows(batch_.kv.keys)) &&
           (!kCodedValues || CodeTile<kKeys, kSize>::FillsRows(batch_.kv.values));
  }

  const AttentionBatch& batch_;
  Block::Stage* stages_;
  int first_key_;
  int end_key_;
  int kv_head_;
  bool has_padding_mask_;
  uint64_t policy_;
  // Of the lane's step.
  HeadRows found_k_ = {};
  HeadRows found_v_ = {};
  int32_t found_page_ = kNoPage;
  uint32_t found_live_ = 0;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_DECODE_LOADER_CUH_
