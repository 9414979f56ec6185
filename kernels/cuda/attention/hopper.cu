// Flash attention for Hopper, in float16 and bfloat16.
//
// Blocks are persistent, and take tiles from the batch's list until none are left.
//   warpgroup 0   its warps claim and plan the tiles, load Q, K and V into rings in shared memory,
//                 and store the output (hopper_producer.cuh)
//   the others    64 rows each: S = QK^T, P = online softmax of S, O += PV
// The math warpgroups take turns at the tensor cores, so one's softmax runs beside the others'
// products. A turn is the next S and the last PV, even where the two belong to different tiles.
//
// The card is bound by its power here, so an instruction or a byte saved is time saved. That is why
// two blocks may work as a pair: they share a tile of twice the rows, and each K and V leaves L2
// once.
#include <algorithm>
#include <cstdint>

#include "kernels/cuda/attention/hopper_block.cuh"
#include "kernels/cuda/attention/hopper_producer.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/cluster.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/hopper/move_fragment.cuh"

namespace attnd::cuda {
namespace {

template <DType kDType, TileSizes kSizes>
class MathGroup {
 public:
  using Block = HopperBlock<kDType, kSizes>;

  __device__ MathGroup(const HopperArguments& arguments, Block& block, int group)
      : arguments_(arguments), batch_(arguments.batch), block_(block), group_(group) {}

  __device__ __forceinline__ void Run() {
    if (group_ == kGroups - 1) PassTurn();
    while (true) {
      const int rows = AwaitWork();
      if (rows == kNoWork) return;
      if (HasRows(rows)) {
        AttendTiles();
      } else {
        SkipTile();
      }
    }
  }

 private:
  static constexpr int kKeys = Block::kKeys;
  static constexpr int kGroups = Block::kMathGroups;
  static constexpr int kRowGroups = Block::kRowGroups;
  static constexpr int kColumns = kSizes.value_size / kSizes.column_groups();
  // The weights that are worked out beside the warpgroup's own PV: as many as it has registers for.
  static constexpr int kEarly = Block::kHoldsQueries ? kKeys * 5 / 32 : 0;
  static constexpr int kTurnBarrier = 1;
  static constexpr int kGroupBarrier = kTurnBarrier + kGroups;

  struct Registers {
    PackedFragment<kDType, kSizes.key_size> queries;
    Fragment<kKeys> scores;
    OnlineSoftmax softmax;
    PackedFragment<kDType, kKeys> weights;
    Fragment<kColumns> out;
  };

  // Goes on from tile to tile while they have rows for this warpgroup.
  __device__ __forceinline__ void AttendTiles() {
    Registers r;
    BeginTile(r);
    KeyStep step = Multiply<false>(r);
    ReleaseHeldQueries();
    while (true) {
      const TileWork& work = block_.Work(item_);
      r.softmax = OnlineSoftmax(work.unit);
      r.out = {};
      do {
        if (!step.plain()) ApplyOptions(work, step, r.scores);
        r.softmax.Weigh(r.scores, r.weights, r.out);
        if (step.Is(KeyStep::kPadded)) [[unlikely]]
          ZeroPadding(work, step.key);
        if (step.Is(KeyStep::kLast)) break;
        step = TakeQuickSteps(work, r);
      } while (!step.Is(KeyStep::kNone));

      ++item_;
      const bool more = HasRows(AwaitWork());
      if (more) {
        BeginTile(r);
        step = Multiply<true>(r);
        ReleaseHeldQueries();
      } else {
        StartValues(r);
      }
      AwaitValues(r);
      Store(item_ - 1, r);
      if (!more) return;
    }
  }

  // The main loop, in which a softmax also overlaps the warpgroup's own PV. It returns the first
  // step that needs more than it does, with its scores ready, or kNone after the last.
  __device__ __forceinline__ KeyStep TakeQuickSteps(const TileWork& work, Registers& r) {
    // With three warpgroups, there are no registers for a mask. One of values would be kBiased.
    constexpr bool kQuickBits = Block::kStagesMask && kGroups < 3;
    constexpr uint32_t kBits = KeyStep::kStagedBits | KeyStep::kFetchesNext;
    while (true) {
      const KeyStep step = Multiply<true>(r);
      // A warp runs alone here, and waits out every branch. Constant flags leave none.
      const uint32_t flags = r.softmax.settled() ? step.flags & ~KeyStep::kLast : KeyStep::kNone;
      if (flags != 0) {
        if (flags == KeyStep::kEdge) {
          Apply(work, {step.key, KeyStep::kEdge}, r.scores, 0);
        } else if (kQuickBits && (flags & ~kBits) == 0) {
          Apply(work, {step.key, flags & kBits}, r.scores, KeyStep::kStagedBits);
        } else {
          AwaitValues(r);
          return step;
        }
      }
      if (!r.softmax.template TryToWeigh<kEarly>(r.scores, r.weights, [&] { AwaitValues(r); })) {
        return {step.key, step.flags & KeyStep::kLast};
      }
      if (step.Is(KeyStep::kLast)) return {0, KeyStep::kNone};
    }
  }

