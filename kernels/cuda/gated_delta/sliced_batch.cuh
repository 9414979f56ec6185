// How a block finds its tile, and the tile its heads. The host does the divisions, which would
// take each block a microsecond or two before it could ask for anything.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_SLICED_BATCH_CUH_
#define ATTND_KERNELS_CUDA_GATED_DELTA_SLICED_BATCH_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/l2_cache.cuh"
#include "kernels/gated_delta.h"

namespace attnd::cuda {

// Exact division by one multiplication.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor) : inverse_(UINT64_MAX / divisor) {}

  __device__ int Divide(uint32_t n) const { return static_cast<int>(__umul64hi(n + 1, inverse_)); }

 private:
  uint64_t inverse_;
};

// Where the heads of q, k, v or out lie.
struct HeadLayout {
  HeadLayout(const GatedDeltaShape& shape, int32_t heads, int32_t size)
      : heads(heads),
        head_bytes(HeadBytes(shape.dtype, size)),
        sharing(shape.out_heads() / heads) {}

  // Products without a sign take a third of the instructions.
  __device__ uint64_t Offset(uint32_t row, int out_head) const {
    return (uint64_t{row} * heads + static_cast<uint32_t>(sharing.Divide(out_head))) * head_bytes;
  }
  __device__ uint64_t row_bytes() const { return uint64_t{heads} * head_bytes; }

  uint32_t heads;
  uint32_t head_bytes;
  // The output heads to each of its own.
  Divisor sharing;
};

// A batch as a kernel's argument. Each tile has `slices` adjacent blocks.
struct SlicedBatch : GatedDeltaBatch {
  SlicedBatch(const GatedDeltaBatch& batch, int32_t slices)
      : GatedDeltaBatch(batch),
        slices(slices),
        out_heads(shape.out_heads()),
        by_slices(slices),
        by_out_heads(out_heads),
        state_sharing(out_heads / shape.state_heads()),
        q_layout(shape, shape.q_heads, shape.key_size),
        k_layout(shape, shape.k_heads, shape.key_size),
        v_layout(shape, shape.v_heads, shape.value_size),
        out_layout(shape, out_heads, shape.value_size) {}

  __host__ __device__ uint32_t blocks() const { return static_cast<uint32_t>(tile_count) * slices; }

  __device__ int tile(uint32_t block = blockIdx.x) const { return by_slices.Divide(block); }
  __device__ int slice(uint32_t block = blockIdx.x) const {
    return static_cast<int>(block) - tile(block) * slices;
  }

  // As in GatedDeltaShape.
  __device__ int StateHead(int out_head) const { return state_sharing.Divide(out_head); }
  __device__ bool OwnsState(int out_head) const {
    return out_head == 0 || StateHead(out_head - 1) != StateHead(out_head);
  }

  // A tile leads to its sequence. The two take one trip to memory if each block calls this: unless
  // sequences are cut into segments, they fetch the table between them.
  __device__ __forceinline__ void PrefetchSequence(int tile) const {
    const GatedDeltaSequence* sequence = sequences + by_out_heads.Divide(tile);
    PrefetchToL2(sequence);
    PrefetchToL2(reinterpret_cast<const std::byte*>(sequence + 1) - 1);
  }

  int32_t slices;
  int32_t out_heads;
  Divisor by_slices;
  Divisor by_out_heads;
  Divisor state_sharing;
  HeadLayout q_layout;
  HeadLayout k_layout;
  HeadLayout v_layout;
  HeadLayout out_layout;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_SLICED_BATCH_CUH_
