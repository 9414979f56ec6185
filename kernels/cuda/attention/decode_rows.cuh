// How a block of the decode kernel ends: all its threads merge the parts that its warps have left,
// and write the rows.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_DECODE_ROWS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_DECODE_ROWS_CUH_

#include <cmath>

#include "kernels/cuda/attention/decode_block.cuh"
#include "kernels/cuda/attention/row_writer.cuh"
#include "kernels/cuda/coding.cuh"

namespace attnd::cuda {

// The warps' parts of one row, merged. A warp that was left out counts as one that saw no key.
template <typename Block>
class MergedRow {
 public:
  __device__ __forceinline__ MergedRow(const Block& block, int row) : block_(block), row_(row) {
#pragma unroll
    for (int i = 0; i < Block::kWarps; ++i) {
      weights_[i] = PartOf(i).max[row];
      max_ = fmaxf(max_, weights_[i]);
    }
#pragma unroll
    for (int i = 0; i < Block::kWarps; ++i) {
      weights_[i] = PartWeight(i < DecodeWarps() ? weights_[i] : -INFINITY, max_);
      sum_ = fmaf(weights_[i], PartOf(i).sum[row], sum_);
    }
  }

  __device__ float max() const { return max_; }
  __device__ float sum() const { return sum_; }

  // Four of its weighted values.
  __device__ __forceinline__ float4 Values(int column) const {
    float4 sums = {};
#pragma unroll
    for (int i = 0; i < Block::kWarps; ++i) {
      const float4 values = *reinterpret_cast<const float4*>(&PartOf(i).sums[row_][column]);
      sums = MultiplyAdd(weights_[i], i < DecodeWarps() ? values : float4{}, sums);
    }
    return sums;
  }

 private:
  __device__ const auto& PartOf(int warp) const {
    return block_.warps[min(warp, DecodeWarps() - 1)].part;
  }

  const Block& block_;
  int row_;
  float max_ = -INFINITY;
  float sum_ = 0;
  float weights_[Block::kWarps];
};

// A lane's columns of a row. A write holds up the reads after it, so kAtOnce are read together.
template <DType kDType, int kAtOnce>
__device__ __forceinline__ void WriteColumns(const RowWriter& writer, const auto& merged,
                                             float scale, int column, int stride, int end) {
#pragma unroll 1
  for (; column < end; column += kAtOnce * stride) {
    float4 sums[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) sums[i] = merged.Values(min(column + i * stride, end - 4));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (column + i * stride < end) writer.Write(kDType, column + i * stride, sums[i], scale);
    }
  }
}

// 32, 16 or 8 lanes take a row, so that one round is enough in a block of four warps.
template <DType kDType, int kSize, Codes kCodes>
__device__ __forceinline__ void WriteRows(const AttentionBatch& batch,
                                          const DecodeBlock<kDType, kSize, kCodes>& block) {
  const int warps = DecodeWarps();
  const int rows = block.work.rows;
  const auto thread = static_cast<int>(threadIdx.x);
  const int shift = 5 - (rows > warps ? 1 : 0) - (rows > 2 * warps ? 1 : 0);
  const int lane = thread & ((1 << shift) - 1);
  const int pitch = HeadPitch(kDType, batch.shape.value_size);
  __syncthreads();
#pragma unroll 1
  for (int row = thread >> shift; row < rows; row += warps * kWarpSize >> shift) {
    const RowWriter writer = block.writers[row];
    const MergedRow merged(block, row);
    const float scale = writer.Finish(block.work.sequence, merged.max(), merged.sum(), lane == 0);
    if (shift == 3) {
      WriteColumns<kDType, 4>(writer, merged, scale, 4 * lane, 4 << shift, pitch);
    } else {
      WriteColumns<kDType, 1>(writer, merged, scale, 4 * lane, 4 << shift, pitch);
    }
  }
}

// Half of a warp takes a group of a row, and undoes its rotation.
template <DType kDType, int kSize, Codes kCodes>
__device__ __forceinline__ void WriteCodedRows(const AttentionBatch& batch,
                                               const DecodeBlock<kDType, kSize, kCodes>& block) {
  const int warps = DecodeWarps();
  constexpr int kGroups = CodeGroups(kSize);
  constexpr int kRowsOfWarp = 2 / kGroups;
  const GroupLane lane(batch.kv.values.size, Lane() / kGroupLanes % kGroups);
  const int rows = block.work.rows;
  const int column = lane.column();
  const bool in_out = column < HeadPitch(kDType, batch.shape.value_size);
  __syncthreads();
#pragma unroll 1
  for (int first = FreshWarp() * kRowsOfWarp; first < rows; first += warps * kRowsOfWarp) {
    const int row = first + Lane() / kGroupLanes / kGroups;
    const MergedRow merged(block, min(row, rows - 1));
    const float4 low = merged.Values(column % kSize);
    const float4 high = merged.Values(column % kSize + 4);
    Octet sums = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    lane.Unrotate(sums);
    if (row < rows && in_out) {
      const RowWriter writer = block.writers[row];
      const float scale =
          writer.Finish(block.work.sequence, merged.max(), merged.sum(), column == 0);
      const DType dtype = batch.shape.dtype;
      writer.Write(dtype, column, {sums[0], sums[1], sums[2], sums[3]}, scale);
      writer.Write(dtype, column + 4, {sums[4], sums[5], sums[6], sums[7]}, scale);
    }
  }
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_DECODE_ROWS_CUH_
