#ifndef ATTND_KERNELS_CUDA_ATTENTION_ROW_WRITER_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_ROW_WRITER_CUH_

#include <cmath>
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

// Writes what a tile has found for one row: out and lse, or one split's part of them.
class RowWriter {
 public:
  // `row` holds the query, the head and the split. Of the threads that share it, one `leads`.
  __device__ __forceinline__ RowWriter(const AttentionBatch& batch,
                                       const AttentionSequence& sequence, const AttentionTile& row,
                                       float max, float sum, bool leads)
      : batch_(batch), scale_(sum == 0 ? 0 : 1) {
    const AttentionShape& shape = batch.shape;
    if (sequence.split_keys != 0 && batch.phase == AttentionPhase::kAttend) {
      part_ = batch.PartOf(sequence, row);
      // With its padding, since L2 must fetch a sector that was only partly written.
      if (leads) StorePart(part_ + shape.value_pitch(), {max, sum, 0, 0});
      return;
    }
    const RowResult result = FinishRow(sequence, row.first_query, row.first_head, max, sum);
    const int64_t index =
        int64_t{sequence.q_row + row.first_query} * shape.q_heads + row.first_head;
    if (leads && batch.lse != nullptr) batch.lse[index] = result.lse;
    first_ = index * shape.value_pitch();
    scale_ = result.out_scale;
  }

  // Four of the row's weighted values, from a column within the pitch.
  __device__ __forceinline__ void Write(int column, float4 sums) const {
    // A row that saw no key is zero, whatever the values that it gave no weight.
    const float4 values = scale_ == 0 ? float4{} : MultiplyAdd(scale_, sums, {});
    if (part_ != nullptr) {
      StorePart(part_ + column, values);
    } else {
      StoreFour(batch_.shape.dtype, batch_.out, first_ + column, values);
    }
  }

 private:
  const AttentionBatch& batch_;
  float* part_ = nullptr;
  int64_t first_ = 0;
  float scale_;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_ROW_WRITER_CUH_
