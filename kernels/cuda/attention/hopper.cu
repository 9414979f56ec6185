// Flash attention for Hopper, in float16 and bfloat16.
//
// One block stays on each multiprocessor and takes tiles from the batch's list until none are left.
//   warpgroup 0   one warp fetches the tiles and loads Q, K and V into rings in shared memory
//   the others    64 rows each: S = QK^T, P = online softmax of S, O += PV
// A math warpgroup starts the next S together with the last PV, and the warpgroups take turns at
// doing so. One's softmax thus runs while the tensor cores work for the others.
#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>

#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/padding.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"
#include "kernels/cuda/hopper/sync.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"
#include "kernels/pages.h"

namespace attnd::cuda {
namespace {

// S, P and O must fit in a thread's registers together, and the rings in 227 KB. At head size 64
// the softmax takes as long as the products, so a third warpgroup is needed to hide it.
template <int kSize>
struct Tiles {
  static constexpr int kRows = HopperTileRows(kSize);
  static constexpr int kKeys = HopperTileKeys(kSize);
  // Paged keys come in boxes that no page boundary cuts.
  static constexpr int kPageBox = std::gcd(kKeys, kPageTokens);
  static constexpr int kWorkStages = 4;
  static constexpr int kQueryStages = kSize == 256 ? 1 : 2;
  static constexpr int kKeyStages = kSize == 64 ? 4 : 2;
  static constexpr int kMathGroups = kRows / kWarpgroupRows;
  static constexpr int kThreads = (1 + kMathGroups) * kWarpgroupSize;
  static constexpr int kLoaderRegisters = kMathGroups == 3 ? 32 : 24;
  static constexpr int kMathRegisters = kMathGroups == 3 ? 160 : 240;

  SharedTile<kRows, kSize> q[kQueryStages];
  SharedTile<kKeys, kSize> k[kKeyStages];
  SharedTile<kKeys, kSize> v[kKeyStages];
  RowOptions row_options[kRows];
  TileWork work[kWorkStages];
  Ring<kWorkStages> work_ring;
  Ring<kQueryStages> q_ring;
  Ring<kKeyStages> k_ring;
  Ring<kKeyStages> v_ring;
};

struct Arguments {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap k_pages;
  CUtensorMap v_pages;
  AttentionBatch batch;
  TileShape tile;
  PageLayout page;
};

// Starts copying item `number` of a ring, which is the tile of keys or values from `key`.
template <KeyOrValue kWhich, int kSize>
__device__ __forceinline__ void LoadKeys(const Arguments& arguments, Tiles<kSize>& shared,
                                         const AttentionSequence& sequence, int kv_head,
                                         uint32_t number, int key) {
  constexpr bool kIsKey = kWhich == KeyOrValue::kKey;
  auto& ring = kIsKey ? shared.k_ring : shared.v_ring;
  auto& tile = (kIsKey ? shared.k : shared.v)[ring.Stage(number)];
  Barrier& arrival = ring.Reserve(number);
  if (sequence.pages == nullptr) {
    tile.Load(kIsKey ? arguments.k : arguments.v, sequence.kv_row + key, kv_head, arrival);
    return;
  }
  const int64_t start =
      kIsKey ? arguments.page.KeyStart(kv_head) : arguments.page.ValueStart(kv_head);
  const auto head = static_cast<int32_t>(static_cast<uint64_t>(start) / kPoolUnit);
  arrival.ArriveExpecting(sizeof(tile));
#pragma unroll 1
  for (int row = 0; row < Tiles<kSize>::kKeys; row += Tiles<kSize>::kPageBox) {
    const int32_t page = sequence.PageOf(key + row);
    // kNoPage lies outside the map, and so reads as zeros.
    tile.LoadRows(row, kIsKey ? arguments.k_pages : arguments.v_pages,
                  (key + row) & (kPageTokens - 1), page == kNoPage ? kNoPage : page + head,
                  arrival);
  }
}

// Run by one thread.
template <int kSize>
__device__ __forceinline__ void LoadTiles(const Arguments& arguments, Tiles<kSize>& shared) {
  constexpr int kKeys = Tiles<kSize>::kKeys;
  const AttentionBatch& batch = arguments.batch;
  uint32_t index = blockIdx.x;
  uint32_t key_tile = 0;
  for (uint32_t item = 0;; ++item) {
    Barrier& work_ready = shared.work_ring.Reserve(item);
    TileWork& work = shared.work[shared.work_ring.Stage(item)];
    if (index >= static_cast<uint32_t>(batch.tile_count)) {
      work.rows = 0;
      work_ready.Arrive();
      return;
    }
    const AttentionTile tile = batch.tiles[index];
    work.sequence = batch.sequences[tile.sequence];
    work.Plan<kKeys>(tile, arguments.tile);
    work_ready.Arrive();

    const int kv_head = tile.first_head / batch.shape.group_size();
    int key = work.first_key;
    const auto load_keys = [&](uint32_t number, int from) {
      LoadKeys<KeyOrValue::kKey>(arguments, shared, work.sequence, kv_head, number, from);
    };
    const auto load_values = [&](uint32_t number) {
      LoadKeys<KeyOrValue::kValue>(arguments, shared, work.sequence, kv_head, number, key);
    };
    load_keys(key_tile, key);
    shared.q[shared.q_ring.Stage(item)].Load(arguments.q, work.sequence.q_row + work.first_query,
                                             work.first_head, shared.q_ring.Reserve(item));
    // Keys run one tile ahead of values, as the products do.
    for (; key + kKeys < work.end_key; key += kKeys, ++key_tile) {
      load_keys(key_tile + 1, key + kKeys);
      load_values(key_tile);
    }
    // Every tile is followed by one draw, so the last draw wraps the counter back to 0.
    index = gridDim.x + atomicInc(batch.tile_counter, batch.tile_count - 1);
    load_values(key_tile++);
  }
}

template <DType kDType, int kSize>
class MathGroup {
 public:
  __device__ MathGroup(const AttentionBatch& batch, Tiles<kSize>& shared, int group)
      : batch_(batch), shared_(shared), group_(group) {}

