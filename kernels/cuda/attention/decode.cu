// Attention for a few queries over many keys, on GPUs from sm_80.
//
// The time goes in reading K and V, so the aim is to keep reads under way. A block takes 16 rows,
// which are the query heads that share a key/value head, and one split of the keys. Its warps take
// alternate steps of those keys through buffers of their own, and meet only at the end.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/ampere/float_products.cuh"
#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/attention/code_tile.cuh"
#include "kernels/cuda/attention/kv_loaders.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/prefetch_keys.cuh"
#include "kernels/cuda/attention/prefetch_tables.cuh"
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/tile_sizes.h"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"

namespace attnd::cuda {
namespace {

constexpr int kRows = kDecodeTileRows;
// Of an H100, and of each of those.
constexpr int kMultiprocessors = 132;
constexpr int kSharedBytes = 228 << 10;

// Which of the two are coded.
enum class Codes : uint8_t { kNone, kKeys, kValues, kBoth };

// Up to 68 KB of buffers at every size: any of these GPUs holds a block.
template <DType kDType, int kSize, Codes kCodes>
struct Shared {
  static constexpr int kHeadBytes = kSize * BitsPerElement(kDType) / 8;
  static constexpr bool kCodedKeys = kCodes == Codes::kKeys || kCodes == Codes::kBoth;
  static constexpr bool kCodedValues = kCodes == Codes::kValues || kCodes == Codes::kBoth;
  static constexpr int kTokenBytes =
      (kCodedKeys ? kSize : kHeadBytes) + (kCodedValues ? kSize : kHeadBytes);
  static constexpr int kKeys = kTokenBytes <= 256 ? 32 : 16;
  static constexpr int kWarps = kHeadBytes == 512 ? 2 : 4;
  static constexpr int kBlocks = DecodeBlocks(kCodes == Codes::kBoth, kSize);
  static_assert(kPageTokens % kKeys == 0);

  template <bool kCoded>
  using Tile = std::conditional_t<kCoded, CodeTile<kKeys, kSize>, WarpTileOf<kDType, kKeys, kSize>>;
  struct Stage {
    Tile<kCodedKeys> k;
    Tile<kCodedValues> v;
  };
  static constexpr int kStages = std::max<int>((64 << 10) / (kWarps * sizeof(Stage)), 2);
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
  RowWriter writers[kRows];
  QueryUnits<kSize> q_units;
  WarpTileOf<kDType, kRows, kSize> q;
  // A launch of many tiles leaves out the warps that would have no keys, so that more blocks fit.
  Own warps[kWarps];
};

template <DType kDType, int kSize, Codes kCodes>
class Warp {
 public:
  // `work` is the thread's own copy, with which it can start reading before the block has met.
  __device__ Warp(const AttentionBatch& batch, Shared<kDType, kSize, kCodes>& shared,
                  const TileWork& work)
      : batch_(batch),
        shared_(shared),
        work_(shared.work),
        index_(FreshWarp()),
        first_key_(work.first_key + index_ * kKeys),
        end_key_(work.end_key),
        kv_head_(work.kv_head),
        has_padding_mask_(work.sequence.mask.DependsOnColumnOnly()) {
    // Ahead of the keys, or all warps would wait for the last of those with no read under way.
    if (index_ == Warps() - 1) work.LoadQueries<kDType, kWarpSize>(batch_, shared_.q, Lane());
    EndCopyGroup();
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) Load(work, step);
    // The rest is shared out, and spares the first warp, which alone has keys if those are few.
    if (index_ == Warps() / 4 && Lane() < kRows) {
      if (Lane() == 0) shared_.work = work;
      if (work.step_flags != 0) {
        shared_.row_options[Lane()] = RowOptions::For(work, Lane(), batch_.shape.q_heads);
      }
    }
    if (index_ == Warps() / 2 && Lane() < kRows) {
      shared_.writers[Lane()] = RowWriter(batch_, work.sequence, work.RowAsTile(Lane()));
    }
  }

  __device__ __forceinline__ void Run() {
    AwaitCopies<kStages>();
    __syncthreads();
    if constexpr (kCodedKeys) {
      SplitQueries(shared_.q, shared_.q_units, batch_.shape.dtype, batch_.kv.keys.size);
      __syncthreads();
    }

    OnlineSoftmax softmax(work_.unit);
    Fragment<kSize> out[1] = {};
    for (unsigned step = 0; KeyOf(step) < end_key_; ++step) {
      Attend(StageOf(step), KeyOf(step), softmax, out);
      __syncwarp();
      Load(work_, step + kStages);
    }

    LeavePart(softmax, out[0], shared_.warps[FreshWarp()].part);
    if constexpr (kCodedValues) {
      WriteCodedRows();
    } else {
      WriteRows();
    }
  }

