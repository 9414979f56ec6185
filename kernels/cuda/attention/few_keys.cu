// Attention for small requests of plain sequences, in float16 and bfloat16.
//
// The time goes in a block's chain of instructions, so this kernel does without most options, and
// without an online softmax. A block loads 16 rows of q and all their keys and values at once, in
// strips of 16. Its warps share out the strips of keys, and weigh them. Then each adds up a quarter
// of the columns of the values, so there are no sums to merge.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/warp_tile.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/prefetch_keys.cuh"
#include "kernels/cuda/attention/prefetch_tables.cuh"
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/attention/store_rows.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/dependent_launch.cuh"
#include "kernels/softmax_row.h"

namespace attnd::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRows = kDecodeTileRows;
constexpr int kStripKeys = 16;
constexpr int kMaxKeys = AttentionSequence::kMaxPlainKeys;
constexpr int kMaxStrips = kMaxKeys / kStripKeys;
static_assert(kMaxKeys <= 2 * kPageTokens && kMaxStrips % kWarps == 0);

using Scores = Fragment<kStripKeys>;

template <DType kDType, int kSize>
struct Shared {
  // A lane's, for the same lane of every warp. `rest` is what rounding left over.
  struct alignas(16) Weights {
    PackedFragment<kDType, kStripKeys> rounded;
    PackedFragment<kDType, kStripKeys> rest;
  };
  struct Strip {
    union {
      WarpTile<kStripKeys, kSize> k;
      Weights weights[kWarpSize];
    };
    WarpTile<kStripKeys, kSize> v;
  };

  WarpTile<kRows, kSize> q;
  // Each warp's largest score.
  alignas(16) float max[kRows][kWarps];
  // A launch leaves out those that it does not need, so that more blocks fit.
  Strip strips[kMaxStrips];
};

template <DType kDType, int kSize>
class Block {
 public:
  __device__ Block(const AttentionBatch& batch, const TilePacking& packing,
                   const AttentionTile& tile, Shared<kDType, kSize>& shared)
      : batch_(batch),
        packing_(packing),
        tile_(tile),
        sequence_(batch.sequences[tile.sequence]),
        shared_(shared),
        rows_(min(packing.queries, sequence_.q_len - tile.first_query) * packing.heads),
        strips_(static_cast<int>(CeilDiv<uint32_t>(sequence_.kv_len, kStripKeys))) {}

  __device__ __forceinline__ void Run() {
    Load();
    const KeyRange windows[] = {sequence_.Window(Query(Scores::Row(0))),
                                sequence_.Window(Query(Scores::Row(1)))};
    AwaitOwnCopies();
    __syncthreads();

    Scores scores[kMaxStrips / kWarps];
    float max[2] = {-INFINITY, -INFINITY};
    ForOwnStrips([&](int own, int strip) {
      scores[own] = Score(strip, windows);
      scores[own].ForEach([&](float score, int half, int) { max[half] = fmaxf(max[half], score); });
    });
    FindBlockMax(max);
    ForOwnStrips([&](int own, int strip) { Weigh(scores[own], max, strip); });
    __syncthreads();

    Fragment<kColumns> out = {};
    Scores sums = {};
#pragma unroll 1
    for (int strip = 0; strip < strips_; ++strip) AddValues(strip, out, sums);
    Store(max, {sums(0, 0), sums(1, 0)}, out);
  }

 private:
  static constexpr int kColumns = kSize / kWarps;

  __device__ static uint64_t WideProduct(uint32_t a, uint32_t b) { return uint64_t{a} * b; }
  __device__ int Query(int row) const { return tile_.first_query + packing_.QueriesBefore(row); }
  __device__ int Head(int row) const {
    return tile_.first_head + row - packing_.QueriesBefore(row) * packing_.heads;
  }
  // In q, out and lse.
  __device__ uint64_t RowIndex(int row) const {
    return WideProduct(sequence_.q_row + Query(row), batch_.shape.q_heads) + Head(row);
  }

  __device__ __forceinline__ void ForOwnStrips(auto function) const {
#pragma unroll
    for (int own = 0; own < kMaxStrips / kWarps; ++own) {
      if (own * kWarps + warp_ >= strips_) return;
      function(own, own * kWarps + warp_);
    }
  }