  __device__ __forceinline__ void Run() {
    if (group_ == kGroups - 1) PassTurn();
    for (;; ++item_) {
      shared_.work_ring.Await(item_);
      const TileWork& work = shared_.work[shared_.work_ring.Stage(item_)];
      const int rows = Uniform(work.rows);
      if (rows == 0) return;
      if (group_ * kWarpgroupRows < rows) {
        Attend(work);
      } else {
        SitOut(work);
      }
      __syncwarp();
      shared_.work_ring.Release(item_);
    }
  }

 private:
  static constexpr int kKeys = Tiles<kSize>::kKeys;
  static constexpr int kGroups = Tiles<kSize>::kMathGroups;
  // Two warpgroups fall into step by themselves, and barriers would cost them 3%.
  static constexpr bool kTakesTurns = kGroups > 2;
  static constexpr int kTurnBarrier = 1;
  static constexpr int kGroupBarrier = kTurnBarrier + kGroups;

  struct Registers {
    OnlineSoftmax softmax;
    Fragment<kSize> out;
    Fragment<kKeys> scores;
    PackedFragment<kDType, kKeys> weights;
  };

  __device__ __forceinline__ void Attend(const TileWork& work) {
    const int end_key = Uniform(work.end_key);
    int key = Uniform(work.first_key);
    if (work.biased || work.sequence.mask.data != nullptr) PrepareRowOptions(work);
    if (key < work.sequence.first_kept) ZeroPadding(work, key);
    Registers r = {.softmax = OnlineSoftmax(work.unit)};

    shared_.q_ring.Await(item_);
    shared_.k_ring.Await(key_tile_);
    StartScores(r);
    WeighScores<false, 0>(r, work, key, end_key);
    r.weights.Pack(r.scores);

    for (key += kKeys; key < end_key; key += kKeys) {
      const int end_plain_key = Uniform(key >= work.first_plain_key ? work.end_plain_key : 0);
      for (; key < end_plain_key; key += kKeys) Step<true>(r, work, key, end_key);
      if (key >= end_key) break;
      Step<false>(r, work, key, end_key);
    }

    if (key > work.sequence.kv_len || work.sequence.mask.DependsOnColumnOnly()) {
      ZeroPadding(work, key - kKeys);
    }
    StartValues(r, key_tile_);
    AwaitProduct<0>(r.out);
    shared_.v_ring.Release(key_tile_++);
    StoreRows<kDType>(batch_, work, FirstRow(), r.softmax, r.out);
  }