 private:
  using Stage = Shared<kDType, kSize, kCodes>::Stage;
  using Part = Shared<kDType, kSize, kCodes>::Part;
  static constexpr int kKeys = Shared<kDType, kSize, kCodes>::kKeys;
  static constexpr int kWarps = Shared<kDType, kSize, kCodes>::kWarps;
  static constexpr int kStages = Shared<kDType, kSize, kCodes>::kStages;
  static constexpr bool kCodedKeys = Shared<kDType, kSize, kCodes>::kCodedKeys;
  static constexpr bool kCodedValues = Shared<kDType, kSize, kCodes>::kCodedValues;
  static constexpr int kStride = kKeys * kWarps;

  __device__ static int Thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int Warps() { return static_cast<int>(blockDim.x / kWarpSize); }
  __device__ Stage& StageOf(unsigned step) const {
    return shared_.warps[index_].stages[step % kStages];
  }

  __device__ int KeyOf(unsigned step) const {
    return first_key_ + static_cast<int>(step) * kStride;
  }

  // Finding a step's keys takes longer than starting their copies, so each lane does it for one.
  __device__ __forceinline__ void FindSteps(const TileWork& work, unsigned first_step) {
    const AttentionSequence& sequence = work.sequence;
    const int key = KeyOf(first_step + Lane());
    const KeyPlace place = sequence.PlaceOf(key);
    const HeadRows k = sequence.HeadOrigin(batch_.kv.keys, work.kv_head);
    const HeadRows v = sequence.HeadOrigin(batch_.kv.values, work.kv_head);
    const auto before = [&](int end) {
      return static_cast<uint32_t>((uint64_t{1} << min(max(end - key, 0), kKeys)) - 1);
    };
    found_live_ = before(sequence.kv_len) & ~before(sequence.first_kept);
    if constexpr (kCodes != Codes::kNone) found_page_ = place.page;
    if constexpr (!kCodedKeys) found_k_ = k.From(place);
    if constexpr (!kCodedValues) found_v_ = v.From(place);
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
      auto& stage = PerLane(StageOf(step));
      const auto load_codes = [&](auto& tile, const KvView& view) {
        const int key = kStride % kPageTokens == 0 ? first_key_ : KeyOf(step);
        const KeyPlace place = {__shfl_sync(kAllLanes, found_page_, lane), key & (kPageTokens - 1)};
        tile.Load(view, kv_head_, place, live);
      };
      if constexpr (kCodedKeys) {
        load_codes(stage.k, batch_.kv.keys);
      } else {
        load(stage.k, batch_.kv.keys, found_k_);
      }
      if constexpr (kCodedValues) {
        load_codes(stage.v, batch_.kv.values);
      } else {
        load(stage.v, batch_.kv.values, found_v_);
      }
    }
    EndCopyGroup();
  }

  __device__ __forceinline__ void Attend(const Stage& tiles, int key, OnlineSoftmax& softmax,
                                         Fragment<kSize> (&out)[1]) {
    const KeyStep step = work_.StepAt<kKeys>(key);
    const ScoreOptions<kKeys> options(work_, shared_.row_options, 0, step);
    const Visible visible = step.plain() ? Visible{} : options.FindVisible();
    AwaitCopies<kStages - 1>();
    Fragment<kKeys> scores[1] = {};
    if constexpr (kCodedKeys) {
      AddScores(scores[0], shared_.q, shared_.q_units, tiles.k);
    } else {
      AddProductTransposed<kDType>(scores, shared_.q, 0, tiles.k);
    }
    if (!step.plain()) {
      options.template Alter<kDType>(scores[0]);
      if (step.hides()) visible.Hide(scores[0]);
    }
    softmax.FindMax(scores[0]);
    if (__any_sync(kAllLanes, softmax.HasHugeMax())) softmax.SubtractHugeMax(scores[0]);
    softmax.Exponentiate<kDType>(scores[0]);
    softmax.Rescale(out[0]);
    if constexpr (kCodedValues) {
      AddCodedValues(out[0], scores[0], tiles.v);
    } else {
      AddValues(out, scores, tiles.v);
    }
  }

  __device__ __forceinline__ static void AddValues(Fragment<kSize> (&out)[1],
                                                   Fragment<kKeys> (&scores)[1],
                                                   const auto& values) {
    PackedFragment<kDType, kKeys> weights[1];
    weights[0].Pack(scores[0]);
    AddProduct(out, weights, values);
    if constexpr (kDType != DType::kFloat32) {
      // The tensor cores have time to spare, so they also take what rounding the weights left over.
      scores[0].ForEach([&](float& weight, int half, int i) { weight -= weights[0](half, i); });
      weights[0].Pack(scores[0]);
      AddProduct(out, weights, values);
    }
  }

