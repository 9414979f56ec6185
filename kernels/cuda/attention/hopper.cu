// Flash attention for Hopper, in float16 and bfloat16.
//
// Blocks are persistent, and take tiles from the batch's list until none are left.
//   warpgroup 0   one thread claims and plans the tiles; another loads Q, and the K and V that
//                 the mask does not hide whole, into rings in shared memory
//   the others    64 rows each: S = QK^T, P = online softmax of S, O += PV
// A math warpgroup starts the next S together with the last PV, and the warpgroups take turns at
// doing so. One's softmax thus runs while the tensor cores work for the others.
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/attention/kv_loaders.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/staged_bias.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/attention/tile_sizes.h"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/sync.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace attnd::cuda {
namespace {

template <DType kDType, TileSizes kSizes>
struct Tiles {
  static constexpr int kKeys = kSizes.keys;
  static constexpr int kWorkStages = 3;
  static constexpr int kQueryStages = kSizes.key_size <= 128 ? 2 : 1;
  static constexpr int kKeyStages = kSizes.key_size == 64 ? 3 : 2;
  static constexpr bool kStagesBias = kSizes.key_size <= 128;
  static constexpr int kRowGroups = kSizes.rows / kWarpgroupRows;
  static constexpr int kMathGroups = kRowGroups * kSizes.column_groups();
  static constexpr int kMathWarps = kMathGroups * kWarpgroupSize / kWarpSize;
  static constexpr int kThreads = (1 + kMathGroups) * kWarpgroupSize;
  // What the block starts with, redistributed in multiples of 8.
  static constexpr int kRegisters = 65536 / kSizes.blocks / kThreads / 8 * 8 * (1 + kMathGroups);
  static constexpr int kMinProducerRegisters = kKeys <= 64 && kRegisters >= 256 ? 56 : 24;
  static constexpr int kMathRegisters = (kRegisters - kMinProducerRegisters) / kMathGroups / 8 * 8;
  static constexpr int kProducerRegisters = kRegisters - kMathGroups * kMathRegisters;
  using Bias = StagedBias<kDType, kKeys>;

  SharedTile<kSizes.rows, kSizes.key_size> q[kQueryStages];
  SharedTile<kKeys, kSizes.key_size> k[kKeyStages];
  SharedTile<kKeys, kSizes.value_size> v[kKeyStages];
  std::conditional_t<kStagesBias, Bias, std::byte> bias[kMathWarps];
  RowOptions row_options[kMathWarps][16];
  TileWork work[kWorkStages];
  // Each comes with its tile of K.
  KeyStep steps[kKeyStages];
  Ring<kWorkStages> work_ring;
  Ring<kQueryStages> q_ring;
  Ring<kKeyStages> k_ring;
  Ring<kKeyStages> v_ring;
  Barrier next_wanted;
};

struct Arguments {
  CUtensorMap q;
  TmaLoader k;
  TmaLoader v;
  AttentionBatch batch;
  TileShape tile;
  // The tiles of a last wave that would leave most blocks idle are cut into strips, one for each
  // warpgroup's rows. Blocks claim the whole tiles and then the strips.
  uint32_t whole_tiles;
  uint32_t claims;
};

// Run by one thread. It claims a tile only when the producer is near the end of the one before, as
// one claimed sooner might have found an idle block.
template <DType kDType, TileSizes kSizes>
__device__ __forceinline__ void PlanTiles(const Arguments& arguments,
                                          Tiles<kDType, kSizes>& shared) {
  using Shared = Tiles<kDType, kSizes>;
  const AttentionBatch& batch = arguments.batch;
  uint32_t item = 0;
  // Every claim is followed by one more, so the last wraps the counter back to 0.
  for (uint32_t claim = blockIdx.x;;
       claim = gridDim.x + atomicInc(batch.tile_counter, arguments.claims - 1)) {
    Barrier& work_ready = shared.work_ring.Reserve(item);
    TileWork& work = shared.work[shared.work_ring.Stage(item)];
    if (claim >= arguments.claims) {
      work.rows = 0;
      work_ready.Arrive();
      return;
    }
    const bool whole = Shared::kRowGroups == 1 || claim < arguments.whole_tiles;
    const uint32_t strip = claim - arguments.whole_tiles;
    const AttentionTile tile =
        batch.tiles[whole ? claim : arguments.whole_tiles + strip / Shared::kRowGroups];
    work.sequence = batch.sequences[tile.sequence];
    work.Plan<Shared::kKeys>(tile, arguments.tile);
    if constexpr (kSizes.splits()) work.RestrictToSplit(tile.split);
    if (!whole) {
      work.RestrictToRows(strip % Shared::kRowGroups * kWarpgroupRows, kWarpgroupRows);
      if (work.rows <= 0) continue;
    }
    if (Shared::kStagesBias && Shared::Bias::Takes(work.sequence)) {
      work.step_flags ^= KeyStep::kMaskValues | KeyStep::kStaged;
    }
    work_ready.Arrive();
    shared.next_wanted.Wait(item++ % 2);
  }
}

// Run by one thread.
template <DType kDType, TileSizes kSizes>
class Producer {
 public:
  using Shared = Tiles<kDType, kSizes>;

