// Flash attention on the tensor cores of any GPU from sm_80.
//
// A block of four warps takes one tile and walks its visible keys. It has one buffer for K and one
// for V: each is loaded while the other is used. Reading them from shared memory is what limits the
// products, so a warp takes two strips of 16 rows where its registers can hold them.
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/float_products.cuh"
#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/attention/kv_loaders.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/attention/tile_sizes.h"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"

namespace attnd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
// The least that any of these GPUs gives a block.
constexpr int kMinSharedBytes = 99 << 10;

// Working a step out takes a chain of reads and branches that the tensor cores would wait for. So
// one warp does it for 32 at a time.
struct alignas(16) ListedStep {
  KeyStep step;
  KeyPlace place;
};
constexpr int kListedSteps = 2 * kWarpSize;

template <DType kDType, TileSizes kSizes>
struct Shared {
  static constexpr int kColumns = kSizes.value_size / kSizes.column_groups();
  static_assert(kPageTokens % kSizes.keys == 0);

  WarpTileOf<kDType, kSizes.rows, kSizes.key_size> q;
  WarpTileOf<kDType, kSizes.keys, kSizes.key_size> k;
  WarpTileOf<kDType, kSizes.keys, kColumns> v[kSizes.column_groups()];
  RowOptions row_options[kSizes.rows];
  ListedStep steps[kListedSteps];
  TileWork work;
  // The HeadOrigin of K and of V.
  alignas(16) HeadRows heads[2];
};

// Run by a warp. Lists the step at `key` as number `index`, and those that are visible of the
// next 31.
template <DType kDType, TileSizes kSizes>
__device__ __forceinline__ void ListSteps(Shared<kDType, kSizes>& shared, uint32_t index, int key) {
  constexpr int kKeys = kSizes.keys;
  const TileWork& work = shared.work;
  key += Lane() * kKeys;
  const bool listed = Lane() == 0 || work.IsVisible<kKeys>(key);
  const uint32_t all = __ballot_sync(kAllLanes, listed);
  if (!listed) return;
  ListedStep step = {.step = {0, KeyStep::kNone}};
  if (key < work.end_key) step = {work.StepAt<kKeys>(key), work.sequence.PlaceOf(key)};
  if (all >> Lane() == 1) step.step.flags |= KeyStep::kLast;
  shared.steps[(index + __popc(all) - __popc(all >> Lane())) % kListedSteps] = step;
}

template <DType kDType, TileSizes kSizes>
class Block {
 public:
  __device__ Block(const AttentionBatch& batch, Shared<kDType, kSizes>& shared)
      : batch_(batch), shared_(shared), work_(shared.work) {}

  __device__ __forceinline__ void Run() {
    work_.LoadQueries<kDType, kThreads>(batch_, shared_.q, Thread());
    LoadKeys(0);
    if (work_.step_flags != 0 && Thread() < kSizes.rows) {
      shared_.row_options[Thread()] = RowOptions::For(work_, Thread(), batch_.shape.q_heads);
    }

    OnlineSoftmax softmax[kStrips];
    for (OnlineSoftmax& strip : softmax) strip = OnlineSoftmax(work_.unit);
    Fragment<kColumns> out[kStrips] = {};
    uint32_t index = 0;
    do {
      LoadValues(index);
      Fragment<kKeys> scores[kStrips] = {};
      AddProductTransposed<kDType>(scores, shared_.q, FirstRow(0), shared_.k);
      const KeyStep step = Listed(index).step;
      if (step.Is(KeyStep::kLast) && FreshWarp() == 0) {
        ListSteps(shared_, index + 1, work_.SkipHidden<kKeys>(step.key + kKeys));
      }
      if (!step.plain()) ApplyOptions(step, scores);

      AwaitLoad();
      LoadKeys(index + 1);
      PackedFragment<kDType, kKeys> weights[kStrips];
      bool huge = false;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        softmax[strip].FindMax(scores[strip]);
        huge |= softmax[strip].HasHugeMax();
      }
      if (__any_sync(kAllLanes, huge)) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) softmax[strip].SubtractHugeMax(scores[strip]);
      }
      // With no branch after them, the exponentials run between the products, given the registers.
      if constexpr (kStrips == 1) softmax[0].Rescale(out[0]);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        softmax[strip].template Exponentiate<kDType>(scores[strip]);
        weights[strip].Pack(scores[strip]);
        if constexpr (kStrips > 1) softmax[strip].Rescale(out[strip]);
      }
      AddProduct(out, weights, shared_.v[ColumnGroup()]);
    } while (__all_sync(kAllLanes, !Listed(++index).step.Is(KeyStep::kNone)));

