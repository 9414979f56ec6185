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
#include "kernels/cuda/attention/prefetch_tables.cuh"
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/tile_sizes.h"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"

namespace attnd::cuda {
namespace {

constexpr int kRows = kDecodeTileRows;
// More whole blocks than an H100 holds at once.
constexpr int kCrowdedTiles = 132 * kDecodeBlocks;

// Which of the two are coded.
enum class Codes : uint8_t { kNone, kKeys, kValues, kBoth };

// Up to 68 KB of buffers at every size: any of these GPUs holds one block, and an H100 three.
template <DType kDType, int kSize, Codes kCodes>
struct Shared {
  static constexpr int kHeadBytes = kSize * BitsPerElement(kDType) / 8;
  static constexpr bool kCodedKeys = kCodes == Codes::kKeys || kCodes == Codes::kBoth;
  static constexpr bool kCodedValues = kCodes == Codes::kValues || kCodes == Codes::kBoth;
  static constexpr int kTokenBytes =
      (kCodedKeys ? kSize : kHeadBytes) + (kCodedValues ? kSize : kHeadBytes);
  static constexpr int kKeys = kTokenBytes <= 256 ? 32 : 16;
  static constexpr int kWarps = kHeadBytes == 512 ? 2 : 4;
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
  QueryUnits<kSize> q_units;
  WarpTileOf<kDType, kRows, kSize> q;
  // A crowded launch leaves out the warps that would have no keys, so that more blocks fit.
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
    if constexpr (kCodedKeys) {
      SplitQueries(shared_.q, shared_.q_units, batch_.shape.dtype, batch_.kv.keys.size);
      __syncthreads();
    }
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
    if constexpr (kCodedValues) UnrotatePart();
    __syncthreads();
    const int lanes = work_.rows > Warps() ? kWarpSize / 4 : kWarpSize;
    const int shift = __ffs(lanes) - 1;
    for (int row = Thread() >> shift; row < work_.rows; row += Warps() * kWarpSize >> shift) {
      MergeRow(row, Thread() & (lanes - 1), lanes);
    }
  }

 private:
  static constexpr int kKeys = Shared<kDType, kSize, kCodes>::kKeys;
  static constexpr int kWarps = Shared<kDType, kSize, kCodes>::kWarps;
  static constexpr int kStages = Shared<kDType, kSize, kCodes>::kStages;
  static constexpr bool kCodedKeys = Shared<kDType, kSize, kCodes>::kCodedKeys;
  static constexpr bool kCodedValues = Shared<kDType, kSize, kCodes>::kCodedValues;
  static constexpr int kStride = kKeys * kWarps;

  __device__ static int Thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int Warps() { return static_cast<int>(blockDim.x / kWarpSize); }
  __device__ Shared<kDType, kSize, kCodes>::Own& own() const { return shared_.warps[index_]; }

  __device__ int KeyOf(unsigned step) const {
    return first_key_ + static_cast<int>(step) * kStride;
  }

  // Finding a step's keys takes longer than starting their copies, so each lane does it for one.
  __device__ __forceinline__ void FindSteps(const TileWork& work, unsigned first_step) {
    const AttentionSequence& sequence = work.sequence;
    const int key = KeyOf(first_step + Lane());
    if constexpr (kCodes != Codes::kNone) found_page_ = sequence.PlaceOf(key).page;
    if constexpr (!kCodedKeys) found_k_ = sequence.RowsOf(batch_.kv.keys, work.kv_head, key);
    if constexpr (!kCodedValues) found_v_ = sequence.RowsOf(batch_.kv.values, work.kv_head, key);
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
      const auto load_codes = [&](auto& tile, const KvView& view) {
        const KeyPlace place = {__shfl_sync(kAllLanes, found_page_, lane),
                                KeyOf(step) & (kPageTokens - 1)};
        tile.Load(view, work.kv_head, place, live);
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

  __device__ __forceinline__ void Attend(const Shared<kDType, kSize, kCodes>::Stage& tiles, int key,
                                         OnlineSoftmax& softmax, Fragment<kSize> (&out)[1]) {
    const KeyStep step = work_.StepAt<kKeys>(key);
    const ScoreOptions<kKeys> options(work_, shared_.row_options, 0, step);
    const Visible visible = step.plain() ? Visible{} : options.FindVisible();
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

  // The warp's part, two groups at a time. The merges that follow are linear.
  __device__ __forceinline__ void UnrotatePart() {
    constexpr int kGroups = CodeGroups(kSize);
    const GroupLane lane(batch_.kv.values.size, Lane() / kGroupLanes % kGroups);
    __syncwarp();
    for (int first = 0; first < work_.rows; first += 2 / kGroups) {
      const int row = first + Lane() / kGroupLanes / kGroups;
      const int size = row < work_.rows ? batch_.kv.values.size : 0;
      Octet sums;
      lane.Load(DType::kFloat32, own().part.sums[row], size, sums);
      lane.Unrotate(sums);
      lane.Store(sums, DType::kFloat32, own().part.sums[row], size);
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
  Shared<kDType, kSize, kCodes>& shared_;
  const TileWork& work_;
  int index_;
  int first_key_;
  int end_key_;
  bool has_padding_mask_;
  // Of the lane's step.
  HeadRows found_k_ = {};
  HeadRows found_v_ = {};
  int32_t found_page_ = kNoPage;
  uint32_t found_live_ = 0;
};

template <DType kDType, int kSize, Codes kCodes>
__global__ void __launch_bounds__(Shared<kDType, kSize, kCodes>::kWarps* kWarpSize, kDecodeBlocks)
    DecodeAttention(const __grid_constant__ AttentionBatch batch, TilePacking tile_shape) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kDType, kSize, kCodes>*>(memory);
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
  work.Plan<Shared<kDType, kSize, kCodes>::kKeys>(tile, tile_shape, batch.shape);
  Warp<kDType, kSize, kCodes>(batch, shared, work).Run();
}

template <DType kDType, int kSize, Codes kCodes>
cudaError_t Launch(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  using Memory = Shared<kDType, kSize, kCodes>;
  const int needed = std::max(CeilDiv(batch.max_keys, Memory::kKeys), 1);
  const bool crowded = batch.tile_count > kCrowdedTiles && needed <= Memory::kWarps / 2;
  const int warps = crowded ? needed : Memory::kWarps;
  const size_t bytes = sizeof(Memory) - (Memory::kWarps - warps) * sizeof(typename Memory::Own);
  return LaunchKernel(DecodeAttention<kDType, kSize, kCodes>,
                      {dim3(batch.tile_count), dim3(warps * kWarpSize), bytes, dependent}, stream,
                      batch, TilePacking(DecodeTile(batch.shape), batch.shape));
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
