// Flash attention for Hopper, in float16 and bfloat16.
//
// Blocks are persistent, and take tiles from the batch's list until none are left.
//   warpgroup 0   its warps claim and plan the tiles, load Q, K and V into rings in shared memory,
//                 and store the output (hopper_producer.cuh)
//   the others    multiply and weigh: each its own 64 rows (hopper_turns.cuh), or at the largest
//                 head size its part of the work on the same rows (hopper_wide.cuh)
//
// The card is bound by its power here, so an instruction or a byte saved is time saved. That is why
// two blocks may work as a pair: they share a tile of twice the rows, and each K and V leaves L2
// once.
#include <algorithm>
#include <cstdint>

#include "kernels/cuda/attention/hopper_block.cuh"
#include "kernels/cuda/attention/hopper_producer.cuh"
#include "kernels/cuda/attention/hopper_turns.cuh"
#include "kernels/cuda/attention/hopper_wide.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/prefetch_tables.cuh"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/dependent_launch.cuh"

namespace attnd::cuda {
namespace {

template <DType kDType, TileSizes kSizes>
__device__ __forceinline__ void DoMath(MathGroup<kDType, kSizes> group) {
  HandOver hand_over(group);
  while (true) {
    const int rows = group.AwaitWork();
    if (rows == kNoWork) return;
    if (!group.HasRows(rows)) {
      group.SkipTile();
    } else if constexpr (!HopperBlock<kDType, kSizes>::kWide) {
      AttendInTurns<kDType, kSizes>(group).Run();
    } else if (group.index() == 0) {
      WeighWide<kDType, kSizes>(group, hand_over).Run();
    } else {
      AddWideValues(group, hand_over);
    }
  }
}

template <DType kDType, typename Entry>
__global__ void __launch_bounds__((HopperBlock<kDType, Entry::kSizes>::kThreads),
                                  Entry::kSizes.blocks)
    HopperAttention(const __grid_constant__ HopperArguments arguments) {
  constexpr TileSizes kSizes = Entry::kSizes;
  using Block = HopperBlock<kDType, kSizes>;
  extern __shared__ __align__(kSwizzleBytes) std::byte memory[];
  Block& block = *reinterpret_cast<Block*>(memory);
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = Uniform(thread / kWarpSize);
  // Each of these waits for memory, so they go to different warps.
  if (warp == 0 && ElectOne()) {
    AwaitPreviousKernel();
    FetchTile(arguments, block, Worker<Block>(arguments));
  }
  if (warp == 1) {
    PrefetchTables(arguments.batch);
    PrefetchShare(arguments.batch.tiles, arguments.batch.tile_count * sizeof(AttentionTile));
  }
  if (warp == 2 && ElectOne()) {
    PrefetchTensorMap(arguments.q);
    arguments.k.PrefetchMaps(arguments.batch);
    arguments.v.PrefetchMaps(arguments.batch);
  }
  if (warp == 3 && arguments.prefetches_queries && ElectOne()) PrefetchInputs(arguments);
  if (warp == 4 && ElectOne()) {
    constexpr int kMathWarps = Block::kMathWarps;
    block.work_ring.Init(kMathWarps + (Block::kStagesOut ? 1 : 0));
    block.q_ring.Init(kMathWarps);
    block.k_ring.Init(Block::Paired(arguments) ? 2 * kMathWarps : kMathWarps);
    block.v_ring.Init(Block::Paired(arguments) ? 2 * kMathWarps : kMathWarps);
    block.out_ring.Init(1, kMathWarps * kWarpSize);
    block.next_wanted.Init(kWarpSize);
    block.claim_passed.Init(1);
    FenceBarrierInit();
  }
  // No load reaches these rows. What they held is never stored, but could slow their warp down.
  if (thread >= arguments.block_queries * arguments.tile.heads && thread < kSizes.rows) {
    for (auto& q : block.q) q.ZeroRow(thread);
    FenceSharedWrites();
  }
  // Nor these columns, which count.
  if (const int columns = Block::BoxColumns(arguments.batch.shape.key_size);
      columns < kPanelColumns) {
    for (auto& q : block.q) q.template ZeroLinesFrom<Block::kThreads>(columns, thread);
    for (auto& k : block.k) k.template ZeroLinesFrom<Block::kThreads>(columns, thread);
    FenceSharedWrites();
  }
  if (Block::Paired(arguments)) {
    ArriveInCluster(false);
    WaitForCluster();
  }
  AwaitPreviousKernel();
  __syncthreads();

  if (warp < 4) {
    GiveUpRegisters<Block::kProducerRegisters>();
    if (warp == 1) {
      LoadKeys(arguments, block);
    } else if (warp == 3) {
      if constexpr (Block::kStagesOut) StoreTiles(arguments, block);
    } else if (ElectOne()) {
      if (warp == 0) PlanTiles(arguments, block);
      if (warp == 2) LoadQueriesAndValues(arguments, block);
    }
  } else {
    ClaimRegisters<Block::kMathRegisters>();
    DoMath<kDType, kSizes>({arguments, block, warp / 4 - 1});
    // Until here, the other block may arrive on this one's barriers.
    if (Block::Paired(arguments)) {
      ArriveInCluster(false);
      WaitForCluster();
    }
  }
}

// What memory delivers while a block starts.
constexpr int64_t kMaxPrefetchedBytes = 8 << 20;
// Leaving the rest of L2 alone saves a few microseconds, but slows TMA's reads by a few percent.
constexpr double kMaxEvictFirstBytes = 160 << 20;

template <DType kDType, typename Entry>
cudaError_t Launch(const AttentionBatch& batch, TileShape tile, int workers, bool paired,
                   cudaStream_t stream) {
  constexpr TileSizes kSizes = Entry::kSizes;
  using Block = HopperBlock<kDType, kSizes>;
  static_assert(kSizes.blocks * (sizeof(Block) + 1024) <= kMaxSharedBytes + 1024);
  const AttentionShape& shape = batch.shape;
  const uint32_t blocks = paired ? 2 : 1;
  const double key_bytes =
      1.0 * batch.sequence_count * batch.max_keys * shape.kv_heads * shape.page().token_bytes();
  HopperArguments arguments = {.batch = batch,
                               .tile = {tile, shape},
                               .block_queries = paired ? tile.queries / 2 : tile.queries,
                               .reads_keys_once = tile.heads == shape.group_size() &&
                                                  batch.max_queries <= tile.queries &&
                                                  key_bytes <= kMaxEvictFirstBytes,
                               .paired = paired};
  const HeadTensor q = {batch.q, batch.q_rows, shape.q_heads, shape.key_size, shape.key_pitch()};
  const HeadTensor out = {batch.out, batch.q_rows, shape.q_heads, shape.value_pitch(),
                          shape.value_pitch()};
  const int key_columns = Block::BoxColumns(shape.key_size);
  const int value_columns = Block::BoxColumns(shape.value_size);
  for (const cudaError_t error :
       {MakeClippedMap(q, {arguments.block_queries, tile.heads, key_columns}, arguments.q),
        MakeClippedMap(out, {arguments.block_queries, tile.heads, value_columns}, arguments.out),
        arguments.k.Init(batch.kv.keys, batch, q, Block::kKeys, key_columns, paired),
        arguments.v.Init(batch.kv.values, batch, q, Block::kKeys, value_columns, paired)}) {
    if (error != cudaSuccess) return error;
  }
  arguments.q_bytes = arguments.block_queries * tile.heads *
                      CeilDiv(kSizes.key_size, kPanelColumns) * 2 * key_columns;
  arguments.multiprocessors = workers / kSizes.blocks;
  const int tail = batch.tile_count % workers;
  const bool cuts = tail * Block::kRowGroups <= workers && kWarpgroupRows % tile.heads == 0;
  arguments.whole_tiles = batch.tile_count - (cuts ? tail : 0);
  arguments.claims = arguments.whole_tiles + (cuts ? tail * Block::kRowGroups : 0);
  arguments.workers = std::min<uint32_t>(workers, arguments.claims);
  const int64_t q_bytes =
      ByteCount(kDType, int64_t{batch.q_rows} * shape.q_heads * shape.key_pitch());
  const int64_t kv_bytes = int64_t{batch.kv_rows} * shape.kv_heads * shape.page().token_bytes();
  arguments.prefetches_keys = q_bytes + kv_bytes <= kMaxPrefetchedBytes;
  // In a single wave, all of q is wanted at once.
  arguments.prefetches_queries = arguments.prefetches_keys || batch.tile_count <= workers;
  return LaunchKernel(HopperAttention<kDType, Entry>,
                      {blocks * arguments.workers, Block::kThreads, sizeof(Block), true, blocks},
                      stream, arguments);
}

}  // namespace

cudaError_t LaunchHopperAttention(const AttentionBatch& batch, TileShape tile, int workers,
                                  bool paired, cudaStream_t stream) {
  return WithSizes<kHopperSizes>(batch.shape, [&]<DType kDType, typename Entry> {
    return Launch<kDType, Entry>(batch, tile, workers, paired, stream);
  });
}

cudaError_t LaunchShortHopperAttention(const AttentionBatch& batch, TileShape tile, int workers,
                                       cudaStream_t stream) {
  return WithSizes<kShortHopperSizes>(batch.shape, [&]<DType kDType, typename Entry> {
    return Launch<kDType, Entry>(batch, tile, workers, false, stream);
  });
}

}  // namespace attnd::cuda
