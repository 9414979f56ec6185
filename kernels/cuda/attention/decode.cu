// Attention for a few queries over many keys, on GPUs from sm_80.
//
// The time goes in reading K and V, so the aim is to keep reads under way. A block takes 16 rows,
// which are the query heads that share a key/value head, and one split of the keys. Its warps take
// alternate steps of those keys through buffers of their own, and meet only at the end.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/float_products.cuh"
#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/attention/kv_loaders.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/prefetch_tables.cuh"
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/tile_sizes.h"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"

namespace attnd::cuda {
namespace {

constexpr int kRows = kDecodeTileRows;
constexpr int kStages = 2;
// More whole blocks than an H100 holds at once.
constexpr int kCrowdedTiles = 132 * kDecodeBlocks;

// 64 KB of buffers at every size: any of these GPUs holds one block, and an H100 three.
template <DType kDType, int kSize>
struct Shared {
  static constexpr int kHeadBytes = kSize * BitsPerElement(kDType) / 8;
  static constexpr int kKeys = kHeadBytes == 128 ? 32 : 16;
  static constexpr int kWarps = kHeadBytes == 512 ? 2 : 4;
  static_assert(kPageTokens % kKeys == 0);

  struct Stage {
    WarpTileOf<kDType, kKeys, kSize> k;
    WarpTileOf<kDType, kKeys, kSize> v;
  };
  // A warp's result. Rows start in different banks.
  struct Part {
    float sums[kRows][kSize + 8];
    float max[kRows];
    float sum[kRows];
  };
  union Own {
    Stage stages[kStages];
    Part part;
  };

  TileWork work;
  RowOptions row_options[kRows];
  WarpTileOf<kDType, kRows, kSize> q;
  // A crowded launch leaves out the warps that would have no keys, so that more blocks fit.
  Own warps[kWarps];
};

template <DType kDType, int kSize>
class Warp {
 public:
  // `work` is the thread's own copy, with which it can start reading before the block has met.
  __device__ Warp(const AttentionBatch& batch, Shared<kDType, kSize>& shared, const TileWork& work)
      : batch_(batch),
        shared_(shared),
        work_(shared.work),
        index_(FreshWarp()),
        first_key_(work.first_key + index_ * kKeys),
        end_key_(work.end_key),
        has_padding_mask_(work.sequence.mask.DependsOnColumnOnly()) {
    // Ahead of the keys, or all warps would wait for the last of those with no read under way.
    if (index_ == Warps() - 1) work.LoadQueries<kDType, kWarpSize>(batch_, shared_.q, Lane());
    EndCopyGroup();
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) Load(work, step);
    if (Thread() == 0) shared_.work = work;
    if (work.step_flags != 0 && Thread() < kRows) {
      shared_.row_options[Lane()] = RowOptions::For(work, Lane(), batch_.shape.q_heads);
    }
  }

  __device__ __forceinline__ void Run() {
    AwaitCopies<kStages>();
    __syncthreads();
    AwaitCopies<kStages - 1>();

    OnlineSoftmax softmax(work_.unit);
    Fragment<kSize> out[1] = {};
    for (unsigned step = 0; KeyOf(step) < end_key_; ++step) {
      Attend(own().stages[step % kStages], KeyOf(step), softmax, out);
      __syncwarp();
      Load(work_, step + kStages);
      AwaitCopies<kStages - 1>();
    }

    LeavePart(softmax, out[0]);
    __syncthreads();
    const int lanes = work_.rows > Warps() ? kWarpSize / 4 : kWarpSize;
    const int shift = __ffs(lanes) - 1;
    for (int row = Thread() >> shift; row < work_.rows; row += Warps() * kWarpSize >> shift) {
      MergeRow(row, Thread() & (lanes - 1), lanes);
    }
  }

 private:
  static constexpr int kKeys = Shared<kDType, kSize>::kKeys;
  static constexpr int kWarps = Shared<kDType, kSize>::kWarps;
  static constexpr int kStride = kKeys * kWarps;

  __device__ static int Thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int Warps() { return static_cast<int>(blockDim.x / kWarpSize); }
  __device__ Shared<kDType, kSize>::Own& own() const { return shared_.warps[index_]; }

