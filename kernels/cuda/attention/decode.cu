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
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/tile_sizes.h"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"

namespace attnd::cuda {
namespace {

constexpr int kRows = kDecodeTileRows;
constexpr int kStages = 2;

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

  Own warps[kWarps];
  WarpTileOf<kDType, kRows, kSize> q;
  RowOptions row_options[kRows];
  TileWork work;
};

template <DType kDType, int kSize>
class Warp {
 public:
  __device__ Warp(const AttentionBatch& batch, Shared<kDType, kSize>& shared)
      : batch_(batch),
        shared_(shared),
        work_(shared.work),
        index_(FreshWarp()),
        first_key_(work_.first_key + index_ * kKeys),
        end_key_(work_.end_key),
        has_padding_mask_(work_.sequence.mask.DependsOnColumnOnly()) {}

  __device__ __forceinline__ void Run() {
    // Ahead of the keys, or all warps would wait for the last of those with no read under way.
    if (index_ == kWarps - 1) work_.LoadQueries<kDType, kWarpSize>(batch_, shared_.q, Lane());
    EndCopyGroup();
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) Load(step);
    if (work_.step_flags != 0 && threadIdx.x < kRows) {
      shared_.row_options[Lane()] = RowOptions::For(work_, Lane(), batch_.shape.q_heads);
    }
    AwaitCopies<kStages>();
    __syncthreads();
    AwaitCopies<kStages - 1>();

    OnlineSoftmax softmax(work_.unit);
    Fragment<kSize> out[1] = {};
    for (unsigned step = 0; KeyOf(step) < end_key_; ++step) {
      Attend(own().stages[step % kStages], KeyOf(step), softmax, out);
      __syncwarp();
      Load(step + kStages);
      AwaitCopies<kStages - 1>();
    }

    LeavePart(softmax, out[0]);
    __syncthreads();
    for (int row = index_; row < work_.rows; row += kWarps) MergeRow(row);
  }

 private:
  static constexpr int kKeys = Shared<kDType, kSize>::kKeys;
  static constexpr int kWarps = Shared<kDType, kSize>::kWarps;
  static constexpr int kStride = kKeys * kWarps;

  __device__ Shared<kDType, kSize>::Own& own() const { return shared_.warps[index_]; }

  __device__ int KeyOf(unsigned step) const {
    return first_key_ + static_cast<int>(step) * kStride;
  }

  // Finding a step's keys takes longer than starting their copies, so each lane does it for one.
  __device__ __forceinline__ void FindSteps(unsigned first_step) {
    const AttentionSequence& sequence = work_.sequence;
    const int key = KeyOf(first_step + Lane());
    found_k_ = sequence.RowsOf(batch_.kv.keys, work_.kv_head, key);
    found_v_ = sequence.RowsOf(batch_.kv.values, work_.kv_head, key);
    const auto before = [&](int end) {
      return static_cast<uint32_t>((uint64_t{1} << min(max(end - key, 0), kKeys)) - 1);
    };
    found_live_ = before(sequence.kv_len) & ~before(sequence.first_kept);
  }