  __device__ __forceinline__ void BeginTile(Registers& r) {
    const TileWork& work = block_.Work(item_);
    if (Uniform(static_cast<int>(work.step_flags)) != 0) [[unlikely]] {
      const RowOptions options =
          RowOptions::For(work, FirstRow() + Lane() % 16, batch_.shape.q_heads);
      RowOptions* rows = block_.row_options[Warp()];
      __syncwarp();
      if (Lane() < 16) rows[Lane()] = options;
      __syncwarp();
      FetchMask(work, work.step_flags, work.first_key);
    }
    block_.q_ring.Await(item_);
    if constexpr (Block::kHoldsQueries)
      LoadFragment(r.queries, block_.q[block_.q_ring.Stage(item_)], FirstRow(), FreshLane());
  }

  // Only once a product has used them. An arrival does not wait for an ldmatrix that is under way.
  __device__ __forceinline__ void ReleaseHeldQueries() {
    if constexpr (Block::kHoldsQueries) block_.q_ring.Release(item_);
  }

  // One turn: the next tile of keys' scores, and with kAddsValues, the values of the one before.
  // It returns once the scores are there.
  template <bool kAddsValues>
  __device__ __forceinline__ KeyStep Multiply(Registers& r) {
    block_.k_ring.Await(key_tile_);
    const KeyStep listed = block_.steps[block_.k_ring.Stage(key_tile_)];
    const auto& keys = block_.k[block_.k_ring.Stage(key_tile_)];
    TakeTurn();
    if constexpr (Block::kHoldsQueries) {
      StartProductTransposed<false>(r.scores, r.queries, keys);
    } else {
      StartProductTransposed<kDType>(r.scores, block_.q[block_.q_ring.Stage(item_)],
                                     FirstRowOfGroup(), keys);
    }
    if constexpr (kAddsValues) StartValues(r);
    PassTurn();
    const KeyStep step = {Uniform(listed.key),
                          static_cast<uint32_t>(Uniform(static_cast<int>(listed.flags)))};
    AwaitProduct<kAddsValues ? 1 : 0>(r.scores);
    block_.k_ring.Release(key_tile_++, arguments_.paired);
    if (!Block::kHoldsQueries && step.Is(KeyStep::kLast)) block_.q_ring.Release(item_);
    return step;
  }

  __device__ __forceinline__ void StartValues(Registers& r) {
    block_.v_ring.Await(value_tile_);
    StartAddingProduct(r.out, r.weights, block_.v[block_.v_ring.Stage(value_tile_)],
                       FirstColumn() / kPanelColumns);
  }

  __device__ __forceinline__ void AwaitValues(Registers& r) {
    AwaitProduct<0>(r.out);
    block_.v_ring.Release(value_tile_++, arguments_.paired);
  }

  __device__ __forceinline__ void ApplyOptions(const TileWork& work, KeyStep step,
                                               Fragment<kKeys>& scores) {
    constexpr uint32_t kBias = KeyStep::kStagedValues | KeyStep::kBiased | KeyStep::kFetchesNext;
    if (Block::kStagesMask && step.flags == kBias)
      return Apply(work, {step.key, kBias}, scores, KeyStep::kStagedValues);
    Apply(work, step, scores, Uniform(static_cast<int>(work.step_flags)));
  }

  // `staged` says what the tile's mask is, for fetching more of it.
  __device__ __forceinline__ void Apply(const TileWork& work, KeyStep step, Fragment<kKeys>& scores,
                                        uint32_t staged) {
    ScoreOptions<kKeys> options(work, block_.row_options[Warp()], FirstRow(), step);
    if (step.Is(KeyStep::kFetchesOwn)) FetchMask(work, step.flags, step.key);
    if (!Block::kStagesMask || !step.Is(KeyStep::kStagedValues)) {
      options.template Alter<kDType>(scores);
    } else if constexpr (Block::kStagesMask) {
      block_.masks[Warp()].ScaleAndAdd(scores, work.sequence.scale);
    }
    options.FindVisible();
    if constexpr (Block::kStagesMask) {
      if (step.Is(KeyStep::kStagedBits)) block_.masks[Warp()].HideIn(options);
    }
    if (step.Is(KeyStep::kFetchesNext)) FetchMask(work, staged, step.key + kKeys);
    options.Hide(scores);
  }