  __device__ int KeyOf(unsigned step) const {
    return first_key_ + static_cast<int>(step) * kStride;
  }

  // Finding a step's keys takes longer than starting their copies, so each lane does it for one.
  __device__ __forceinline__ void FindSteps(const TileWork& work, unsigned first_step) {
    const AttentionSequence& sequence = work.sequence;
    const int key = KeyOf(first_step + Lane());
    found_k_ = sequence.RowsOf(batch_.kv.keys, work.kv_head, key);
    found_v_ = sequence.RowsOf(batch_.kv.values, work.kv_head, key);
    const auto before = [&](int end) {
      return static_cast<uint32_t>((uint64_t{1} << min(max(end - key, 0), kKeys)) - 1);
    };
    found_live_ = before(sequence.kv_len) & ~before(sequence.first_kept);
  }

  // Always ends a group of copies, so that a count of groups is a count of steps.
  __device__ __forceinline__ void Load(const TileWork& work, unsigned step) {
    if (KeyOf(step) < end_key_) {
      const int lane = static_cast<int>(step % kWarpSize);
      if (lane == 0) FindSteps(work, step);
      const uint32_t live =
          has_padding_mask_
              ? __ballot_sync(kAllLanes, !IsPadding(work.sequence, KeyOf(step) + Lane() % kKeys))
              : __shfl_sync(kAllLanes, found_live_, lane);
      const auto load = [&](auto& tile, const KvView& view, const HeadRows& found) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes can exchange only numbers.
        const auto* first = reinterpret_cast<const std::byte*>(
            __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(found.first), lane));
        LoadAsync<kDType, kWarpSize>(
            tile, Lane(), view, {first, found.stride}, 0,
            [&](int row) { return (live >> row & 1) != 0; }, EvictFirst());
      };
      auto& stage = PerLane(own().stages[step % kStages]);
      load(stage.k, batch_.kv.keys, found_k_);
      load(stage.v, batch_.kv.values, found_v_);
    }
    EndCopyGroup();
  }

  __device__ __forceinline__ void Attend(const Shared<kDType, kSize>::Stage& tiles, int key,
                                         OnlineSoftmax& softmax, Fragment<kSize> (&out)[1]) {
    const KeyStep step = work_.StepAt<kKeys>(key);
    const ScoreOptions<kKeys> options(work_, shared_.row_options, 0, step);
    const Visible visible = step.plain() ? Visible{} : options.FindVisible();
    Fragment<kKeys> scores[1] = {};
    AddProductTransposed<kDType>(scores, shared_.q, 0, tiles.k);
    if (!step.plain()) {
      options.template Alter<kDType>(scores[0]);
      if (step.hides()) visible.Hide(scores[0]);
    }
    softmax.FindMax(scores[0]);
    if (__any_sync(kAllLanes, softmax.HasHugeMax())) softmax.SubtractHugeMax(scores[0]);
    softmax.Exponentiate<kDType>(scores[0]);
    softmax.Rescale(out[0]);
    PackedFragment<kDType, kKeys> weights[1];
    weights[0].Pack(scores[0]);
    AddProduct(out, weights, tiles.v);
    if constexpr (kDType != DType::kFloat32) {
      // The tensor cores have time to spare, so they also take what rounding the weights left over.
      scores[0].ForEach([&](float& weight, int half, int i) { weight -= weights[0](half, i); });
      weights[0].Pack(scores[0]);
      AddProduct(out, weights, tiles.v);
    }
  }

  __device__ __forceinline__ void LeavePart(const OnlineSoftmax& softmax, Fragment<kSize>& out) {
    auto& part = own().part;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = out.Row(half);
      const float sum = softmax.Sum(half);
      if (row >= work_.rows) continue;
      if (Lane() % 4 == 0) {
        part.max[row] = softmax.max(half) * work_.unit;
        part.sum[row] = sum;
      }
#pragma unroll
      for (int i = 0; i < out.kPerRow; i += 2) {
        *reinterpret_cast<float2*>(&part.sums[row][out.Column(i)]) = {out(half, i),
                                                                      out(half, i + 1)};
      }
    }
  }

  // By `lanes` threads. A warp that was left out counts as one that saw no key.
  __device__ __forceinline__ void MergeRow(int row, int lane, int lanes) {
    const auto part = [&](int i) -> auto& { return shared_.warps[min(i, Warps() - 1)].part; };
    float max = -INFINITY;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) max = fmaxf(max, part(i).max[row]);
    float weights[kWarps];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      weights[i] = PartWeight(part(i).max[row], max);
      if (i < Warps()) sum = fmaf(weights[i], part(i).sum[row], sum);
    }
    const RowWriter writer(batch_, work_.sequence, work_.RowAsTile(row), max, sum, lane == 0);
    for (int column = 4 * lane; column < batch_.shape.value_pitch(); column += 4 * lanes) {
      float4 sums = {};
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        const auto* values = reinterpret_cast<const float4*>(&part(i).sums[row][column]);
        if (i < Warps()) sums = MultiplyAdd(weights[i], *values, sums);
      }
      writer.Write(column, sums);
    }
  }

  const AttentionBatch& batch_;
  Shared<kDType, kSize>& shared_;
  const TileWork& work_;
  int index_;
  int first_key_;
  int end_key_;
  bool has_padding_mask_;
  // Of the lane's step.
  HeadRows found_k_ = {};
  HeadRows found_v_ = {};
  uint32_t found_live_ = 0;
};

