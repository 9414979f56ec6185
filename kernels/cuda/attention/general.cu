// Flash attention in plain float32 arithmetic, for any format, head size and GPU from sm_80.
//
// A block of 16 x 16 threads owns one tile and walks its visible keys 64 at a time. Heads pass
// through shared memory in slices of 64 columns, so 35 KB serves every head size.
//   scores   a thread has kOwnRows rows and 4 keys, 16 apart
//   output   it has the same rows and 4 adjacent columns of each slice
#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/kv_loaders.cuh"
#include "kernels/cuda/attention/launch.h"
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {
namespace {

constexpr int kSide = 16;
constexpr int kThreads = kSide * kSide;
constexpr int kKeys = kGeneralTileKeys;
constexpr int kSliceColumns = 4 * kSide;
constexpr int kOwnKeys = kKeys / kSide;
static_assert(kPageTokens % kKeys == 0);

// The spare float4 starts each row in another bank.
using SliceRow = float4[kSide + 1];

__device__ int Across() { return static_cast<int>(threadIdx.x % kSide); }
__device__ int Down() { return static_cast<int>(threadIdx.x / kSide); }

// `head_of(row)` is the address of a row's head, or null for a row of zeros.
template <int kRows>
__device__ __forceinline__ void LoadSlice(SliceRow (&slice)[kRows], const KvView& view,
                                          int first_column, auto head_of) {
#pragma unroll
  for (int step = 0; step < kRows / kSide; ++step) {
    const int row = step * kSide + Down();
    slice[row][Across()] = LoadScalar(view, head_of(row), first_column + 4 * Across());
  }
}

// The score of a dot product, or -inf if the key is hidden.
__device__ __forceinline__ float Score(const AttentionSequence& sequence, const RowOptions& row,
                                       int32_t query, int32_t key, float dot) {
  const KeyRange window = sequence.Window(query);
  if (key < window.begin || key >= window.end) return -INFINITY;
  float score = dot * sequence.scale;
  if (sequence.softcap != 0) score = sequence.softcap * tanhf(score / sequence.softcap);
  const Mask mask = {.data = row.mask_row};
  const int64_t column = key * sequence.mask.column_stride;
  if (sequence.mask.IsBool() && !mask.Bit(column)) return -INFINITY;
  if (sequence.mask.IsAdditive()) {
    const float value = LoadOne(sequence.mask.dtype, row.mask_row, column);
    if (value == -INFINITY) return -INFINITY;
    score = fmaf(row.mask_slope, value, score);
  }
  return score - row.alibi_slope * fabsf(static_cast<float>(key - sequence.NearestKey(query)));
}

template <int kSlices>
class Block {
 public:
  static constexpr int kRows = GeneralTileRows(kSlices * kSliceColumns);
  static constexpr int kOwnRows = kRows / kSide;

  struct Shared {
    // A slice of Q and one of K, then the weights and a slice of V.
    SliceRow left[kRows];
    SliceRow right[kKeys];
    RowOptions row_options[kRows];
  };

  __device__ Block(const AttentionBatch& batch, const TileWork& work, Shared& shared)
      : batch_(batch), shape_(batch.shape), work_(work), shared_(shared) {}

  __device__ __forceinline__ void Run() {
    if (threadIdx.x < kRows) {
      const int row = static_cast<int>(threadIdx.x);
      shared_.row_options[row] = RowOptions::For(work_, row, shape_.q_heads);
    }
    for (float& max : max_) max = -INFINITY;
    for (int key = work_.SkipHidden<kKeys>(work_.first_key); key < work_.end_key;
         key = work_.SkipHidden<kKeys>(key + kKeys)) {
      float dots[kOwnRows][kOwnKeys] = {};
      for (int column = 0; column < shape_.key_size; column += kSliceColumns) {
        AddDots(dots, key, column);
      }
      Weigh(dots, key);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice * kSliceColumns < shape_.value_size) AddValues(slice, key);
      }
    }
    Store();
  }

 private:
  __device__ static int Row(int own) { return own * kSide + Down(); }

  // Waits until no thread still reads shared_.right, and loads a slice of K or V there.
  __device__ __forceinline__ void LoadKeys(const KvView& view, int first_key, int first_column) {
    __syncthreads();
    const HeadRows rows = work_.sequence.RowsOf(view, work_.kv_head, first_key);
    LoadSlice(shared_.right, view, first_column, [&](int row) {
      return IsPadding(work_.sequence, first_key + row) ? nullptr : rows.From({0, row}).first;
    });
  }

  __device__ __forceinline__ void AddDots(float (&dots)[kOwnRows][kOwnKeys], int first_key,
                                          int first_column) {
    LoadKeys(batch_.kv.keys, first_key, first_column);
    const int bytes = HeadBytes(shape_.dtype, shape_.key_size);
    LoadSlice(shared_.left, {.size = shape_.key_size, .dtype = shape_.dtype}, first_column,
              [&](int row) { return work_.QueryRow(batch_, row, bytes); });
    __syncthreads();
    const int quads = min(kSide, CeilDiv(shape_.key_size - first_column, 4));
#pragma unroll 2
    for (int quad = 0; quad < quads; ++quad) {
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own) {
        const float4 q = shared_.left[Row(own)][quad];
#pragma unroll
        for (int i = 0; i < kOwnKeys; ++i) {
          const float4 k = shared_.right[i * kSide + Across()][quad];
          dots[own][i] =
              fmaf(q.w, k.w, fmaf(q.z, k.z, fmaf(q.y, k.y, fmaf(q.x, k.x, dots[own][i]))));
        }
      }
    }
  }

  // One step of the online softmax. The weights replace Q, in rows that only this warp reads.
  __device__ __forceinline__ void Weigh(float (&dots)[kOwnRows][kOwnKeys], int first_key) {
    __syncwarp();
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      float max = max_[own];
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        dots[own][i] = Score(work_.sequence, shared_.row_options[Row(own)], work_.Query(Row(own)),
                             first_key + i * kSide + Across(), dots[own][i]);
        max = fmaxf(max, dots[own][i]);
      }
      max = MaxOverLanes<kSide>(max);
      const float base = max == -INFINITY ? 0 : max;
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        const float weight = expf(dots[own][i] - base);
        reinterpret_cast<float*>(shared_.left[Row(own)])[i * kSide + Across()] = weight;
        sum += weight;
      }
      shrink_[own] = expf(max_[own] - base);
      sum_[own] = fmaf(sum_[own], shrink_[own], sum);
      max_[own] = max;
    }
  }

  // A tile's values are summed on their own first, which keeps long rows accurate.
  __device__ __forceinline__ void AddValues(int slice, int first_key) {
    LoadKeys(batch_.kv.values, first_key, slice * kSliceColumns);
    __syncthreads();
    float4 sums[kOwnRows] = {};
#pragma unroll 2
    for (int key = 0; key < kKeys; key += 4) {
#pragma unroll
      for (int own = 0; own < kOwnRows; ++own) {
        const float4 weights = shared_.left[Row(own)][key / 4];
        sums[own] = MultiplyAdd(weights.x, shared_.right[key][Across()], sums[own]);
        sums[own] = MultiplyAdd(weights.y, shared_.right[key + 1][Across()], sums[own]);
        sums[own] = MultiplyAdd(weights.z, shared_.right[key + 2][Across()], sums[own]);
        sums[own] = MultiplyAdd(weights.w, shared_.right[key + 3][Across()], sums[own]);
      }
    }
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      out_[own][slice] = MultiplyAdd(shrink_[own], out_[own][slice], sums[own]);
    }
  }

  __device__ __forceinline__ void Store() {
#pragma unroll
    for (int own = 0; own < kOwnRows; ++own) {
      const int row = Row(own);
      const float sum = SumOverLanes<kSide>(sum_[own]);
      if (row >= work_.rows) continue;
      const RowWriter writer(batch_, work_.sequence, work_.RowAsTile(row));
      const float scale = writer.Finish(work_.sequence, max_[own], sum, Across() == 0);
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const int column = slice * kSliceColumns + 4 * Across();
        if (column < shape_.value_pitch())
          writer.Write(shape_.dtype, column, out_[own][slice], scale);
      }
    }
  }

  const AttentionBatch& batch_;
  const AttentionShape& shape_;
  const TileWork& work_;
  Shared& shared_;
  float max_[kOwnRows] = {};
  float sum_[kOwnRows] = {};
  float shrink_[kOwnRows] = {};
  float4 out_[kOwnRows][kSlices] = {};
};