  __device__ Producer(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), batch_(arguments.batch), shared_(shared) {}

  __device__ __forceinline__ void Run() {
    for (uint32_t item = 0;; ++item) {
      shared_.work_ring.Await(item);
      const TileWork& work = shared_.work[shared_.work_ring.Stage(item)];
      if (work.rows == 0) return;
      kv_head_ = work.first_head / batch_.shape.group_size();
      int key = work.FirstVisible<kKeys>();
      bool asked = false;
      const auto ask_if = [&](bool near_end) {
        if (near_end && !asked) shared_.next_wanted.Arrive();
        asked |= near_end;
      };
      ask_if(work.end_key - key <= kKeysAhead);
      int next = LoadKeys(work, key_tile_, key);
      shared_.q[shared_.q_ring.Stage(item)].Load(arguments_.q,
                                                 work.sequence.q_row + work.first_query,
                                                 work.first_head, shared_.q_ring.Reserve(item));
      // Keys run one tile ahead of values, as the products do.
      while (next < work.end_key) {
        ask_if(work.end_key - key <= kKeysAhead);
        const int after = LoadKeys(work, key_tile_ + 1, next);
        LoadValues(work, key);
        key = next;
        next = after;
      }
      ask_if(true);
      LoadValues(work, key);
    }
  }

 private:
  static constexpr int kKeys = Shared::kKeys;
  // Claiming and planning a tile take about as long as this many keys.
  static constexpr int kKeysAhead = 4 * kKeys;

  // Returns the start of the next visible tile.
  __device__ __forceinline__ int LoadKeys(const TileWork& work, uint32_t number, int key) {
    const int next = work.SkipHidden<kKeys>(key + kKeys);
    KeyStep step = work.StepAt<kKeys>(key);
    if (next >= work.end_key) step.flags |= KeyStep::kLast;
    Barrier& arrival = shared_.k_ring.Reserve(number);
    const uint32_t stage = shared_.k_ring.Stage(number);
    shared_.steps[stage] = step;
    arguments_.k.Load(shared_.k[stage], work.sequence, kv_head_, key, arrival);
    return next;
  }

  __device__ __forceinline__ void LoadValues(const TileWork& work, int key) {
    Barrier& arrival = shared_.v_ring.Reserve(key_tile_);
    arguments_.v.Load(shared_.v[shared_.v_ring.Stage(key_tile_++)], work.sequence, kv_head_, key,
                      arrival);
  }

  const Arguments& arguments_;
  const AttentionBatch& batch_;
  Shared& shared_;
  int kv_head_ = 0;
  uint32_t key_tile_ = 0;
};

template <DType kDType, TileSizes kSizes>
class MathGroup {
 public:
  using Shared = Tiles<kDType, kSizes>;

  __device__ MathGroup(const AttentionBatch& batch, Shared& shared, int group)
      : batch_(batch), shared_(shared), group_(group) {}

