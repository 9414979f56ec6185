#ifndef ATTND_KERNELS_CUDA_ATTENTION_ROW_WRITER_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_ROW_WRITER_CUH_

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/attention_row.h"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// The weight, in a row whose largest score is `max`, of a part whose own is `part_max`.
__device__ __forceinline__ float PartWeight(float part_max, float max) {
  return part_max == -INFINITY ? 0 : FastExp2((part_max - max) * kLog2E);
}

// Asks L2 to keep it for the merge, or the keys that stream through would push it out to memory.
// NOLINTNEXTLINE(readability-non-const-parameter): the assembly writes to it.
__device__ __forceinline__ void StorePart(float* to, float4 values) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_last.b64 policy;\n"
      "st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, policy; }" ::"l"(to),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
}

// Writes what a tile has found for one row: out and lse, or one split's part of them. Finding where
// they go takes longer than writing them, so a kernel can make this while it waits for memory.
class RowWriter {
 public:
  // `row` holds the query, the head and the split.
  __device__ __forceinline__ RowWriter(const AttentionBatch& batch,
                                       const AttentionSequence& sequence, const AttentionTile& row)
      : query_(row.first_query),
        head_(row.first_head),
        is_part_(sequence.split_keys != 0 && batch.phase == AttentionPhase::kAttend) {
    const AttentionShape& shape = batch.shape;
    if (is_part_) {
      float* part = batch.PartOf(sequence, row);
      values_ = part;
      totals_ = part + shape.value_pitch();
      long_padding_ = AttentionShape::PartTail(shape.value_pitch()) > 4;
      return;
    }
    const int64_t index = int64_t{sequence.q_row + query_} * shape.q_heads + head_;
    values_ = static_cast<std::byte*>(batch.out) + index * HeadBytes(shape.dtype, shape.value_size);
    if (batch.lse != nullptr) totals_ = batch.lse + index;
    needs_max_ = batch.lse != nullptr || sequence.sinks != nullptr;
  }

  // Of the threads that share the row, one `leads`. Returns the scale to pass to Write.
  __device__ __forceinline__ float Finish(const AttentionSequence& sequence, float max, float sum,
                                          bool leads) const {
    // With its padding, since L2 must fetch a sector that was only partly written.
    if (is_part_ && leads) StorePart(totals_, {max, sum, 0, 0});
    if (long_padding_ && leads) StorePart(totals_ + 4, {});
    const float scale = is_part_ ? 1 : 1 / sum;
    if (!needs_max_) return sum == 0 ? 0 : scale;
    const RowResult result = FinishRow(sequence, query_, head_, max, sum);
    if (leads && totals_ != nullptr) *totals_ = result.lse;
    return result.out_scale;
  }

  // Four of the row's weighted values, from a column within the pitch. `dtype` is that of out.
  __device__ __forceinline__ void Write(DType dtype, int column, float4 sums, float scale) const {
    // A row that saw no key is zero, whatever the values that it gave no weight.
    const float4 values = scale == 0 ? float4{} : MultiplyAdd(scale, sums, {});
    if (is_part_) {
      StorePart(static_cast<float*>(values_) + column, values);
    } else {
      StoreFour(dtype, values_, column, values);
    }
  }

 private:
  void* values_;
  // The part's max and sum, or lse, or null.
  float* totals_ = nullptr;
  int32_t query_;
  int32_t head_;
  bool is_part_;
  bool long_padding_ = false;
  bool needs_max_ = false;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_ROW_WRITER_CUH_