  __device__ __forceinline__ void FetchMask(const TileWork& work, uint32_t flags, int key) {
    if constexpr (Block::kStagesMask) {
      // The last fetch may have gone unused.
      AwaitCopies<0>();
      const RowOptions* rows = block_.row_options[Warp()];
      auto& mask = block_.masks[Warp()];
      if ((flags & KeyStep::kStagedBits) != 0) mask.FetchBits(work.sequence, rows, key);
      if ((flags & KeyStep::kStagedValues) != 0) mask.FetchValues(work.sequence, rows, key);
    }
  }

  // In the values just weighed. Each warpgroup writes the same zeros, so none waits for another.
  __device__ __forceinline__ void ZeroPadding(const TileWork& work, int first_key) {
    const int row = (Warp() * kWarpSize + Lane()) & (kWarpgroupSize - 1);
    const bool padding = row < kKeys && IsPadding(work.sequence, first_key + row);
    block_.v_ring.Await(value_tile_);
    if (padding) block_.v[block_.v_ring.Stage(value_tile_)].ZeroRow(row);
    FenceSharedWrites();
    SyncNamed(kGroupBarrier + group_, kWarpgroupSize);
  }

  __device__ __forceinline__ void Store(uint32_t item, Registers& r) {
    const TileWork& work = block_.Work(item);
    const int first_row = FirstRow();
    if constexpr (Block::kStagesOut) {
      Barrier& written = block_.out_ring.Reserve(item);
      if (work.sequence.split_keys != 0) {
        StoreParts<kDType>(batch_.shape, work, first_row, 0, r.softmax, r.out);
      } else {
        float scales[2];
        FinishRows(batch_, work, first_row, 0, r.softmax, scales);
        // A row that saw no key is zero, whatever the values that it gave no weight.
        if (__any_sync(kAllLanes, scales[0] == 0 || scales[1] == 0)) [[unlikely]] {
          r.out.ForEach(
              [&](float& sum, int half, int /*i*/) { sum = scales[half] == 0 ? 0 : sum; });
        }
        r.out.ForEach([&](float& sum, int half, int /*i*/) { sum *= scales[half]; });
        PackedFragment<kDType, kColumns> packed;
        packed.Pack(r.out);
        StoreFragment(packed, block_.out, first_row, 0, FreshLane());
        FenceSharedWrites();
      }
      written.ArriveAsWarp();
    } else {
      StoreRows<kDType>(batch_, work, first_row, FirstColumn(), r.softmax, r.out);
    }
    block_.work_ring.Release(item);
  }

  // Keeps the rings and turns moving through a tile that has no rows for this warpgroup.
  __device__ __forceinline__ void SkipTile() {
    block_.q_ring.Await(item_);
    block_.q_ring.Release(item_);
    for (bool last = false; !last; ++key_tile_) {
      block_.k_ring.Await(key_tile_);
      last = __any_sync(kAllLanes, block_.steps[block_.k_ring.Stage(key_tile_)].Is(KeyStep::kLast));
      TakeTurn();
      PassTurn();
      block_.k_ring.Release(key_tile_, arguments_.paired);
      block_.v_ring.Await(key_tile_);
      block_.v_ring.Release(value_tile_++, arguments_.paired);
    }
    if constexpr (Block::kStagesOut) block_.out_ring.Reserve(item_).ArriveAsWarp();
    block_.work_ring.Release(item_++);
  }

  // Returns the tile's rows.
  __device__ __forceinline__ int AwaitWork() {
    block_.work_ring.Await(item_);
    return Uniform(block_.Work(item_).rows);
  }
  __device__ bool HasRows(int rows) const {
    return rows > (kRowGroups == 1 ? 0 : group_ * kWarpgroupRows);
  }

  // Among the math warps.
  __device__ static int Warp() { return FreshWarp() - 4; }
  // Where this warp's 16 rows and kColumns columns start.
  __device__ static int FirstRow() {
    return 16 * (kSizes.column_groups() == 1 ? Warp() : Warp() & 3);
  }
  __device__ int FirstRowOfGroup() const {
    // A constant would have ptxas keep a descriptor in registers for each 16 of Q's columns.
    if (kSizes.key_size > 128) return Warp() / (4 * kSizes.column_groups()) * kWarpgroupRows;
    return kRowGroups == 1 ? 0 : group_ * kWarpgroupRows;
  }
  __device__ int FirstColumn() const { return kSizes.column_groups() == 1 ? 0 : group_ * kColumns; }

  __device__ void TakeTurn() {
    if (kGroups > 1) SyncNamed(kTurnBarrier + group_, 2 * kWarpgroupSize);
  }
  __device__ void PassTurn() {
    if (kGroups == 1) return;
    ArriveNamed(kTurnBarrier + (group_ + 1 == kGroups ? 0 : group_ + 1), 2 * kWarpgroupSize);
  }

