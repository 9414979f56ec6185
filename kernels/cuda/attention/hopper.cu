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
#include <type_traits>

#include "kernels/cuda/attention/hopper_block.cuh"
#include "kernels/cuda/attention/hopper_producer.cuh"
#include "kernels/cuda/attention/hopper_wide.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/prefetch_tables.cuh"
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
  // The flags of the commonest steps that hide keys, and of those with a bias.
  static constexpr uint32_t kHides = KeyStep::kEdge | (kKeys == 128 ? KeyStep::kMaskBits : 0);
  static constexpr uint32_t kBias =
      KeyStep::kStagedValues | KeyStep::kBiased | KeyStep::kFetchesNext;
  // Whether there are registers in which to let those bits arrive while the scores do.
  static constexpr bool kHoldsMaskBits = kKeys == 128 && kGroups < 3;
  static constexpr int kTurnBarrier = 1;
  static constexpr int kGroupBarrier = kTurnBarrier + kGroups;

  struct Registers {
    std::conditional_t<Block::kWide, WideQueries<kDType>, PackedFragment<kDType, kSizes.key_size>>
        queries;
    Fragment<kKeys> scores;
    // As far as kHides goes.
    Visible visible;
    uint4 mask_bits[2];
    OnlineSoftmax softmax;
    PackedFragment<kDType, kKeys> weights;
    Fragment<kColumns> out;
  };

  // Goes on from tile to tile while they have rows for this warpgroup.
  __device__ __forceinline__ void AttendTiles() {
    Registers r;
    KeyStep step = BeginTile<false>(r);
    while (true) {
      const TileWork& work = block_.Work(item_);
      r.softmax = OnlineSoftmax(work.unit);
      r.out = {};
      do {
        if (!step.plain()) ApplyOptions(work, step, r);
        r.softmax.Weigh(r.scores, r.weights, r.out);
        if (step.Is(KeyStep::kPadded)) [[unlikely]]
          ZeroPadding(work, step.key);
        if (step.Is(KeyStep::kLast)) break;
        step = TakeQuickSteps(work, r);
      } while (!step.Is(KeyStep::kNone));

      ++item_;
      const bool more = HasRows(AwaitWork());
      if (more) {
        step = BeginTile<true>(r);
      } else {
        StartValues(r);
      }
      Store(item_ - 1, r);
      if (!more) return;
    }
  }

  // The main loop, in which a softmax also overlaps the warpgroup's own PV. It returns the first
  // step that needs more than it does, with its scores ready, or kNone after the last.
  __device__ __forceinline__ KeyStep TakeQuickSteps(const TileWork& work, Registers& r) {
    while (true) {
      const KeyStep step = Multiply<true>(r, [] {});
      // A warp runs alone here, and waits out every branch.
      const uint32_t flags = r.softmax.settled() ? step.flags & ~KeyStep::kLast : KeyStep::kNone;
      if (flags != 0) [[unlikely]] {
        if ((flags & ~kHides) == 0) {
          AddMaskBits(step, r);
          r.visible.Hide(r.scores);
        } else if (IsStagedBias(work, flags)) {
          ApplyStagedBias(work, step, r.scores);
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

  // A tile's first turn.
  template <bool kAddsValues>
  __device__ __forceinline__ KeyStep BeginTile(Registers& r) {
    const TileWork& work = block_.Work(item_);
    block_.q_ring.Await(item_);
    if constexpr (Block::kHoldsQueries)
      LoadFragment(r.queries, block_.q[block_.q_ring.Stage(item_)], FirstRow(), FreshLane());
    if constexpr (Block::kWide) r.queries.Load(block_.q[0], group_, FirstRow());
    const KeyStep step = Multiply<kAddsValues>(r, [&] {
      const auto flags = static_cast<uint32_t>(Uniform(static_cast<int>(work.step_flags)));
      if ((flags & (KeyStep::kMaskBits | KeyStep::kBiased)) == 0) [[likely]]
        return;
      const RowOptions options =
          RowOptions::For(work, FirstRow() + Lane() % 16, batch_.shape.q_heads);
      RowOptions* rows = block_.row_options[Warp()];
      __syncwarp();
      if (Lane() < 16) rows[Lane()] = options;
      __syncwarp();
      if ((flags & KeyStep::kStagedValues) != 0) FetchBias(work, work.first_key);
    });
    // Only once a product has used them. An arrival does not wait for an ldmatrix that is under
    // way.
    if constexpr (Block::kHoldsQueries) block_.q_ring.Release(item_);
    return step;
  }

  // One turn: the next tile of keys' scores, and with kAddsValues, the values of the one before.
  // It returns once the scores are there. The second product cannot start until the first is nearly
  // done, which leaves time for `meanwhile()`, and to find what is visible.
  template <bool kAddsValues>
  __device__ __forceinline__ KeyStep Multiply(Registers& r, auto meanwhile) {
    block_.k_ring.Await(key_tile_);
    const KeyStep listed = block_.steps[block_.k_ring.Stage(key_tile_)];
    const auto& keys = block_.k[block_.k_ring.Stage(key_tile_)];
    TakeTurn();
    if constexpr (Block::kHoldsQueries) {
      StartProductTransposed<false>(r.scores, r.queries, keys);
    } else if constexpr (Block::kWide) {
      r.queries.StartHalfScores(r.scores, block_.q[0], keys, group_);
    } else {
      StartProductTransposed<kDType>(r.scores, block_.q[block_.q_ring.Stage(item_)],
                                     FirstRowOfGroup(), keys);
    }
    const KeyStep step = {Uniform(listed.key),
                          static_cast<uint32_t>(Uniform(static_cast<int>(listed.flags)))};
    if constexpr (!kAddsValues) PassTurn();
    meanwhile();
    StartFindingVisible(step, r);
    if constexpr (kAddsValues) {
      StartValues(r);
      PassTurn();
    }
    AwaitProduct<kAddsValues ? 1 : 0>(r.scores);
    if constexpr (Block::kWide) {
      r.queries.AddOtherHalf(r.scores, block_.q[0], group_, FirstRow(), swaps_++ % 2,
                             kGroupBarrier + kGroups + FirstRow() / 16);
    }
    ReleaseKeys();
    if (!Block::kHoldsQueries && step.Is(KeyStep::kLast)) {
      if constexpr (Block::kWide) FenceSharedWrites();
      block_.q_ring.Release(item_);
    }
    return {step.key, step.flags & ~KeyStep::kPrefetchesBits};
  }

  __device__ __forceinline__ void ReleaseKeys() {
    if (!Block::KeysAreValues(arguments_))
      block_.k_ring.Release(key_tile_, Block::Paired(arguments_));
    key_tile_ += Block::RingStep(arguments_);
  }

  __device__ __forceinline__ void ReleaseValues() {
    block_.ValueRing().Release(value_tile_, Block::Paired(arguments_));
    value_tile_ += Block::RingStep(arguments_);
  }

  __device__ __forceinline__ void StartValues(Registers& r) {
    block_.ValueRing().Await(value_tile_);
    StartAddingProduct(r.out, r.weights, block_.ValuesAt(value_tile_),
                       FirstColumn() / kPanelColumns);
  }

  __device__ __forceinline__ void AwaitValues(Registers& r) {
    AwaitProduct<0>(r.out);
    ReleaseValues();
  }

  __device__ __forceinline__ void StartFindingVisible(KeyStep step, Registers& r) {
    r.visible = {UINT32_MAX, UINT32_MAX};
    r.mask_bits[0] = r.mask_bits[1] = {};
    if (!step.Is(kHides | KeyStep::kPrefetchesBits)) return;
    const ScoreOptions<kKeys> options = Options(block_.Work(item_), {step.key, KeyStep::kEdge});
    if (step.Is(KeyStep::kPrefetchesBits)) options.PrefetchNextMaskBits();
    if (step.Is(kHides & KeyStep::kMaskBits)) options.LoadMaskBits(r.mask_bits);
    if (step.Is(KeyStep::kEdge)) r.visible = options.FindVisible();
    if (!kHoldsMaskBits && step.Is(kHides & KeyStep::kMaskBits)) r.visible.AddMaskBits(r.mask_bits);
  }

  __device__ __forceinline__ static void AddMaskBits(KeyStep step, Registers& r) {
    if (kHoldsMaskBits && step.Is(KeyStep::kMaskBits)) r.visible.AddMaskBits(r.mask_bits);
  }

  __device__ __forceinline__ void ApplyOptions(const TileWork& work, KeyStep step, Registers& r) {
    // The common cases come apart, as each branch in the general one leads to code that is cold.
    const uint32_t flags = step.flags & ~KeyStep::kLast;
    if (IsStagedBias(work, flags)) return ApplyStagedBias(work, step, r.scores);
    // NOLINTNEXTLINE(readability-inconsistent-ifelse-braces): it stumbles on the attribute.
    if ((flags & ~kHides) != 0) [[unlikely]] {
      const ScoreOptions<kKeys> options = Options(work, step);
      if (IsStagedBias(work, 0)) {
        if (step.Is(KeyStep::kFetchesOwn)) FetchBias(work, step.key);
        ApplyStagedBias(work, step, r.scores);
      } else {
        options.template Alter<kDType>(r.scores);
      }
      if (!step.hides()) return;
      // Finding it again leaves Alter more registers.
      r.visible = options.FindVisible();
    } else {
      AddMaskBits(step, r);
    }
    r.visible.Hide(r.scores);
  }

  __device__ __forceinline__ ScoreOptions<kKeys> Options(const TileWork& work, KeyStep step) {
    return {work, block_.row_options[Warp()], FirstRow(), step};
  }

  __device__ __forceinline__ static bool IsStagedBias(const TileWork& work, uint32_t flags) {
    if (!Block::kStagesBias || (flags & ~kBias) != 0) return false;
    return (flags & KeyStep::kStagedValues) != 0 ||
           (Uniform(static_cast<int>(work.step_flags)) & KeyStep::kStagedValues) != 0;
  }

  // For any step of a tile that has one, though it may add nothing.
  __device__ __forceinline__ void ApplyStagedBias(const TileWork& work, KeyStep step,
                                                  Fragment<kKeys>& scores) {
    if constexpr (Block::kStagesBias) {
      const float scale = work.sequence.scale;
      if (step.Is(KeyStep::kStagedValues)) {
        block_.biases[Warp()].ScaleAndAdd(scores, scale);
      } else {
        scores.ForEach([&](float& score, int /*half*/, int /*i*/) { score *= scale; });
      }
      if (step.Is(KeyStep::kFetchesNext)) FetchBias(work, step.key + kKeys);
    }
  }

  __device__ __forceinline__ void FetchBias(const TileWork& work, int key) {
    if constexpr (Block::kStagesBias) {
      // The last fetch may have gone unused.
      AwaitCopies<0>();
      block_.biases[Warp()].Fetch(work.sequence, block_.row_options[Warp()], key);
    }
  }

  // In the values just weighed. Each warpgroup writes the same zeros, so none waits for another.
  __device__ __forceinline__ void ZeroPadding(const TileWork& work, int first_key) {
    const int row = (Warp() * kWarpSize + Lane()) & (kWarpgroupSize - 1);
    const bool padding = row < kKeys && IsPadding(work.sequence, first_key + row);
    block_.ValueRing().Await(value_tile_);
    if (padding) block_.ValuesAt(value_tile_).ZeroRow(row);
    FenceSharedWrites();
    SyncNamed(kGroupBarrier + group_, kWarpgroupSize);
  }

  // Once the last PV has started.
  __device__ __forceinline__ void Store(uint32_t item, Registers& r) {
    const TileWork& work = block_.Work(item);
    const int first_row = FirstRow();
    if constexpr (Block::kStagesOut) {
      // The usual case needs only these, which are worked out beside that product.
      const float sums[2] = {r.softmax.Sum(0), r.softmax.Sum(1)};
      float scales[2] = {1 / sums[0], 1 / sums[1]};
      const bool unusual =
          __any_sync(kAllLanes, (sums[0] == 0) | (sums[1] == 0) | (work.sequence.split_keys != 0) |
                                    (batch_.lse != nullptr) | (work.sequence.sinks != nullptr));
      Barrier& written = block_.out_ring.Reserve(item);
      const int lane = FreshLane();
      AwaitValues(r);
      // NOLINTNEXTLINE(readability-inconsistent-ifelse-braces): it stumbles on the attribute.
      if (unusual && work.sequence.split_keys != 0) [[unlikely]] {
        StoreParts<kDType>(batch_, work, first_row, 0, r.softmax, r.out);
      } else {
        if (unusual) [[unlikely]] {
          FinishRows(batch_, work, first_row, 0, r.softmax, scales);
          // A row that saw no key is zero, whatever the values that it gave no weight.
          r.out.ForEach(
              [&](float& sum, int half, int /*i*/) { sum = scales[half] == 0 ? 0 : sum; });
        }
        r.out.ForEach([&](float& sum, int half, int /*i*/) { sum *= scales[half]; });
        PackedFragment<kDType, kColumns> packed;
        packed.Pack(r.out);
        StoreFragment(packed, block_.out, first_row, 0, lane);
      }
      written.ArriveAsWarp();
    } else {
      AwaitValues(r);
      StoreRows<kDType>(batch_, work, first_row, FirstColumn(), r.softmax, r.out);
    }
    block_.work_ring.Release(item);
  }

  // Keeps the rings and turns moving through a tile that has no rows for this warpgroup.
  __device__ __forceinline__ void SkipTile() {
    block_.q_ring.Await(item_);
    block_.q_ring.Release(item_);
    for (bool last = false; !last;) {
      block_.k_ring.Await(key_tile_);
      last = __any_sync(kAllLanes, block_.steps[block_.k_ring.Stage(key_tile_)].Is(KeyStep::kLast));
      TakeTurn();
      PassTurn();
      ReleaseKeys();
      block_.ValueRing().Await(value_tile_);
      ReleaseValues();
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
    if (kSizes.key_size > 128) return Warp() / 4 * kWarpgroupRows;
    return kRowGroups == 1 ? 0 : group_ * kWarpgroupRows;
  }
  __device__ int FirstColumn() const { return kSizes.column_groups() == 1 ? 0 : group_ * kColumns; }

  __device__ void TakeTurn() {
    if (kRowGroups > 1) SyncNamed(kTurnBarrier + group_, 2 * kWarpgroupSize);
  }
  __device__ void PassTurn() {
    if (kRowGroups == 1) return;
    ArriveNamed(kTurnBarrier + (group_ + 1 == kGroups ? 0 : group_ + 1), 2 * kWarpgroupSize);
  }

  const HopperArguments& arguments_;
  const AttentionBatch& batch_;
  Block& block_;
  int group_;
  // Positions in the rings: of the work, of the keys whose scores come next, and of the values.
  uint32_t item_ = 0;
  uint32_t key_tile_ = 0;
  uint32_t value_tile_ = Block::RingStep(arguments_) - 1;
  uint32_t swaps_ = 0;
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
  if (warp == 3 && arguments.prefetches && ElectOne()) PrefetchInputs(arguments.batch);
  if (warp == 4 && ElectOne()) {
    constexpr int kMathWarps = Block::kMathWarps;
    block.work_ring.Init(kMathWarps + (Block::kStagesOut ? 1 : 0));
    block.q_ring.Init(kMathWarps);
    block.k_ring.Init(Block::Paired(arguments) ? 2 * kMathWarps : kMathWarps);
    block.v_ring.Init(Block::Paired(arguments) ? 2 * kMathWarps : kMathWarps);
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
    if (warp == 0 && ElectOne()) PlanTiles(arguments, block);
    if (warp == 1 && ElectOne()) LoadKeys(arguments, block);
    if (warp == 2 && ElectOne()) LoadQueriesAndValues(arguments, block);
    if constexpr (Block::kStagesOut) {
      if (warp == 3) StoreTiles(arguments, block);
    }
  } else {
    ClaimRegisters<Block::kMathRegisters>();
    MathGroup<kDType, kSizes>(arguments, block, warp / 4 - 1).Run();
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
  const int tail = batch.tile_count % workers;
  const bool cuts = tail * Block::kRowGroups <= workers && kWarpgroupRows % tile.heads == 0;
  arguments.whole_tiles = batch.tile_count - (cuts ? tail : 0);
  arguments.claims = arguments.whole_tiles + (cuts ? tail * Block::kRowGroups : 0);
  const int64_t input_bytes =
      ByteCount(kDType, int64_t{batch.q_rows} * shape.q_heads * shape.key_pitch()) +
      int64_t{batch.kv_rows} * shape.kv_heads * shape.page().token_bytes();
  arguments.prefetches = input_bytes <= kMaxPrefetchedBytes;
  return LaunchKernel(HopperAttention<kDType, Entry>,
                      {blocks * std::min<uint32_t>(workers, arguments.claims), Block::kThreads,
                       sizeof(Block), true, blocks},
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
