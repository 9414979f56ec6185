#ifndef ATTND_KERNELS_CUDA_ATTENTION_STORE_ROWS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_STORE_ROWS_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/attention_row.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/fragment.cuh"

namespace attnd::cuda {

// Each of these writes a warp's 16 rows from `first_row`, and kColumns from `first_column`,
// straight from registers.

// As one split's part of a sequence that is split.
template <DType kDType, int kColumns>
__device__ __forceinline__ void StoreParts(const AttentionBatch& batch, const TileWork& work,
                                           int first_row, int first_column,
                                           const OnlineSoftmax& softmax, Fragment<kColumns>& sums) {
  const int pitch = HeadPitch(kDType, batch.shape.value_size);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + sums.Row(half);
    const float sum = softmax.Sum(half);
    if (row >= work.rows) continue;
    float* part = batch.PartOf(work.sequence, work.RowAsTile(row));
    const int column = first_column + sums.Column(0);
    // The quad writes the padding too, as copies.
    if (column < AttentionShape::PartTail(pitch))
      *reinterpret_cast<float2*>(part + pitch + column) = {softmax.max(half) * work.unit, sum};
#pragma unroll
    for (int i = 0; i < sums.kPerRow; i += 2) {
      const float2 pair = sum == 0 ? float2{} : float2{sums(half, i), sums(half, i + 1)};
      if (column + 4 * i < pitch) *reinterpret_cast<float2*>(part + column + 4 * i) = pair;
    }
  }
}

// One of a thread's two rows, times `scale`, as far as `columns`. With a scale of 0 the row saw no
// key, and is zero whatever the values that it gave no weight.
template <DType kDType, int kColumns>
__device__ __forceinline__ void StoreScaledRow(Fragment<kColumns>& sums, int half, float scale,
                                               void* row, int columns) {
  if constexpr (kDType == DType::kFloat32) {
#pragma unroll
    for (int i = 0; i < sums.kPerRow; i += 2) {
      const float2 pair =
          scale == 0 ? float2{} : float2{sums(half, i) * scale, sums(half, i + 1) * scale};
      if (sums.Column(i) < columns) static_cast<float2*>(row)[sums.Column(i) / 2] = pair;
    }
  } else {
    // The lanes of a quad trade columns first, so that each writes 16 bytes at a time.
    uint4* pieces = static_cast<uint4*>(row) + Lane() % 4;
    columns -= Lane() % 4 * 8;
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      uint32_t pairs[4] = {};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int i = column / 4 + 2 * pair;
        if (i < sums.kPerRow)
          pairs[pair] = PackPair<kDType>(sums(half, i) * scale, sums(half, i + 1) * scale);
      }
      TransposeInQuads(pairs);
      const uint4 piece = scale == 0 ? uint4{} : uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
      if (column < columns) pieces[column / 8] = piece;
    }
  }
}

// As lse, if that is wanted. It gives what the thread's two rows of weighted sums are to be scaled
// by.
__device__ __forceinline__ void FinishRows(const AttentionBatch& batch, const TileWork& work,
                                           int first_row, int first_column,
                                           const OnlineSoftmax& softmax, float (&scales)[2]) {
  const float sums[2] = {softmax.Sum(0), softmax.Sum(1)};
#pragma unroll
  for (int half = 0; half < 2; ++half) scales[half] = sums[half] == 0 ? 0 : 1 / sums[half];
  if (batch.lse == nullptr && work.sequence.sinks == nullptr) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + Fragment<8>::Row(half);
    const RowResult result = FinishRow(work.sequence, work.Query(row), work.Head(row),
                                       softmax.max(half) * work.unit, sums[half]);
    const bool leads = row < work.rows && first_column + Fragment<8>::Column(0) == 0;
    if (batch.lse != nullptr && leads) batch.lse[work.RowIndex(batch, row)] = result.lse;
    scales[half] = result.out_scale;
  }
}

// As out and lse, or else as parts.
template <DType kDType, int kColumns>
__device__ __forceinline__ void StoreRows(const AttentionBatch& batch, const TileWork& work,
                                          int first_row, int first_column,
                                          const OnlineSoftmax& softmax, Fragment<kColumns>& sums) {
  if (work.sequence.split_keys != 0) {
    return StoreParts<kDType>(batch, work, first_row, first_column, softmax, sums);
  }
  const int pitch = HeadPitch(kDType, batch.shape.value_size);
  float scales[2];
  FinishRows(batch, work, first_row, first_column, softmax, scales);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (first_row + 8 * half >= work.rows) return;
    const int row = first_row + sums.Row(half);
    const int64_t index = work.RowIndex(batch, row);
    StoreScaledRow<kDType>(sums, half, scales[half],
                           static_cast<std::byte*>(batch.out) +
                               (index * pitch + first_column) * (BitsPerElement(kDType) / 8),
                           row < work.rows ? pitch - first_column : 0);
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_STORE_ROWS_CUH_