  __device__ __forceinline__ void LeavePart(const OnlineSoftmax& softmax, Fragment<kSize>& out,
                                            Part& part) {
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
      for (int i = 0; i < out.kPerRow; i += kCodedValues ? 4 : 2) {
        if constexpr (kCodedValues) {
          *reinterpret_cast<float4*>(&part.sums[row][CodedColumn(i)]) = {
              out(half, i), out(half, i + 2), out(half, i + 1), out(half, i + 3)};
        } else {
          *reinterpret_cast<float2*>(&part.sums[row][out.Column(i)]) = {out(half, i),
                                                                        out(half, i + 1)};
        }
      }
    }
  }

  // The warps' parts of one row, merged. A warp that was left out counts as one that saw no key.
  class MergedRow {
   public:
    __device__ __forceinline__ MergedRow(const Shared<kDType, kSize, kCodes>& shared, int row)
        : shared_(shared), row_(row) {
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        weights_[i] = PartOf(i).max[row];
        max_ = fmaxf(max_, weights_[i]);
      }
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        weights_[i] = PartWeight(i < Warps() ? weights_[i] : -INFINITY, max_);
        sum_ = fmaf(weights_[i], PartOf(i).sum[row], sum_);
      }
    }

    __device__ float max() const { return max_; }
    __device__ float sum() const { return sum_; }

    // Four of its weighted values.
    __device__ __forceinline__ float4 Values(int column) const {
      float4 sums = {};
#pragma unroll
      for (int i = 0; i < kWarps; ++i) {
        const float4 values = *reinterpret_cast<const float4*>(&PartOf(i).sums[row_][column]);
        sums = MultiplyAdd(weights_[i], i < Warps() ? values : float4{}, sums);
      }
      return sums;
    }

   private:
    __device__ const Part& PartOf(int warp) const {
      return shared_.warps[min(warp, Warps() - 1)].part;
    }

    const Shared<kDType, kSize, kCodes>& shared_;
    int row_;
    float max_ = -INFINITY;
    float sum_ = 0;
    float weights_[kWarps];
  };

  // 32, 16 or 8 lanes take a row, so that one round is enough in a block of four warps.
  __device__ __forceinline__ void WriteRows() {
    const int rows = work_.rows;
    const int shift = 5 - (rows > Warps() ? 1 : 0) - (rows > 2 * Warps() ? 1 : 0);
    const int lane = Thread() & ((1 << shift) - 1);
    const int pitch = HeadPitch(kDType, batch_.shape.value_size);
    __syncthreads();
#pragma unroll 1
    for (int row = Thread() >> shift; row < rows; row += Warps() * kWarpSize >> shift) {
      const RowWriter writer = shared_.writers[row];
      const MergedRow merged(shared_, row);
      const float scale = writer.Finish(work_.sequence, merged.max(), merged.sum(), lane == 0);
#pragma unroll 1
      for (int column = 4 * lane; column < pitch; column += 4 << shift) {
        writer.Write(kDType, column, merged.Values(column), scale);
      }
    }
  }

  // Half of a warp takes a group of a row, and undoes its rotation.
  __device__ __forceinline__ void WriteCodedRows() {
    constexpr int kGroups = CodeGroups(kSize);
    constexpr int kRowsOfWarp = 2 / kGroups;
    const GroupLane lane(batch_.kv.values.size, Lane() / kGroupLanes % kGroups);
    const int rows = work_.rows;
    const int column = lane.column();
    const bool in_out = column < HeadPitch(kDType, batch_.shape.value_size);
    __syncthreads();
#pragma unroll 1
    for (int first = FreshWarp() * kRowsOfWarp; first < rows; first += Warps() * kRowsOfWarp) {
      const int row = first + Lane() / kGroupLanes / kGroups;
      const MergedRow merged(shared_, min(row, rows - 1));
      const float4 low = merged.Values(column % kSize);
      const float4 high = merged.Values(column % kSize + 4);
      Octet sums = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      lane.Unrotate(sums);
      if (row < rows && in_out) {
        const RowWriter writer = shared_.writers[row];
        const float scale = writer.Finish(work_.sequence, merged.max(), merged.sum(), column == 0);
        const DType dtype = batch_.shape.dtype;
        writer.Write(dtype, column, {sums[0], sums[1], sums[2], sums[3]}, scale);
        writer.Write(dtype, column + 4, {sums[4], sums[5], sums[6], sums[7]}, scale);
      }
    }
  }

  const AttentionBatch& batch_;
  Shared<kDType, kSize, kCodes>& shared_;
  const TileWork& work_;
  int index_;
  int first_key_;
  int end_key_;
  int kv_head_;
  bool has_padding_mask_;
  // Of the lane's step.
  HeadRows found_k_ = {};
  HeadRows found_v_ = {};
  int32_t found_page_ = kNoPage;
  uint32_t found_live_ = 0;
};

