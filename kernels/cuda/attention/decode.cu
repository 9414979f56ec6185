// Attention for a few queries over many keys, on GPUs from sm_80.
//
// The time goes in reading K and V, so the aim is to keep reads under way. A block takes 16 rows,
// which are the query heads that share a key/value head, and one split of the keys. Its warps take
// alternate steps of those keys through buffers of their own, and meet only at the end.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/ampere/float_products.cuh"
#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/attention/code_tile.cuh"
#include "kernels/cuda/attention/decode_block.cuh"
#include "kernels/cuda/attention/decode_loader.cuh"
#include "kernels/cuda/attention/decode_rows.cuh"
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
// Tiles with up to so many keys spend much of their time starting and ending, which more blocks
// hide.
constexpr int kMaxShortTileKeys = 1024;
// EvictFirst saves a few microseconds, but slows reads by a few percent.
constexpr double kMaxEvictFirstBytes = 256 << 20;
// Where two heads share a cache line, it may leave L2 before its second use.
constexpr double kMaxSharedEvictFirstBytes = 32 << 20;

template <DType kDType, int kSize, Codes kCodes>
class Warp {
 public:
  using Block = DecodeBlock<kDType, kSize, kCodes>;

  // `work` is the thread's own copy, with which it can start reading before the block has met.
  __device__ Warp(const AttentionBatch& batch, Block& block, const TileWork& work, int warp,
                  bool evict_first)
      : batch_(batch),
        block_(block),
        work_(block.work),
        loader_(batch, block, work, warp, evict_first),
        plain_keys_{work.first_inner_key, work.step_flags == 0 ? work.end_inner_key : 0} {
    const int warps = DecodeWarps();
    // Ahead of the keys, or all warps would wait for the last of those with no read under way.
    if (warp == warps - 1) work.LoadQueries<kDType, kWarpSize>(batch_, block_.q, Lane());
    EndCopyGroup();
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) loader_.Load(work, step);
    // The rest is shared out, and spares the first warp, which alone has keys if those are few.
    if (warp == warps / 4 && Lane() < kRows) {
      if (Lane() == 0) block_.work = work;
      if (work.step_flags != 0) {
        block_.row_options[Lane()] = RowOptions::For(work, Lane(), batch_.shape.q_heads);
      }
    }
    if (kCodedKeys && warp == warps / 4) block_.q_units.Clear();
    if (warp == warps / 2 && Lane() < kRows) {
      block_.writers[Lane()] = RowWriter(batch_, work.sequence, work.RowAsTile(Lane()));
    }
  }

  __device__ __forceinline__ void Run() {
    AwaitCopies<kStages>();
    __syncthreads();
    if constexpr (kCodedKeys) {
      SplitQueries(block_.q, block_.q_units, work_.rows, batch_.shape.dtype, batch_.kv.keys.size);
      __syncthreads();
    }

    // Where both are coded, arithmetic takes nearly as long as reading does.
    if constexpr (kCodes == Codes::kBoth) {
      work_.rows <= kRows / 2 ? Walk<1>() : Walk<2>();
    } else {
      Walk<2>();
    }
    if constexpr (kCodedValues) {
      WriteCodedRows(batch_, block_);
    } else {
      WriteRows(batch_, block_);
    }
  }

 private:
  static constexpr int kKeys = Block::kKeys;
  static constexpr int kStages = Block::kStages;
  static constexpr bool kCodedKeys = Block::kCodedKeys;
  static constexpr bool kCodedValues = Block::kCodedValues;
  template <int kHalves>
  using Sums = std::conditional_t<kCodedValues, CodedSums<kHalves, kSize>, Fragment<kSize>[1]>;

  // Finds the warp's part, of the first 8 rows or of all.
  template <int kHalves>
  __device__ __forceinline__ void Walk() {
    OnlineSoftmax softmax(work_.unit);
    Sums<kHalves> out = {};
    for (unsigned step = 0; loader_.HasStep(step); ++step) {
      Attend<kHalves>(loader_.StageOf(step), loader_.KeyOf(step), softmax, out);
      __syncwarp();
      loader_.Load(work_, step + kStages);
    }
    LeavePart(softmax, out, block_.warps[FreshWarp()].part);
  }

  template <int kHalves>
  __device__ __forceinline__ void Attend(const Block::Stage& tiles, int key, OnlineSoftmax& softmax,
                                         Sums<kHalves>& out) {
    const bool plain = key >= plain_keys_.begin && key < plain_keys_.end;
    const KeyStep step = plain ? KeyStep{key, 0} : work_.StepAt<kKeys>(key);
    const ScoreOptions<kKeys> options(work_, block_.row_options, 0, step);
    const Visible visible = plain ? Visible{} : options.FindVisible();
    AwaitCopies<kStages - 1>();
    Fragment<kKeys> scores[1] = {};
    if constexpr (kCodedKeys) {
      AddScores<kHalves>(scores[0], block_.q, block_.q_units, tiles.k);
    } else {
      AddProductTransposed<kDType>(scores, block_.q, 0, tiles.k);
    }
    if (!plain) {
      options.template Alter<kDType>(scores[0]);
      if (step.hides()) visible.Hide(scores[0]);
    }
    // Scores that are known to be equal take hardly any instructions.
    scores[0].ForEach(
        [](float& score, int half, int /*i*/) { score = half < kHalves ? score : 0; });
    if constexpr (kCodedValues) {
      AddCodedValues(scores[0], tiles.v, softmax, out);
    } else {
      AddValues(scores, tiles.v, softmax, out);
    }
  }

  __device__ __forceinline__ static void AddCodedValues(Fragment<kKeys>& scores, const auto& values,
                                                        OnlineSoftmax& softmax, auto& out) {
    PackedFragment<DType::kCodes, kKeys> weights;
    if (!softmax.settled() || !softmax.TryToWeigh<0>(scores, weights, [] {})) [[unlikely]] {
      Fragment<8> factors = {1, 1, 1, 1};
      softmax.Weigh(scores, weights, factors);
      out.Scale(factors);
    }
    out.Add(weights, values);
  }

  __device__ __forceinline__ static void AddValues(Fragment<kKeys> (&scores)[1], const auto& values,
                                                   OnlineSoftmax& softmax,
                                                   Fragment<kSize> (&out)[1]) {
    softmax.FindMax(scores[0]);
    if (__any_sync(kAllLanes, softmax.HasHugeMax())) softmax.SubtractHugeMax(scores[0]);
    softmax.Exponentiate<kDType>(scores[0]);
    softmax.Rescale(out[0]);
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

  __device__ __forceinline__ void LeavePart(const OnlineSoftmax& softmax, auto& out,
                                            Block::Part& part) {
    using Layout = Fragment<kSize>;
    if constexpr (kCodedValues) out.Store(part.sums, work_.rows);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Layout::Row(half);
      const float sum = softmax.Sum(half);
      if (row >= work_.rows) continue;
      if (Lane() % 4 == 0) {
        part.max[row] = softmax.max(half) * work_.unit;
        part.sum[row] = sum;
      }
      if constexpr (!kCodedValues) {
#pragma unroll
        for (int i = 0; i < Layout::kPerRow; i += 2) {
          *reinterpret_cast<float2*>(&part.sums[row][Layout::Column(i)]) = {out[0](half, i),
                                                                            out[0](half, i + 1)};
        }
      }
    }
  }

  const AttentionBatch& batch_;
  Block& block_;
  const TileWork& work_;
  DecodeLoader<kDType, kSize, kCodes> loader_;
  // Steps that start among these need no option, and no look at `work_`.
  KeyRange plain_keys_;
};