  const HopperArguments& arguments_;
  const AttentionBatch& batch_;
  Block& block_;
  int group_;
  // Positions in the rings: of the work, of the keys whose scores come next, and of the values.
  uint32_t item_ = 0;
  uint32_t key_tile_ = 0;
  uint32_t value_tile_ = 0;
};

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
  if (thread == 0) {
    PrefetchToL2(arguments.batch.tiles + Worker(arguments));
    constexpr int kMathWarps = Block::kMathWarps;
    block.work_ring.Init(kMathWarps + (Block::kStagesOut ? 1 : 0));
    block.q_ring.Init(kMathWarps);
    block.k_ring.Init(arguments.paired ? 2 * kMathWarps : kMathWarps);
    block.v_ring.Init(arguments.paired ? 2 * kMathWarps : kMathWarps);
    block.out_ring.Init(1, kMathWarps);
    block.next_wanted.Init(1);
    block.claim_passed.Init(1);
    FenceBarrierInit();
  }
  // No load reaches these rows. What they held is never stored, but could slow their warp down.
  if (thread >= arguments.block_queries * arguments.tile.heads && thread < kSizes.rows) {
    for (auto& q : block.q) q.ZeroRow(thread);
    FenceSharedWrites();
  }
  if (arguments.paired) {
    ArriveInCluster(false);
    WaitForCluster();
  }
  AwaitPreviousKernel();
  __syncthreads();

  if (warp < 4) {
    GiveUpRegisters<Block::kProducerRegisters>();
    if (warp == 0 && ElectOne()) PlanTiles(arguments, block);
    if (warp == 1 && ElectOne()) LoadKeys(arguments, block);
    if (warp == 2 && ElectOne()) LoadQueriesAndValues(arguments, block);
    if (warp == 3 && arguments.prefetches && ElectOne()) PrefetchInputs(arguments.batch);
    if constexpr (Block::kStagesOut) {
      if (warp == 3) StoreTiles(arguments, block);
    }
  } else {
    ClaimRegisters<Block::kMathRegisters>();
    MathGroup<kDType, kSizes>(arguments, block, warp / 4 - 1).Run();
    // Until here, the other block may arrive on this one's barriers.
    if (arguments.paired) {
      ArriveInCluster(false);
      WaitForCluster();
    }
  }
}

// What memory delivers while a block starts.
constexpr int64_t kMaxPrefetchedBytes = 8 << 20;

template <DType kDType, typename Entry>
cudaError_t Launch(const AttentionBatch& batch, TileShape tile, int workers, bool paired,
                   cudaStream_t stream) {
  constexpr TileSizes kSizes = Entry::kSizes;
  using Block = HopperBlock<kDType, kSizes>;
  static_assert(kSizes.blocks * (sizeof(Block) + 1024) <= kMaxSharedBytes + 1024);
  const AttentionShape& shape = batch.shape;
  const int blocks = paired ? 2 : 1;
  HopperArguments arguments = {
      .batch = batch, .tile = tile, .block_queries = tile.queries / blocks, .paired = paired};
  const HeadTensor q = {batch.q, batch.q_rows, shape.q_heads, shape.key_size, shape.key_pitch()};
  const HeadTensor out = {batch.out, batch.q_rows, shape.q_heads, shape.value_pitch(),
                          shape.value_pitch()};
  for (const cudaError_t error :
       {MakeClippedMap(q, arguments.block_queries, tile.heads, arguments.q),
        MakeClippedMap(out, arguments.block_queries, tile.heads, arguments.out),
        arguments.k.Init(batch.kv.keys, batch, q, Block::kKeys, paired),
        arguments.v.Init(batch.kv.values, batch, q, Block::kKeys, paired)}) {
    if (error != cudaSuccess) return error;
  }
  const int tail = batch.tile_count % workers;
  const bool cuts = tail * Block::kRowGroups <= workers && kWarpgroupRows % tile.heads == 0;
  arguments.whole_tiles = batch.tile_count - (cuts ? tail : 0);
  arguments.claims = arguments.whole_tiles + (cuts ? tail * Block::kRowGroups : 0);
  const int64_t input_bytes =
      ByteCount(kDType, int64_t{batch.q_rows} * shape.q_heads * shape.key_pitch()) +
      int64_t{batch.kv_rows} * shape.kv_heads * shape.page().token_bytes();
  arguments.prefetches = input_bytes <= kMaxPrefetchedBytes;
  return LaunchDependent(HopperAttention<kDType, Entry>,
                         blocks * std::min<uint32_t>(workers, arguments.claims), Block::kThreads,
                         sizeof(Block), stream, arguments, blocks);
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