  // Weighs the tile of keys from `key` while the values of the tile before are added up.
  template <bool kPlain>
  __device__ __forceinline__ void Step(Registers& r, const TileWork& work, int key, int end_key) {
    if (!kPlain && work.sequence.mask.DependsOnColumnOnly()) ZeroPadding(work, key - kKeys);
    const uint32_t previous = key_tile_++;
    TakeTurn();
    StartScores(r);
    StartValues(r, previous);
    PassTurn();
    WeighScores<kPlain, 1>(r, work, key, end_key);
    AwaitProduct<0>(r.out);
    shared_.v_ring.Release(previous);
    r.weights.Pack(r.scores);
    r.softmax.Rescale(r.out);
  }

  template <bool kPlain, int kLaterProducts>
  __device__ __forceinline__ void WeighScores(Registers& r, const TileWork& work, int key,
                                              int end_key) {
    ScoreOptions<kKeys> options(work, shared_.row_options, FirstRow(), key);
    if (!kPlain) options.FindVisible();
    AwaitProduct<kLaterProducts>(r.scores);
    shared_.k_ring.Release(key_tile_);
    if (key + kKeys >= end_key) shared_.q_ring.Release(item_);
    if (!kPlain) options.Apply(r.scores);
    r.softmax.Weigh(r.scores, !kPlain && work.biased);
    // Waiting here also ends the basic block. Without that, ptxas moves the wait for PV ahead of
    // the exponentials, which are meant to overlap it.
    if (key + kKeys < end_key) shared_.k_ring.Await(key_tile_ + 1);
  }

  // Keeps the rings and turns moving through a tile that has no rows for this warpgroup.
  __device__ __forceinline__ void SitOut(const TileWork& work) {
    shared_.q_ring.Await(item_);
    shared_.q_ring.Release(item_);
    const int end_key = Uniform(work.end_key);
    for (int key = Uniform(work.first_key); key < end_key; key += kKeys, ++key_tile_) {
      shared_.k_ring.Await(key_tile_);
      shared_.k_ring.Release(key_tile_);
      shared_.v_ring.Await(key_tile_);
      shared_.v_ring.Release(key_tile_);
      if (key + kKeys < end_key) {
        TakeTurn();
        PassTurn();
      }
    }
  }

  __device__ __forceinline__ void StartScores(Registers& r) {
    StartProductTransposed<kDType>(r.scores, shared_.q[shared_.q_ring.Stage(item_)],
                                   group_ * kWarpgroupRows,
                                   shared_.k[shared_.k_ring.Stage(key_tile_)]);
  }

  __device__ __forceinline__ void StartValues(Registers& r, uint32_t key_tile) {
    shared_.v_ring.Await(key_tile);
    StartAddingProduct(r.out, r.weights, shared_.v[shared_.v_ring.Stage(key_tile)]);
  }

  // In the current tile of values. Each warpgroup writes the same zeros, so none waits for another.
  __device__ __forceinline__ void ZeroPadding(const TileWork& work, int first_key) {
    const int row = (FreshWarp() * kWarpSize + Lane()) & (kWarpgroupSize - 1);
    const bool padding = row < kKeys && IsPadding(work.sequence, first_key + row);
    shared_.v_ring.Await(key_tile_);
    if (padding) shared_.v[shared_.v_ring.Stage(key_tile_)].ZeroRow(row);
    FenceSharedWrites();
    SyncNamed(kGroupBarrier + group_, kWarpgroupSize);
  }

  __device__ __forceinline__ void PrepareRowOptions(const TileWork& work) {
    const int row = FirstRow() + Lane();
    if (Lane() < 16) shared_.row_options[row] = RowOptions::For(work, row, batch_.shape.q_heads);
    __syncwarp();
  }

  // The first of this warp's 16 rows.
  __device__ static int FirstRow() { return 16 * (FreshWarp() - 4); }