  // A thread shares one row of each strip with 7 neighbours.
  __device__ __forceinline__ void Load() const {
    const auto thread = static_cast<int>(threadIdx.x);
    const int row = thread / 8;
    const auto load = [&](auto& tile, const KvView& view, const void* heads, uint64_t head,
                          bool live) {
      const std::byte* from =
          static_cast<const std::byte*>(heads) + head * static_cast<uint32_t>(view.head_bytes);
      tile.template Load<kThreads>(
          thread, 2 * view.size, [&](int) { return live; }, [&](int) { return from; });
    };
    const auto& [keys, values] = batch_.kv;
    const bool paged = sequence_.pages != nullptr;
    const auto page_at = [&](int key) {
      return paged && key < sequence_.kv_len ? __ldg(sequence_.pages + key / kPageTokens) : 0;
    };
    const int32_t pages[] = {page_at(0), page_at(kPageTokens)};
    load(shared_.q, keys, batch_.q, RowIndex(row), row < rows_);

    const int kv_head = packing_.KvHead(tile_.first_head);
#pragma unroll 1
    for (int strip = 0; strip < strips_; ++strip) {
      const int key = strip * kStripKeys + row;
      const bool live = key < sequence_.kv_len;
      const uint64_t page = WideProduct(key < kPageTokens ? pages[0] : pages[1], kPoolUnit);
      const uint64_t head = paged ? WideProduct(kv_head, kPageTokens) + (key & (kPageTokens - 1))
                                  : WideProduct(sequence_.kv_row + key, keys.heads) + kv_head;
      load(shared_.strips[strip].k, keys, paged ? keys.pages + page : keys.rows, head, live);
      load(shared_.strips[strip].v, values, paged ? values.pages + page : values.rows, head, live);
    }
  }

  // A hidden score is replaced, so a NaN in its key goes no further.
  __device__ __forceinline__ Scores Score(int strip, const KeyRange (&windows)[2]) const {
    Scores scores[1] = {};
    AddProductTransposed<kDType>(scores, shared_.q, 0, shared_.strips[strip].k);
    scores[0].ForEach([&](float& score, int half, int i) {
      const int key = strip * kStripKeys + Scores::Column(i);
      const bool visible = key >= windows[half].begin && key < windows[half].end;
      score = visible ? score * sequence_.scale : -INFINITY;
    });
    return scores[0];
  }

  // From the largest of the thread's own scores in each of its rows.
  __device__ __forceinline__ void FindBlockMax(float (&max)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      max[half] = MaxOverLanes<4>(max[half]);
      if (Lane() % 4 == 0) shared_.max[Scores::Row(half)][warp_] = max[half];
    }
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      for (const float other : shared_.max[Scores::Row(half)]) max[half] = fmaxf(max[half], other);
    }
  }

  __device__ __forceinline__ void Weigh(Scores& scores, const float (&max)[2], int strip) const {
    typename Shared<kDType, kSize>::Weights weights;
    scores.ForEach([&](float& score, int half, int) { score = PartWeight(score, max[half]); });
    weights.rounded.Pack(scores);
    scores.ForEach([&](float& weight, int half, int i) { weight -= weights.rounded(half, i); });
    weights.rest.Pack(scores);
    shared_.strips[strip].weights[Lane()] = weights;
  }

  // Values of 1 give the sum of a row's weights, in each of its elements.
  __device__ __forceinline__ void AddValues(int strip, Fragment<kColumns>& out,
                                            Scores& sums) const {
    const auto [rounded, rest] = shared_.strips[strip].weights[Lane()];
    uint32_t values[kColumns / 16][4];
#pragma unroll
    for (int square = 0; square < kColumns / 16; ++square) {
      shared_.strips[strip].v.template ReadSquare<true>(values[square], 0,
                                                        warp_ * kColumns + 16 * square);
    }
    const auto add = [&](const PackedFragment<kDType, kStripKeys>& weights) {
      const uint32_t ones = PackPair<kDType>(1, 1);
      AddSquareProduct<kDType>(sums.values, weights.pairs, {ones, ones, ones, ones});
#pragma unroll
      for (int square = 0; square < kColumns / 16; ++square)
        AddSquareProduct<kDType>(&out.values[8 * square], weights.pairs, values[square]);
    };
    add(rounded);
    add(rest);
  }

  __device__ __forceinline__ void Store(const float (&max)[2], const float (&sum)[2],
                                        Fragment<kColumns>& out) const {
    float scales[] = {sum[0] == 0 ? 0 : 1 / sum[0], sum[1] == 0 ? 0 : 1 / sum[1]};
    if (batch_.lse != nullptr || sequence_.sinks != nullptr) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = Scores::Row(half);
        const float sink = sequence_.sinks != nullptr ? sequence_.sinks[Head(row)] : -INFINITY;
        const RowResult result = FinishSoftmax(max[half], sum[half], sink);
        scales[half] = result.out_scale;
        if (batch_.lse != nullptr && row < rows_ && warp_ == 0 && Lane() % 4 == 0)
          batch_.lse[RowIndex(row)] = result.lse;
      }
    }
    const int pitch = HeadPitch(kDType, batch_.shape.value_size);
    const int first_column = warp_ * kColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = Scores::Row(half);
      auto* head =
          static_cast<uint16_t*>(batch_.out) + RowIndex(row) * static_cast<uint32_t>(pitch);
      StoreScaledRow<kDType>(out, half, scales[half], head + first_column,
                             row < rows_ ? min(pitch - first_column, kColumns) : 0);
    }
  }

  const AttentionBatch& batch_;
  const TilePacking& packing_;
  const AttentionTile tile_;
  const AttentionSequence sequence_;
  Shared<kDType, kSize>& shared_;
  const int warp_ = static_cast<int>(threadIdx.x / kWarpSize);
  // Those that lie within the sequence.
  const int rows_;
  const int strips_;
};