template <DType kDType, int kSize, Codes kCodes>
__global__ void __launch_bounds__(Shared<kDType, kSize, kCodes>::kWarps* kWarpSize,
                                  Shared<kDType, kSize, kCodes>::kBlocks)
    DecodeAttention(const __grid_constant__ AttentionBatch batch, TilePacking tile_shape,
                    KeyPrefetch prefetch) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDType, kSize, kCodes>*>(memory);
  AwaitPreviousKernel();
  AllowDependentLaunch();
  // None of these waits for the tile.
  if (threadIdx.x >= blockDim.x - kWarpSize) {
    PrefetchTables(batch);
    PrefetchShare(batch.q, int64_t{batch.q_rows} * batch.shape.q_heads *
                               HeadBytes(kDType, batch.shape.key_size));
  }
  const AttentionTile tile = batch.tiles[blockIdx.x];
  if (threadIdx.x / kWarpSize == blockDim.x / kWarpSize / 2) prefetch.Start(batch);
  TileWork work;
  work.sequence = batch.sequences[tile.sequence];
  work.Plan<Shared<kDType, kSize, kCodes>::kKeys>(tile, tile_shape, batch.shape);
  Warp<kDType, kSize, kCodes>(batch, shared, work).Run();
}

template <DType kDType, int kSize, Codes kCodes>
cudaError_t Launch(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  using Memory = Shared<kDType, kSize, kCodes>;
  const int needed = std::max(CeilDiv(batch.max_keys, Memory::kKeys), 1);
  const bool one_wave = batch.tile_count <= kMultiprocessors * Memory::kBlocks;
  const int warps = !one_wave && needed <= Memory::kWarps / 2 ? needed : Memory::kWarps;
  // Whole blocks take their share of shared memory, so that no more than kBlocks fit.
  const size_t bytes =
      warps == Memory::kWarps
          ? std::max<size_t>(sizeof(Memory), kSharedBytes / (Memory::kBlocks + 1))
          : sizeof(Memory) - (Memory::kWarps - warps) * sizeof(typename Memory::Own);
  return LaunchKernel(DecodeAttention<kDType, kSize, kCodes>,
                      {dim3(batch.tile_count), dim3(warps * kWarpSize), bytes, dependent}, stream,
                      batch, TilePacking(DecodeTile(batch.shape), batch.shape),
                      one_wave ? KeyPrefetch(batch) : KeyPrefetch());
}

template <DType kDType, Codes kCodes = Codes::kNone>
cudaError_t LaunchAnySize(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  const int32_t size = std::max(batch.shape.key_size, batch.shape.value_size);
  if (size <= 64) return Launch<kDType, 64, kCodes>(batch, dependent, stream);
  if (size <= 128) return Launch<kDType, 128, kCodes>(batch, dependent, stream);
  return Launch<kDType, MaxDecodeSize(kDType), kCodes>(batch, dependent, stream);
}

template <DType kDType>
cudaError_t LaunchHalves(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  if (batch.kv.keys.coded()) return LaunchAnySize<kDType, Codes::kKeys>(batch, dependent, stream);
  if (batch.kv.values.coded())
    return LaunchAnySize<kDType, Codes::kValues>(batch, dependent, stream);
  return LaunchAnySize<kDType>(batch, dependent, stream);
}

}  // namespace

cudaError_t LaunchDecodeAttention(const AttentionBatch& batch, bool dependent,
                                  cudaStream_t stream) {
  const DType dtype = batch.shape.dtype;
  if (dtype == DType::kFloat32) return LaunchAnySize<DType::kFloat32>(batch, dependent, stream);
  if (batch.kv.keys.coded() && batch.kv.values.coded()) {
    // It serves both dtypes, which it tells apart only as it reads q and writes out.
    return LaunchAnySize<DType::kBFloat16, Codes::kBoth>(batch, dependent, stream);
  }
  return dtype == DType::kFloat16 ? LaunchHalves<DType::kFloat16>(batch, dependent, stream)
                                  : LaunchHalves<DType::kBFloat16>(batch, dependent, stream);
}

}  // namespace attnd::cuda