// Two blocks fit at 2 slices anyway. Told so, ptxas uses all their registers, which gains 2%.
template <int kSlices>
__global__ void __launch_bounds__(kThreads, kSlices == 2 ? 2 : 0)
    GeneralAttention(const __grid_constant__ AttentionBatch batch, TilePacking tile_shape) {
  __shared__ typename Block<kSlices>::Shared shared;
  // Raw bytes, since shared memory cannot run TileWork's constructor.
  alignas(TileWork) __shared__ std::byte work_memory[sizeof(TileWork)];
  TileWork& work = *reinterpret_cast<TileWork*>(work_memory);
  if (threadIdx.x == 0) {
    const AttentionTile tile = batch.tiles[blockIdx.x];
    work.sequence = batch.sequences[tile.sequence];
    work.Plan<kKeys>(tile, tile_shape, batch.shape);
  }
  __syncthreads();
  Block<kSlices>(batch, work, shared).Run();
}

template <int kSlices>
cudaError_t Launch(const AttentionBatch& batch, cudaStream_t stream) {
  GeneralAttention<kSlices><<<batch.tile_count, kThreads, 0, stream>>>(
      batch, {PackHeads(batch.shape, Block<kSlices>::kRows), batch.shape});
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchGeneralAttention(const AttentionBatch& batch, cudaStream_t stream) {
  const int slices = CeilDiv(batch.shape.value_size, kSliceColumns);
  if (slices <= 2) return Launch<2>(batch, stream);
  return slices <= 4 ? Launch<4>(batch, stream)
                     : Launch<kMaxHeadSize / kSliceColumns>(batch, stream);
}

}  // namespace attnd::cuda