template <DType kDType, int kSize, Codes kCodes>
__global__ void __launch_bounds__(DecodeBlock<kDType, kSize, kCodes>::kWarps* kWarpSize,
                                  DecodeBlock<kDType, kSize, kCodes>::kBlocks)
    DecodeAttention(const __grid_constant__ AttentionBatch batch, TilePacking tile_shape,
                    bool evict_first, const __grid_constant__ KeyPrefetch prefetch) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& block = *reinterpret_cast<DecodeBlock<kDType, kSize, kCodes>*>(memory);
  AwaitPreviousKernel();
  AllowDependentLaunch();
  // None of these waits for the tile.
  if (threadIdx.x / kWarpSize == blockDim.x / kWarpSize / 2) prefetch.Start(batch);
  if (threadIdx.x >= blockDim.x - kWarpSize) {
    PrefetchTables(batch);
    PrefetchQueries(batch, kDType);
  }
  const AttentionTile tile = batch.tiles[blockIdx.x];
  TileWork work;
  work.sequence = batch.sequences[tile.sequence];
  work.Plan<DecodeBlock<kDType, kSize, kCodes>::kKeys>(tile, tile_shape, batch.shape);
  Warp<kDType, kSize, kCodes>(batch, block, work, FreshWarp(), evict_first).Run();
}