#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      StoreRows<kDType>(batch_, work_, FirstRow(strip), ColumnGroup() * kColumns, softmax[strip],
                        out[strip]);
    }
  }

 private:
  static constexpr int kKeys = kSizes.keys;
  static constexpr int kColumns = Shared<kDType, kSizes>::kColumns;
  static constexpr int kRowWarps = kWarps / kSizes.column_groups();
  static constexpr int kStrips = kSizes.rows / kRowWarps / 16;

  __device__ static int Thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int FirstRow(int strip) {
    return 16 * ((FreshWarp() & (kRowWarps - 1)) * kStrips + strip);
  }
  __device__ static int ColumnGroup() {
    return kSizes.column_groups() == 1 ? 0 : FreshWarp() / kRowWarps;
  }

  // It also frees the other buffer, which every warp is then done with.
  __device__ __forceinline__ static void AwaitLoad() {
    EndCopyGroup();
    AwaitCopies<0>();
    __syncthreads();
  }

  __device__ const ListedStep& Listed(uint32_t index) const {
    return shared_.steps[index % kListedSteps];
  }

  __device__ __forceinline__ void LoadKeys(uint32_t index) {
    const ListedStep listed = Listed(index);
    const HeadRows rows = shared_.heads[0].From(listed.place);
    if (!listed.step.Is(KeyStep::kNone)) Load(shared_.k, batch_.kv.keys, rows, 0, listed.step);
  }

  // Once the keys are there.
  __device__ __forceinline__ void LoadValues(uint32_t index) {
    const ListedStep listed = Listed(index);
    const HeadRows rows = shared_.heads[1].From(listed.place);
    AwaitLoad();
#pragma unroll
    for (int group = 0; group < kSizes.column_groups(); ++group) {
      Load(shared_.v[group], batch_.kv.values, rows, group * kColumns, listed.step);
    }
  }

  __device__ __forceinline__ void Load(auto& tile, const KvView& view, HeadRows rows, int column,
                                       KeyStep step) {
    if (!step.Is(KeyStep::kPadded)) {
      LoadAsync<kDType, kThreads>(tile, threadIdx.x, view, rows, column,
                                  [](int /*row*/) { return true; });
      return;
    }
    // A thread's rows are 16 apart, and it shares them with 7 neighbours.
    const int own = step.key + FreshWarp() * 4 + FreshLane() / 8 + FreshLane() % 8 * 16;
    const uint32_t live =
        __ballot_sync(kAllLanes, !IsPadding(work_.sequence, own)) >> (FreshLane() & ~7);
    LoadAsync<kDType, kThreads>(tile, threadIdx.x, view, rows, column,
                                [&](int row) { return (live >> (row >> 4) & 1) != 0; });
  }

  __device__ __forceinline__ void ApplyOptions(KeyStep step, Fragment<kKeys> (&scores)[kStrips]) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int first_row = FirstRow(strip);
      const ScoreOptions<kKeys> options(work_, shared_.row_options + first_row, first_row, step);
      const Visible visible = options.FindVisible();
      options.template Alter<kDType>(scores[strip]);
      if (step.hides()) visible.Hide(scores[strip]);
    }
  }

  const AttentionBatch& batch_;
  Shared<kDType, kSizes>& shared_;
  const TileWork& work_;
};

template <DType kDType, typename Entry>
__global__ void __launch_bounds__(kThreads, Entry::kSizes.blocks)
    AmpereAttention(const __grid_constant__ AttentionBatch batch, TilePacking tile_shape) {
  constexpr TileSizes kSizes = Entry::kSizes;
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDType, kSizes>*>(memory);
  if (threadIdx.x == 0) {
    const AttentionTile tile = batch.tiles[blockIdx.x];
    const AttentionSequence& sequence = batch.sequences[tile.sequence];
    shared.work.sequence = sequence;
    shared.work.template Plan<kSizes.keys>(tile, tile_shape, batch.shape);
    shared.heads[0] = sequence.HeadOrigin(batch.kv.keys, shared.work.kv_head);
    shared.heads[1] = sequence.HeadOrigin(batch.kv.values, shared.work.kv_head);
  }
  if (threadIdx.x < kWarpSize) {
    __syncwarp();
    ListSteps(shared, 0, shared.work.template FirstVisible<kSizes.keys>());
  }
  __syncthreads();
  Block<kDType, kSizes>(batch, shared).Run();
}

template <DType kDType, typename Entry>
cudaError_t Launch(const AttentionBatch& batch, cudaStream_t stream) {
  constexpr TileSizes kSizes = Entry::kSizes;
  constexpr int kBytes = sizeof(Shared<kDType, kSizes>);
  static_assert(kBytes <= kMinSharedBytes);
  return LaunchKernel(AmpereAttention<kDType, Entry>, {dim3(batch.tile_count), kThreads, kBytes},
                      stream, batch, TilePacking(PackHeads(batch.shape, kSizes.rows), batch.shape));
}

}  // namespace

cudaError_t LaunchAmpereAttention(const AttentionBatch& batch, cudaStream_t stream) {
  const auto launch = [&]<DType kDType, typename Entry> {
    return Launch<kDType, Entry>(batch, stream);
  };
  return batch.shape.dtype == DType::kFloat32 ? WithSizes<kFloatSizes>(batch.shape, launch)
                                              : WithSizes<kAmpereSizes>(batch.shape, launch);
}

}  // namespace attnd::cuda