  __device__ void TakeTurn() {
    if (kTakesTurns) SyncNamed(kTurnBarrier + group_, 2 * kWarpgroupSize);
  }
  __device__ void PassTurn() {
    if (!kTakesTurns) return;
    ArriveNamed(kTurnBarrier + (group_ + 1 == kGroups ? 0 : group_ + 1), 2 * kWarpgroupSize);
  }

  const AttentionBatch& batch_;
  Tiles<kSize>& shared_;
  int group_;
  // Positions in the rings: work and Q, then K and V.
  uint32_t item_ = 0;
  uint32_t key_tile_ = 0;
};

template <DType kDType, int kSize>
__global__ void __launch_bounds__(Tiles<kSize>::kThreads, 1)
    HopperAttention(const __grid_constant__ Arguments arguments) {
  using Shared = Tiles<kSize>;
  extern __shared__ __align__(kSwizzleBytes) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    constexpr int kMathWarps = Shared::kMathGroups * kWarpgroupSize / kWarpSize;
    shared.work_ring.Init(kMathWarps);
    shared.q_ring.Init(kMathWarps);
    shared.k_ring.Init(kMathWarps);
    shared.v_ring.Init(kMathWarps);
    FenceSharedWrites();
  }
  __syncthreads();

  const int warp = Uniform(static_cast<int>(threadIdx.x / kWarpSize));
  if (warp < 4) {
    GiveUpRegisters<Shared::kLoaderRegisters>();
    if (warp == 0 && ElectOne()) LoadTiles(arguments, shared);
  } else {
    ClaimRegisters<Shared::kMathRegisters>();
    MathGroup<kDType, kSize>(arguments.batch, shared, warp / 4 - 1).Run();
  }
}

template <int kSize>
cudaError_t Launch(const AttentionBatch& batch, int blocks, cudaStream_t stream) {
  using Shared = Tiles<kSize>;
  const AttentionShape& shape = batch.shape;
  Arguments arguments = {
      .batch = batch, .tile = PackHeads(shape, Shared::kRows), .page = PageLayout::Of(shape)};
  const HeadTensor q = {batch.q, batch.q_rows, shape.q_heads, shape.key_size, shape.key_pitch()};
  HeadTensor k = {batch.k, batch.kv_rows, shape.kv_heads, shape.key_size, shape.key_pitch()};
  HeadTensor v = {batch.v, batch.kv_rows, shape.kv_heads, shape.value_size, shape.value_pitch()};
  // A tensor map cannot be empty. With no keys, all that is loaded through these is padding.
  if (batch.kv_rows == 0) k = v = q;
  const auto map_pages = [&](int32_t size, int32_t pitch, CUtensorMap& map) {
    if (batch.pool == nullptr) return cudaSuccess;
    return MakePageMap(std::span(batch.pool, batch.pool_bytes), size, pitch, Shared::kPageBox, map);
  };
  static_assert(sizeof(Shared) <= kMostSharedBytes);

  const auto kernel = shape.dtype == DType::kFloat16 ? HopperAttention<DType::kFloat16, kSize>
                                                     : HopperAttention<DType::kBFloat16, kSize>;
  for (const cudaError_t error :
       {MakeTensorMap(q, arguments.tile.queries, arguments.tile.heads, arguments.q),
        MakeTensorMap(k, Shared::kKeys, 1, arguments.k),
        MakeTensorMap(v, Shared::kKeys, 1, arguments.v),
        map_pages(shape.key_size, shape.key_pitch(), arguments.k_pages),
        map_pages(shape.value_size, shape.value_pitch(), arguments.v_pages),
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             sizeof(Shared))}) {
    if (error != cudaSuccess) return error;
  }
  kernel<<<std::min(blocks, batch.tile_count), Shared::kThreads, sizeof(Shared), stream>>>(
      arguments);
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchHopperAttention(const AttentionBatch& batch, int blocks, cudaStream_t stream) {
  const int32_t size = CompiledHeadSize(batch.shape);
  if (size == 64) return Launch<64>(batch, blocks, stream);
  return size == 128 ? Launch<128>(batch, blocks, stream) : Launch<256>(batch, blocks, stream);
}

}  // namespace attnd::cuda