  __device__ __forceinline__ void Run() {
    if (group_ == kGroups - 1) PassTurn();
    for (;; ++item_) {
      shared_.work_ring.Await(item_);
      const TileWork& work = shared_.work[shared_.work_ring.Stage(item_)];
      const int rows = Uniform(work.rows);
      if (rows == 0) return;
      if (kRowGroups == 1 || group_ * kWarpgroupRows < rows) {
        Attend(work);
      } else {
        SkipTile();
      }
      __syncwarp();
      shared_.work_ring.Release(item_);
    }
  }

 private:
  static constexpr int kKeys = Shared::kKeys;
  static constexpr int kGroups = Shared::kMathGroups;
  static constexpr int kRowGroups = Shared::kRowGroups;
  static constexpr int kColumns = kSizes.value_size / kSizes.column_groups();
  // Two warpgroups fall into step by themselves, and barriers would cost them 3%.
  static constexpr bool kTakesTurns = kGroups > 2;
  static constexpr int kTurnBarrier = 1;
  static constexpr int kGroupBarrier = kTurnBarrier + kGroups;

  struct Registers {
    OnlineSoftmax softmax;
    Fragment<kColumns> out;
    Fragment<kKeys> scores;
    PackedFragment<kDType, kKeys> weights;
  };

  __device__ __forceinline__ void Attend(const TileWork& work) {
    if (work.step_flags != 0) PrepareRowOptions(work);
    Registers r = {.softmax = OnlineSoftmax(work.unit)};
    shared_.q_ring.Await(item_);
    const KeyStep first = AwaitStep(key_tile_);
    FetchBias(work, first);
    StartScores(r);
    KeyStep step = WeighScores<false, 0>(r, work, first);
    r.weights.Pack(r.scores);
    if (first.Is(KeyStep::kPadded)) ZeroPadding(work, first.key);

    while (true) {
      while (step.plain()) step = Step<true>(r, work, step);
      if (step.Is(KeyStep::kNone)) break;
      step = Step<false>(r, work, step);
    }

    StartValues(r, key_tile_);
    AwaitProduct<0>(r.out);
    shared_.v_ring.Release(key_tile_++);
    if (kSizes.splits() && work.sequence.split_keys != 0) {
      StoreParts(batch_.shape, work, FirstRow(), FirstColumn(), r.softmax, r.out);
    } else {
      StoreRows<kDType>(batch_, work, FirstRow(), FirstColumn(), r.softmax, r.out);
    }
  }

  // Weighs a tile of keys while the values of the tile before are added up. Returns the next.
  template <bool kPlain>
  __device__ __forceinline__ KeyStep Step(Registers& r, const TileWork& work, KeyStep step) {
    const uint32_t previous = key_tile_++;
    TakeTurn();
    StartScores(r);
    StartValues(r, previous);
    PassTurn();
    const KeyStep next = WeighScores<kPlain, 1>(r, work, step);
    AwaitProduct<0>(r.out);
    shared_.v_ring.Release(previous);
    r.weights.Pack(r.scores);
    r.softmax.Rescale(r.out);
    if (!kPlain && step.Is(KeyStep::kPadded)) ZeroPadding(work, step.key);
    return next;
  }

  template <bool kPlain, int kLaterProducts>
  __device__ __forceinline__ KeyStep WeighScores(Registers& r, const TileWork& work, KeyStep step) {
    const bool last = step.Is(KeyStep::kLast);
    ScoreOptions<kKeys> options(work, shared_.row_options[Warp()], FirstRow(), step);
    // With three warpgroups, the options need the registers that PV is reading.
    constexpr bool kShortOfRegisters = !kPlain && kGroups == 3;
    if (!kPlain && !kShortOfRegisters) options.FindVisible();
    AwaitProduct<kShortOfRegisters ? 0 : kLaterProducts>(r.scores);
    if (kShortOfRegisters) options.FindVisible();
    shared_.k_ring.Release(key_tile_);
    if (last) shared_.q_ring.Release(item_);
    if constexpr (!kPlain) {
      if (!AddStagedBias(work, step, r.scores)) options.Alter(r.scores);
      options.Hide(r.scores);
      if (Shared::kStagesBias && !last && step.Is(KeyStep::kBiased))
        FetchBias(work, AwaitStep(key_tile_ + 1));
    }
    r.softmax.Weigh(r.scores, !kPlain && step.Is(KeyStep::kBiased));
    // Waiting here also ends the basic block. Without that, ptxas moves the wait for PV ahead of
    // the exponentials, which are meant to overlap it.
    return last ? KeyStep{0, KeyStep::kNone} : AwaitStep(key_tile_ + 1);
  }

