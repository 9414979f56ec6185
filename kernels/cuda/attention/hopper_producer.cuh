// The four warps that move data in and out for a block of the Hopper attention kernel.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_HOPPER_PRODUCER_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_HOPPER_PRODUCER_CUH_

#include <cstdint>

#include "kernels/cuda/attention/hopper_block.cuh"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/l2_cache.cuh"

namespace attnd::cuda {

// A worker is a block, or a pair of them.
template <typename Block>
__device__ __forceinline__ uint32_t Worker(const HopperArguments& arguments) {
  // Tiles come longest first. So the longest gets the shortest for its neighbour.
  if (Block::kShort && blockIdx.x >= arguments.multiprocessors)
    return gridDim.x - 1 - (blockIdx.x - arguments.multiprocessors);
  return Block::Paired(arguments) ? blockIdx.x / 2 : blockIdx.x;
}

// A tile's rows of q or out.
__device__ __forceinline__ ClippedBox RowsBox(const TileWork& work) {
  return {work.first_head, work.sequence.q_row + work.first_query, work.queries()};
}

// Run by one thread, while the first tile is planned.
__device__ __forceinline__ void PrefetchInputs(const HopperArguments& arguments) {
  const AttentionBatch& batch = arguments.batch;
  const uint32_t kv_heads = arguments.prefetches_keys ? batch.kv_rows * batch.shape.kv_heads : 0;
  PrefetchInBulk(batch.kv.keys.rows, kv_heads, batch.kv.keys.head_bytes);
  PrefetchInBulk(batch.q, batch.q_rows * batch.shape.q_heads,
                 HeadBytes(batch.shape.dtype, batch.shape.key_size));
  PrefetchInBulk(batch.kv.values.rows, kv_heads, batch.kv.values.head_bytes);
}

// Starts fetching the tile of a claim.
template <typename Block>
__device__ __forceinline__ void FetchTile(const HopperArguments& arguments, Block& block,
                                          uint32_t claim) {
  const uint32_t strip = claim - arguments.whole_tiles;
  const uint32_t index =
      claim < arguments.whole_tiles ? claim : arguments.whole_tiles + strip / Block::kRowGroups;
  if (claim < arguments.claims) StartCopyOf(block.tile, arguments.batch.tiles[index]);
}

// The tile or strip that follows this worker's `number`th.
template <typename Block>
__device__ __forceinline__ uint32_t ClaimNext(const HopperArguments& arguments, Block& block,
                                              uint32_t number) {
  if (arguments.workers == arguments.claims) return arguments.claims;
  if (Block::Paired(arguments) && ClusterRank() == 1) {
    block.claim_passed.ArriveExpecting(sizeof(block.claim));
    block.claim_passed.ArriveInPeer();
    block.claim_passed.Wait(number % 2);
    return block.claim;
  }
  // Every claim is followed by one more, so the last wraps the counter back to 0.
  const uint32_t claim =
      arguments.workers + atomicInc(arguments.batch.tile_counter, arguments.claims - 1);
  if (Block::Paired(arguments)) {
    block.claim_passed.Wait(number % 2);
    block.claim_passed.SendToPeer(block.claim, claim);
  }
  return claim;
}

// Once work.sequence is there. False for a strip that has no rows.
template <typename Block>
__device__ __forceinline__ bool PlanClaim(const HopperArguments& arguments, uint32_t claim,
                                          const AttentionTile& tile, TileWork& work) {
  const bool whole = Block::kRowGroups == 1 || claim < arguments.whole_tiles;
  const uint32_t strip = claim - arguments.whole_tiles;
  if (work.sequence.split_keys != 0) AllowDependentLaunch();
  work.Plan<Block::kKeys>(tile, arguments.tile, arguments.batch.shape);
  if (!whole || Block::Paired(arguments)) {
    const int rows = whole ? arguments.block_queries * arguments.tile.heads : kWarpgroupRows;
    const int first =
        whole ? 0 : strip % Block::kRowGroups * (Block::Paired(arguments) ? 2 : 1) * rows;
    if (first >= work.rows) return false;
    work.RestrictToRows(first + ClusterRank() * rows, rows);
  }
  work.first_key = work.FirstVisible<Block::kKeys>();
  return true;
}

// Changes a tile's step flags if its mask can be staged. Bits go where a bias does, and by a warp
// that runs ahead of those that read it. So they are not staged once the block `has_staged_bias`.
template <typename Block>
__device__ __forceinline__ void ChooseStaging(TileWork& work, bool& has_staged_bias) {
  bool bias = false;
  if constexpr (Block::kStagesBias) bias = Block::Bias::Takes(work);
  const bool bits = Block::kStagesBits && !has_staged_bias && StagedBits::Takes(work);
  if (!(bias || bits) || !work.FindMaskRows()) return;
  has_staged_bias |= bias;
  work.step_flags ^= bias ? KeyStep::kMaskValues | KeyStep::kStagedValues
                          : KeyStep::kMaskBits | KeyStep::kStagedBits;
}

// Claiming and planning a tile take about as long as this many steps.
inline constexpr int kStepsAhead = 3;

// Run by one thread, which has called FetchTile for its first claim. A tile is claimed only when
// the keys of the one before are nearly all loaded, as one claimed sooner might have found an idle
// block. But short tiles end too soon for that, so among those it claims one while it plans
// another.
template <typename Block>
__device__ __forceinline__ void PlanTiles(const HopperArguments& arguments, Block& block) {
  bool claims_ahead = false;
  bool has_staged_bias = false;
  uint32_t claim = Worker<Block>(arguments);
  for (uint32_t item = 0, number = 0;; ++number) {
    Barrier& work_ready = block.work_ring.Reserve(item);
    TileWork& work = block.Work(item);
    if (claim >= arguments.claims) {
      work.rows = kNoWork;
      return work_ready.Arrive();
    }
    AwaitOwnCopies();
    StartCopyOf(work.sequence, arguments.batch.sequences[block.tile.sequence]);
    uint32_t next = claims_ahead ? ClaimNext(arguments, block, number) : 0;
    AwaitOwnCopies();
    const AttentionTile tile = block.tile;
    if (claims_ahead) FetchTile(arguments, block, next);
    if (PlanClaim<Block>(arguments, claim, tile, work)) {
      ChooseStaging<Block>(work, has_staged_bias);
      const ClippedBox box = RowsBox(work);
      claims_ahead = work.end_key - work.first_key <= kStepsAhead * Block::kKeys;
      work_ready.Arrive();
      if (item > 0) block.q[0].Prefetch(arguments.q, box);
      block.next_wanted.Wait(item++ % 2);
    }
    if (next == 0) {
      next = ClaimNext(arguments, block, number);
      FetchTile(arguments, block, next);
    }
    claim = next;
  }
}

// The flags of the step at `key`, which that at `next` follows.
template <int kKeys>
__device__ __forceinline__ uint32_t PlanStep(const TileWork& work, int key, int next) {
  uint32_t flags = work.StepAt<kKeys, true>(key).flags;
  if (next >= work.end_key) flags |= KeyStep::kLast;
  if ((work.step_flags & KeyStep::kStagedValues) == 0) [[likely]]
    return flags;
  if (key != work.first_key && (flags & KeyStep::kStagedValues) != 0 &&
      !work.IsVisible<kKeys>(key - kKeys))
    flags |= KeyStep::kFetchesOwn;
  if (next == key + kKeys && next < work.end_key && work.IsMasked<kKeys>(next))
    flags |= KeyStep::kFetchesNext;
  return flags;
}

// Run by a warp, for the `number`th tile of K in the ring. `heads` are as in TmaLoader::Source.
template <typename Block>
__device__ __forceinline__ void LoadStep(const HopperArguments& arguments, Block& block,
                                         const TileWork& work, KeyStep step, int2 heads,
                                         uint32_t number) {
  const uint32_t stage = block.k_ring.Stage(number);
  TmaLoader::Source source = arguments.k.Find<Block::kKeys>(work.sequence, 0, step.key);
  source.heads[0] = heads.x;
  source.heads[1] = heads.y;
  Barrier& arrival = block.k_ring.Reserve(number);
  if constexpr (Block::kStagesBits) {
    if (step.Is(KeyStep::kStagedBits)) {
      StagedBits::Fetch<16 * Block::kMathWarps>(
          work, step.key, [&](unsigned warp) { return &block.masks[warp].bits[stage]; });
      arrival.ExpectOwnCopies();
      __syncwarp();
    }
  }
  if (!ElectOne()) return;
  block.steps[stage] = step;
  arguments.k.Load(block.k[stage], source, Block::Paired(arguments),
                   Block::ReadsKeysOnce(arguments), arrival);
}

// Run by a warp. Loads the keys that the mask does not hide whole, and says what they need.
//
// Beside the math warps, one thread can take longer to plan a step than they take to do it. So the
// lanes plan 32 steps at once.
template <typename Block>
__device__ __forceinline__ void LoadKeys(const HopperArguments& arguments, Block& block) {
  constexpr int kKeys = Block::kKeys;
  uint32_t number = 0;
  for (uint32_t item = 0;; ++item) {
    block.work_ring.Await(item);
    const TileWork& work = block.Work(item);
    if (Uniform(work.rows) == kNoWork) return;
    bool asked = false;
    // `work` may be gone once the last load has started.
    for (int first = Uniform(work.first_key), end_key = Uniform(work.end_key); first < end_key;) {
      const int own = FreshLane();
      const int offset = min(own * kKeys, end_key - first);
      const bool walked = own == 0 || work.IsVisible<kKeys>(first + offset);
      const int key = walked ? first + offset : first;
      const TmaLoader::Source source = arguments.k.Find<kKeys>(work.sequence, work.kv_head, key);
      const int following =
          Uniform(work.SkipHidden<kKeys>(first + min(kWarpSize * kKeys, end_key - first)));
      uint32_t left = __ballot_sync(kAllLanes, walked);
      const int distance = __ffs(static_cast<int>(left >> own >> 1));
      const uint32_t flags =
          PlanStep<kKeys>(work, key, distance != 0 ? key + distance * kKeys : following);
      for (; left != 0; left &= left - 1, number += Block::RingStep(arguments)) {
        const int lane = __ffs(static_cast<int>(left)) - 1;
        const int key_of_lane = first + lane * kKeys;
        const bool ends_soon = end_key - key_of_lane <= kStepsAhead * kKeys ||
                               (following >= end_key && __popc(left) <= kStepsAhead);
        if (ends_soon && !asked) block.next_wanted.ArriveAsWarp();
        asked |= ends_soon;
        const auto of_lane = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
        LoadStep(arguments, block, work, {key_of_lane, of_lane(flags)},
                 {of_lane(source.heads[0]), of_lane(source.heads[1])}, number);
      }
      first = following;
    }
  }
}

// Run by one thread.
template <typename Block>
__device__ __forceinline__ void LoadQueriesAndValues(const HopperArguments& arguments,
                                                     Block& block) {
  constexpr int kKeys = Block::kKeys;
  uint32_t number = Block::RingStep(arguments) - 1;
  for (uint32_t item = 0;; ++item) {
    block.work_ring.Await(item);
    const TileWork& work = block.Work(item);
    if (work.rows == kNoWork) return;
    auto& q = block.q[block.q_ring.Stage(item)];
    const ClippedBox box = RowsBox(work);
    Barrier& q_arrival = block.q_ring.Reserve(item);
    q_arrival.ArriveExpecting(arguments.q_bytes);
    q.LoadRows(0, arguments.q, box, q_arrival);
    if (Block::KeysAreValues(arguments)) continue;
    for (int key = work.first_key, end_key = work.end_key; key < end_key;
         number += Block::RingStep(arguments)) {
      const TmaLoader::Source source = arguments.v.Find<kKeys>(work.sequence, work.kv_head, key);
      key = work.SkipHidden<kKeys>(key + kKeys);
      Barrier& arrival = block.ValueRing().Reserve(number);
      arguments.v.Load(block.ValuesAt(number), source, Block::Paired(arguments),
                       Block::ReadsKeysOnce(arguments), arrival);
    }
  }
}

// Run by a warp, for a block that stages its output.
template <typename Block>
__device__ __forceinline__ void StoreTiles(const HopperArguments& arguments, Block& block) {
  PrefetchTensorMap(arguments.out);
  for (uint32_t item = 0;; ++item) {
    block.work_ring.Await(item);
    const TileWork& work = block.Work(item);
    if (work.rows == kNoWork) return;
    const ClippedBox box = RowsBox(work);
    const bool staged = work.rows > 0 && work.sequence.split_keys == 0;
    block.work_ring.Release(item);
    block.out_ring.Await(item);
    if (staged && ElectOne()) {
      // Here, and not in the warps that wrote, as they would have to wait for it.
      FenceSharedWrites();
      block.out.Store(arguments.out, box);
      AwaitStores();
    }
    block.out_ring.Release(item);
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_HOPPER_PRODUCER_CUH_
