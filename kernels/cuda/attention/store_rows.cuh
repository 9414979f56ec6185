#ifndef ATTND_KERNELS_CUDA_ATTENTION_STORE_ROWS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_STORE_ROWS_CUH_

#include <cstdint>

#include "kernels/attention.h"
#include "kernels/attention_row.h"
#include "kernels/cuda/attention/online_softmax.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/fragment.cuh"

namespace attnd::cuda {

// Writes out and lse for a warp's 16 rows, straight from registers. The lanes of a quad trade
// columns first, so that each writes 16 bytes at a time.
template <DType kDType, int kColumns>
__device__ __forceinline__ void StoreRows(const AttentionBatch& batch, const TileWork& work,
                                          int first_row, const OnlineSoftmax& softmax,
                                          Fragment<kColumns>& sums) {
  const int pitch = RoundUp(batch.shape.value_size, 8);
  const int first_column = Lane() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + sums.Row(half);
    const int32_t query = work.Query(row);
    const int32_t head = work.Head(row);
    const RowResult result =
        FinishRow(work.sequence, query, head, softmax.max(half) * work.unit, softmax.Sum(half));
    const int64_t index = int64_t{work.sequence.q_row + query} * batch.shape.q_heads + head;
    if (batch.lse != nullptr && row < work.rows && first_column == 0) batch.lse[index] = result.lse;

    uint16_t* out = static_cast<uint16_t*>(batch.out) + index * pitch + first_column;
    const int columns = row < work.rows ? pitch - first_column : 0;
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      uint32_t pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int i = column / 4 + 2 * pair;
        pairs[pair] = PackPair<kDType>(sums(half, i) * result.out_scale,
                                       sums(half, i + 1) * result.out_scale);
      }
      TransposeInQuads(pairs);
      // A row that saw no key is zero, whatever the values that it gave no weight.
      const uint4 piece =
          result.out_scale == 0 ? uint4{} : uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
      if (column < columns) *reinterpret_cast<uint4*>(out + column) = piece;
    }
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_STORE_ROWS_CUH_