  // Keeps the rings and turns moving through a tile that has no rows for this warpgroup.
  __device__ __forceinline__ void SkipTile() {
    shared_.q_ring.Await(item_);
    shared_.q_ring.Release(item_);
    while (true) {
      const KeyStep step = AwaitStep(key_tile_);
      shared_.k_ring.Release(key_tile_);
      shared_.v_ring.Await(key_tile_);
      shared_.v_ring.Release(key_tile_++);
      if (step.Is(KeyStep::kLast)) return;
      TakeTurn();
      PassTurn();
    }
  }

  __device__ __forceinline__ KeyStep AwaitStep(uint32_t key_tile) {
    shared_.k_ring.Await(key_tile);
    const KeyStep step = shared_.steps[shared_.k_ring.Stage(key_tile)];
    return {Uniform(step.key), static_cast<uint32_t>(Uniform(static_cast<int>(step.flags)))};
  }

  __device__ __forceinline__ void StartScores(Registers& r) {
    StartProductTransposed<kDType>(r.scores, shared_.q[shared_.q_ring.Stage(item_)],
                                   FirstRowOfGroup(), shared_.k[shared_.k_ring.Stage(key_tile_)]);
  }

  __device__ __forceinline__ void StartValues(Registers& r, uint32_t key_tile) {
    shared_.v_ring.Await(key_tile);
    StartAddingProduct(r.out, r.weights, shared_.v[shared_.v_ring.Stage(key_tile)],
                       FirstColumn() / kPanelColumns);
  }

  __device__ __forceinline__ void FetchBias(const TileWork& work, KeyStep step) {
    if constexpr (Shared::kStagesBias) {
      if (!step.Is(KeyStep::kStaged)) return;
      shared_.bias[Warp()].Fetch(work.sequence, shared_.row_options[Warp()], step.key);
    }
  }

  __device__ __forceinline__ bool AddStagedBias(const TileWork& work, KeyStep step,
                                                Fragment<kKeys>& scores) {
    if (!Shared::kStagesBias || !step.Is(KeyStep::kStaged)) return false;
    if constexpr (Shared::kStagesBias) {
      shared_.bias[Warp()].ScaleAndAdd(scores, work.sequence.scale);
    }
    return true;
  }

  // In the current tile of values. Each warpgroup writes the same zeros, so none waits for another.
  __device__ __forceinline__ void ZeroPadding(const TileWork& work, int first_key) {
    const int row = (Warp() * kWarpSize + Lane()) & (kWarpgroupSize - 1);
    const bool padding = row < kKeys && IsPadding(work.sequence, first_key + row);
    shared_.v_ring.Await(key_tile_);
    if (padding) shared_.v[shared_.v_ring.Stage(key_tile_)].ZeroRow(row);
    FenceSharedWrites();
    SyncNamed(kGroupBarrier + group_, kWarpgroupSize);
  }

  __device__ __forceinline__ void PrepareRowOptions(const TileWork& work) {
    const RowOptions options =
        RowOptions::For(work, FirstRow() + Lane() % 16, batch_.shape.q_heads);
    shared_.row_options[Warp()][Lane() % 16] = options;
    __syncwarp();
  }

  // Among the math warps.
  __device__ static int Warp() { return FreshWarp() - 4; }
  // Where this warp's 16 rows and kColumns columns start.
  __device__ static int FirstRow() {
    return 16 * (kSizes.column_groups() == 1 ? Warp() : Warp() & 3);
  }
  __device__ int FirstRowOfGroup() const {
    // A constant would have ptxas keep a descriptor in registers for each 16 of Q's 576 columns.
    if (kSizes.column_groups() > 1) return Warp() / 8 * kWarpgroupRows;
    return kRowGroups == 1 ? 0 : group_ * kWarpgroupRows;
  }
  __device__ int FirstColumn() const { return kSizes.column_groups() == 1 ? 0 : group_ * kColumns; }