  // Always ends a group of copies, so that a count of groups is a count of steps.
  __device__ __forceinline__ void Load(unsigned step) {
    if (KeyOf(step) < end_key_) {
      const int lane = static_cast<int>(step % kWarpSize);
      if (lane == 0) FindSteps(step);
      const uint32_t live =
          has_padding_mask_
              ? __ballot_sync(kAllLanes, !IsPadding(work_.sequence, KeyOf(step) + Lane() % kKeys))
              : __shfl_sync(kAllLanes, found_live_, lane);
      const auto load = [&](auto& tile, const KvView& view, const HeadRows& found) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes can exchange only numbers.
        const auto* first = reinterpret_cast<const std::byte*>(
            __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(found.first), lane));
        LoadAsync<kDType, kWarpSize>(tile, Lane(), view, {first, found.stride}, 0,
                                     [&](int row) { return (live >> row & 1) != 0; });
      };
      load(own().stages[step % kStages].k, batch_.kv.keys, found_k_);
      load(own().stages[step % kStages].v, batch_.kv.values, found_v_);
    }
    EndCopyGroup();
  }

  __device__ __forceinline__ void Attend(const Shared<kDType, kSize>::Stage& tiles, int key,
                                         OnlineSoftmax& softmax, Fragment<kSize> (&out)[1]) {
    const KeyStep step = work_.StepAt<kKeys>(key);
    ScoreOptions<kKeys> options(work_, shared_.row_options, 0, step);
    if (!step.plain()) options.FindVisible();
    Fragment<kKeys> scores[1] = {};
    AddProductTransposed<kDType>(scores, shared_.q, 0, tiles.k);
    if (!step.plain()) {
      options.template Alter<kDType>(scores[0]);
      options.Hide(scores[0]);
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

  __device__ __forceinline__ void MergeRow(int row) {
    float max = -INFINITY;
    for (const auto& warp : shared_.warps) max = fmaxf(max, warp.part.max[row]);
    float weights[kWarps];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      weights[i] = PartWeight(shared_.warps[i].part.max[row], max);
      sum = fmaf(weights[i], shared_.warps[i].part.sum[row], sum);
    }
    const RowWriter writer(batch_, work_.sequence, work_.RowAsTile(row), max, sum, Lane() == 0);
    for (int column = 4 * Lane(); column < batch_.shape.value_pitch(); column += 4 * kWarpSize) {
      float4 sums = {};
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        const float* values = &shared_.warps[i].part.sums[row][column];
        sums = MultiplyAdd(weights[i], *reinterpret_cast<const float4*>(values), sums);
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
    DecodeAttention(const __grid_constant__ AttentionBatch batch, TileShape tile_shape) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDType, kSize>*>(memory);
  AllowDependentLaunch();
  if (threadIdx.x == 0) {
    // Tile, sequence and pages each lead to the next, and no key is read until all have come. These
    // guesses are right for a step on one cache.
    PrefetchToL2(batch.sequences);
    PrefetchToL2(static_cast<const void*>(&batch.sequences->pages));
    const AttentionTile tile = batch.tiles[blockIdx.x];
    const AttentionSequence& sequence = shared.work.sequence = batch.sequences[tile.sequence];
    if (sequence.pages != nullptr) {
      PrefetchToL2(sequence.pages + tile.split * (sequence.split_keys / kPageTokens));
    }
    shared.work.template Plan<Shared<kDType, kSize>::kKeys>(tile, tile_shape, batch.shape);
  }
  __syncthreads();
  Warp<kDType, kSize>(batch, shared).Run();
}

template <DType kDType, int kSize>
cudaError_t Launch(const AttentionBatch& batch, cudaStream_t stream) {
  constexpr int kBytes = sizeof(Shared<kDType, kSize>);
  const auto kernel = DecodeAttention<kDType, kSize>;
  const cudaError_t error =
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (error != cudaSuccess) return error;
  kernel<<<batch.tile_count, Shared<kDType, kSize>::kWarps * kWarpSize, kBytes, stream>>>(
      batch, DecodeTile(batch.shape));
  return cudaGetLastError();
}

template <DType kDType>
cudaError_t LaunchAnySize(const AttentionBatch& batch, cudaStream_t stream) {
  const int32_t size = std::max(batch.shape.key_size, batch.shape.value_size);
  if (size <= 64) return Launch<kDType, 64>(batch, stream);
  if (size <= 128) return Launch<kDType, 128>(batch, stream);
  return Launch<kDType, MaxDecodeSize(kDType)>(batch, stream);
}

}  // namespace

cudaError_t LaunchDecodeAttention(const AttentionBatch& batch, cudaStream_t stream) {
  const DType dtype = batch.shape.dtype;
  if (dtype == DType::kFloat32) return LaunchAnySize<DType::kFloat32>(batch, stream);
  return dtype == DType::kFloat16 ? LaunchAnySize<DType::kFloat16>(batch, stream)
                                  : LaunchAnySize<DType::kBFloat16>(batch, stream);
}

}  // namespace attnd::cuda