template <DType kDType, int kSize>
__global__ void __launch_bounds__(Shared<kDType, kSize>::kWarps* kWarpSize, kDecodeBlocks)
    DecodeAttention(const __grid_constant__ AttentionBatch batch, TilePacking tile_shape) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDType, kSize>*>(memory);
  AwaitPreviousKernel();
  AllowDependentLaunch();
  const AttentionTile tile = batch.tiles[blockIdx.x];
  if (threadIdx.x >= blockDim.x - kWarpSize) {
    PrefetchTables(batch);
    PrefetchShare(batch.q, int64_t{batch.q_rows} * batch.shape.q_heads *
                               HeadBytes(kDType, batch.shape.key_size));
  }
  TileWork work;
  work.sequence = batch.sequences[tile.sequence];
  work.Plan<Shared<kDType, kSize>::kKeys>(tile, tile_shape, batch.shape);
  Warp<kDType, kSize>(batch, shared, work).Run();
}

template <DType kDType, int kSize>
cudaError_t Launch(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  using Memory = Shared<kDType, kSize>;
  const int needed = std::max(CeilDiv(batch.max_keys, Memory::kKeys), 1);
  const bool crowded = batch.tile_count > kCrowdedTiles && needed <= Memory::kWarps / 2;
  const int warps = crowded ? needed : Memory::kWarps;
  const size_t bytes = sizeof(Memory) - (Memory::kWarps - warps) * sizeof(typename Memory::Own);
  return LaunchKernel(DecodeAttention<kDType, kSize>,
                      {dim3(batch.tile_count), dim3(warps * kWarpSize), bytes, dependent}, stream,
                      batch, TilePacking(DecodeTile(batch.shape), batch.shape));
}

template <DType kDType>
cudaError_t LaunchAnySize(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  const int32_t size = std::max(batch.shape.key_size, batch.shape.value_size);
  if (size <= 64) return Launch<kDType, 64>(batch, dependent, stream);
  if (size <= 128) return Launch<kDType, 128>(batch, dependent, stream);
  return Launch<kDType, MaxDecodeSize(kDType)>(batch, dependent, stream);
}

}  // namespace

cudaError_t LaunchDecodeAttention(const AttentionBatch& batch, bool dependent,
                                  cudaStream_t stream) {
  const DType dtype = batch.shape.dtype;
  if (dtype == DType::kFloat32) return LaunchAnySize<DType::kFloat32>(batch, dependent, stream);
  return dtype == DType::kFloat16 ? LaunchAnySize<DType::kFloat16>(batch, dependent, stream)
                                  : LaunchAnySize<DType::kBFloat16>(batch, dependent, stream);
}

}  // namespace attnd::cuda