  __device__ void TakeTurn() {
    if (kTakesTurns) SyncNamed(kTurnBarrier + group_, 2 * kWarpgroupSize);
  }
  __device__ void PassTurn() {
    if (!kTakesTurns) return;
    ArriveNamed(kTurnBarrier + (group_ + 1 == kGroups ? 0 : group_ + 1), 2 * kWarpgroupSize);
  }

  const AttentionBatch& batch_;
  Shared& shared_;
  int group_;
  // Positions in the rings: work and Q, then K and V.
  uint32_t item_ = 0;
  uint32_t key_tile_ = 0;
};

template <DType kDType, typename Entry>
__global__ void __launch_bounds__((Tiles<kDType, Entry::kSizes>::kThreads), Entry::kSizes.blocks)
    HopperAttention(const __grid_constant__ Arguments arguments) {
  constexpr TileSizes kSizes = Entry::kSizes;
  using Shared = Tiles<kDType, kSizes>;
  extern __shared__ __align__(kSwizzleBytes) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    constexpr int kMathWarps = Shared::kMathWarps;
    shared.work_ring.Init(kMathWarps);
    shared.q_ring.Init(kMathWarps);
    shared.k_ring.Init(kMathWarps);
    shared.v_ring.Init(kMathWarps);
    shared.next_wanted.Init(1);
    FenceSharedWrites();
  }
  AwaitPreviousKernel();
  __syncthreads();

  const int warp = Uniform(static_cast<int>(threadIdx.x / kWarpSize));
  if (warp < 4) {
    GiveUpRegisters<Shared::kProducerRegisters>();
    if (warp == 0 && ElectOne()) Producer<kDType, kSizes>(arguments, shared).Run();
    if (warp == 1 && ElectOne()) PlanTiles(arguments, shared);
  } else {
    ClaimRegisters<Shared::kMathRegisters>();
    MathGroup<kDType, kSizes>(arguments.batch, shared, warp / 4 - 1).Run();
  }
}

template <DType kDType, typename Entry>
cudaError_t Launch(const AttentionBatch& batch, int blocks, cudaStream_t stream) {
  constexpr TileSizes kSizes = Entry::kSizes;
  using Shared = Tiles<kDType, kSizes>;
  const AttentionShape& shape = batch.shape;
  Arguments arguments = {.batch = batch, .tile = PackHeads(shape, kSizes.rows)};
  const HeadTensor q = {batch.q, batch.q_rows, shape.q_heads, shape.key_size, shape.key_pitch()};
  static_assert(kSizes.blocks * (sizeof(Shared) + 1024) <= kMaxSharedBytes + 1024);

  for (const cudaError_t error :
       {MakeTensorMap(q, arguments.tile.queries, arguments.tile.heads, arguments.q),
        arguments.k.Init(batch.kv.keys, batch, q, Shared::kKeys),
        arguments.v.Init(batch.kv.values, batch, q, Shared::kKeys)}) {
    if (error != cudaSuccess) return error;
  }
  const int tail = batch.tile_count % blocks;
  const bool cuts =
      tail * Shared::kRowGroups <= blocks && kWarpgroupRows % arguments.tile.heads == 0;
  arguments.whole_tiles = batch.tile_count - (cuts ? tail : 0);
  arguments.claims = arguments.whole_tiles + (cuts ? tail * Shared::kRowGroups : 0);
  return LaunchDependent(HopperAttention<kDType, Entry>,
                         std::min<uint32_t>(blocks, arguments.claims), Shared::kThreads,
                         sizeof(Shared), stream, arguments);
}

}  // namespace

cudaError_t LaunchHopperAttention(const AttentionBatch& batch, int blocks, cudaStream_t stream) {
  return WithSizes<kHopperSizes>(batch.shape, [&]<DType kDType, typename Entry> {
    return Launch<kDType, Entry>(batch, blocks, stream);
  });
}

cudaError_t LaunchShortHopperAttention(const AttentionBatch& batch, int blocks,
                                       cudaStream_t stream) {
  return WithSizes<kShortHopperSizes>(batch.shape, [&]<DType kDType, typename Entry> {
    return Launch<kDType, Entry>(batch, blocks, stream);
  });
}

}  // namespace attnd::cuda