template <DType kDType, int kSize>
__global__ void __launch_bounds__(kThreads, FewKeysBlocks(kSize))
    FewKeysAttention(const __grid_constant__ AttentionBatch batch,
                     const __grid_constant__ TilePacking packing,
                     const __grid_constant__ KeyPrefetch prefetch) {
  extern __shared__ __align__(128) std::byte memory[];
  AwaitPreviousKernel();
  AllowDependentLaunch();
  const AttentionTile tile = batch.tiles[blockIdx.x];
  // These run while the tile is on its way.
  const int warp = static_cast<int>(threadIdx.x / kWarpSize);
  if (warp == 0) PrefetchTables(batch);
  if (warp == 1) PrefetchQueries(batch, kDType);
  if (warp == 2) prefetch.Start(batch);
  __syncwarp();
  Block<kDType, kSize>(batch, packing, tile, *reinterpret_cast<Shared<kDType, kSize>*>(memory))
      .Run();
}

template <DType kDType, int kSize>
cudaError_t Launch(const AttentionBatch& batch, int workers, cudaStream_t stream) {
  using Memory = Shared<kDType, kSize>;
  const auto kernel = FewKeysAttention<kDType, kSize>;
  const cudaError_t error = AllowSharedBytes(reinterpret_cast<const void*>(kernel), sizeof(Memory));
  if (error != cudaSuccess) return error;
  const int spare_strips = (kMaxKeys - std::min(batch.max_keys, kMaxKeys)) / kStripKeys;
  const size_t bytes = sizeof(Memory) - spare_strips * sizeof(typename Memory::Strip);
  return LaunchKernel(kernel, {dim3(batch.tile_count), kThreads, bytes, true}, stream, batch,
                      TilePacking(DecodeTile(batch.shape), batch.shape),
                      batch.tile_count <= workers ? KeyPrefetch(batch) : KeyPrefetch());
}

template <DType kDType>
cudaError_t LaunchAnySize(const AttentionBatch& batch, int workers, cudaStream_t stream) {
  const int32_t size = DecodeSize(batch.shape);
  if (size == 64) return Launch<kDType, 64>(batch, workers, stream);
  if (size == 128) return Launch<kDType, 128>(batch, workers, stream);
  if (size == 192) return Launch<kDType, 192>(batch, workers, stream);
  return Launch<kDType, 256>(batch, workers, stream);
}

}  // namespace

cudaError_t LaunchFewKeysAttention(const AttentionBatch& batch, int workers, cudaStream_t stream) {
  return batch.shape.dtype == DType::kFloat16
             ? LaunchAnySize<DType::kFloat16>(batch, workers, stream)
             : LaunchAnySize<DType::kBFloat16>(batch, workers, stream);
}

}  // namespace attnd::cuda
