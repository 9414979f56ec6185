// The four warps that move data in and out for a block of the Hopper attention kernel.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_HOPPER_PRODUCER_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_HOPPER_PRODUCER_CUH_

#include <cstdint>

#include "kernels/cuda/attention/hopper_block.cuh"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/dependent_launch.cuh"

namespace attnd::cuda {

// A worker is a block, or a pair of them.
template <typename Block>
__device__ __forceinline__ uint32_t Worker(const HopperArguments& arguments) {
  return Block::Paired(arguments) ? blockIdx.x / 2 : blockIdx.x;
}
template <typename Block>
__device__ __forceinline__ uint32_t Workers(const HopperArguments& arguments) {
  return Block::Paired(arguments) ? gridDim.x / 2 : gridDim.x;
}

// A tile's rows of q or out.
__device__ __forceinline__ ClippedBox RowsBox(const TileWork& work) {
  return {work.first_head, work.sequence.q_row + work.first_query, work.queries()};
}

// Run by one thread, while the first tile is planned.
__device__ __forceinline__ void PrefetchInputs(const AttentionBatch& batch) {
  const auto prefetch_share = [](const void* data, uint32_t heads, uint32_t head_bytes) {
    const uint32_t share = CeilDiv(heads, gridDim.x);
    const uint32_t first = blockIdx.x * share;
    if (first >= heads) return;
    PrefetchBulk(static_cast<const std::byte*>(data) + size_t{first} * head_bytes,
                 min(share, heads - first) * head_bytes);
  };
  prefetch_share(batch.kv.keys.rows, batch.kv_rows * batch.shape.kv_heads,
                 batch.kv.keys.head_bytes);
  prefetch_share(batch.q, batch.q_rows * batch.shape.q_heads,
                 HeadBytes(batch.shape.dtype, batch.shape.key_size));
  prefetch_share(batch.kv.values.rows, batch.kv_rows * batch.shape.kv_heads,
                 batch.kv.values.head_bytes);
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
  if (Workers<Block>(arguments) == arguments.claims) return arguments.claims;
  if (Block::Paired(arguments) && ClusterRank() == 1) {
    block.claim_passed.ArriveExpecting(sizeof(block.claim));
    block.claim_passed.ArriveInPeer();
    block.claim_passed.Wait(number % 2);
    return block.claim;
  }
  // Every claim is followed by one more, so the last wraps the counter back to 0.
  const uint32_t claim =
      Workers<Block>(arguments) + atomicInc(arguments.batch.tile_counter, arguments.claims - 1);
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
    const int rows = (whole ? Block::kRowGroups : 1) * kWarpgroupRows;
    const int first =
        whole ? 0 : strip % Block::kRowGroups * (Block::Paired(arguments) ? 2 : 1) * rows;
    if (first >= work.rows) return false;
    work.RestrictToRows(first + ClusterRank() * rows, rows);
  }
  work.first_key = work.FirstVisible<Block::kKeys>();
  if constexpr (Block::kStagesBias) Block::Bias::Claim(work);
  return true;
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

// Run by one thread. Loads the keys that the mask does not hide whole, and says what they need.
template <typename Block>
__device__ __forceinline__ void LoadKeys(const HopperArguments& arguments, Block& block) {
  constexpr int kKeys = Block::kKeys;
  uint32_t number = 0;
  for (uint32_t item = 0;; ++item) {
    block.work_ring.Await(item);
    const TileWork& work = block.Work(item);
    if (work.rows == kNoWork) return;
    bool asked = false;
    bool after_gap = false;
    // `work` may be gone once the last load has started.
    for (int key = work.first_key, end_key = work.end_key; key < end_key;
         number += Block::RingStep(arguments)) {
      const int next = work.SkipHidden<kKeys>(key + kKeys);
      if (!asked && (next >= end_key || end_key - key <= kStepsAhead * kKeys)) {
        block.next_wanted.Arrive();
        asked = true;
      }
      KeyStep step = work.StepAt<kKeys, true>(key);
      if (after_gap && step.Is(KeyStep::kStagedValues)) step.flags |= KeyStep::kFetchesOwn;
      after_gap = next != key + kKeys;
      if (next >= end_key) {
        step.flags |= KeyStep::kLast;
      } else if (work.step_flags != 0 && !after_gap && work.IsMasked<kKeys>(next)) {
        if ((work.step_flags & KeyStep::kStagedValues) != 0) step.flags |= KeyStep::kFetchesNext;
        if ((work.step_flags & ~step.flags & KeyStep::kMaskBits) != 0)
          step.flags |= KeyStep::kPrefetchesBits;
      }
      const TmaLoader::Source source = arguments.k.Find<kKeys>(work.sequence, work.kv_head, key);
      Barrier& arrival = block.k_ring.Reserve(number);
      block.steps[block.k_ring.Stage(number)] = step;
      arguments.k.Load(block.k[block.k_ring.Stage(number)], source, Block::Paired(arguments),
                       Block::ReadsKeysOnce(arguments), arrival);
      key = next;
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