template <DType kDType, int kSize, Codes kCodes>
cudaError_t Launch(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  using Block = DecodeBlock<kDType, kSize, kCodes>;
  const int needed = std::max(CeilDiv(batch.max_keys, Block::kKeys), 1);
  const bool one_wave = batch.tile_count <= kMultiprocessors * Block::kBlocks;
  const int warps = !one_wave && needed <= Block::kWarps / 2 ? needed : Block::kWarps;
  // Whole blocks take their share of shared memory, so that no more than so many fit.
  const auto share_of = [](int blocks) {
    return std::max<size_t>(sizeof(Block), kSharedBytes / (blocks + 1));
  };
  const size_t largest_bytes = share_of(DecodeBlocksOnLongTiles(batch.shape));
  const int tile_keys = batch.max_keys / batch.max_splits;
  size_t bytes =
      one_wave || tile_keys <= kMaxShortTileKeys ? share_of(Block::kBlocks) : largest_bytes;
  if (warps < Block::kWarps) {
    bytes = sizeof(Block) - (Block::kWarps - warps) * sizeof(typename Block::Own);
  }
  const double key_bytes = 1.0 * tile_keys * batch.tile_count * batch.shape.page().token_bytes();
  const bool heads_share_lines = batch.pool_bytes == 0 && batch.kv.keys.head_bytes % 64 != 0;
  const bool evict_first =
      key_bytes <= (heads_share_lines ? kMaxSharedEvictFirstBytes : kMaxEvictFirstBytes);

  const auto kernel = DecodeAttention<kDType, kSize, kCodes>;
  const cudaError_t error = AllowSharedBytes(reinterpret_cast<const void*>(kernel), largest_bytes);
  if (error != cudaSuccess) return error;
  return LaunchKernel(kernel, {dim3(batch.tile_count), dim3(warps * kWarpSize), bytes, dependent},
                      stream, batch, TilePacking(DecodeTile(batch.shape), batch.shape), evict_first,
                      one_wave ? KeyPrefetch(batch) : KeyPrefetch());
}

template <DType kDType, Codes kCodes = Codes::kNone>
cudaError_t LaunchAnySize(const AttentionBatch& batch, bool dependent, cudaStream_t stream) {
  const int32_t size = DecodeSize(batch.shape);
  if (size == 64) return Launch<kDType, 64, kCodes>(batch, dependent, stream);
  if (size == 128) return Launch<kDType, 128, kCodes>(batch, dependent, stream);
  if constexpr (kDType != DType::kFloat32 && kCodes == Codes::kNone) {
    if (size == 192) return Launch<kDType, 192, kCodes>(batch, dependent, stream);
  }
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
  if (AllCoded(batch.shape.format)) {
    // It serves both dtypes, which it tells apart only as it reads q and writes out.
    return LaunchAnySize<DType::kBFloat16, Codes::kBoth>(batch, dependent, stream);
  }
  return dtype == DType::kFloat16 ? LaunchHalves<DType::kFloat16>(batch, dependent, stream)
                                  : LaunchHalves<DType::kBFloat16>(batch, dependent, stream);
}

}  // namespace attnd::cuda
