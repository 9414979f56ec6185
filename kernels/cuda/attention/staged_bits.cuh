#ifndef ATTND_KERNELS_CUDA_ATTENTION_STAGED_BITS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_STAGED_BITS_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/ampere/async_copy.cuh"
#include "kernels/cuda/attention/score_options.cuh"
#include "kernels/cuda/attention/tile_work.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// A warp's rows of a bool mask for one tile of keys, which come to shared memory with those keys.
// Where nothing else alters the scores, it reads the mask in place of ScoreOptions.
class StagedBits {
 public:
  static constexpr int kKeys = 128;

  // Changes a tile's step flags to say so. Its mask then starts at the tile's first row.
  __device__ static void Claim(TileWork& work) {
    AttentionSequence& sequence = work.sequence;
    Mask& mask = sequence.mask;
    if ((work.step_flags & ~KeyStep::kPadded) != KeyStep::kMaskBits || mask.column_stride == 0 ||
        work.first_key >= sequence.kv_len || work.rows == 0) {
      return;
    }
    if (mask.heads == 1) mask.head_stride = 0;
    const bool wraps = mask.heads > 1 && work.first_head + work.heads > mask.heads;
    const int64_t bits = work.heads * mask.head_stride + work.rows * mask.row_stride;
    if (wraps || bits >> 3 > UINT32_MAX) return;
    work.step_flags ^= KeyStep::kMaskBits | KeyStep::kStagedBits;
    const int64_t start = mask.RowStart(sequence.mask_batch, work.first_head, work.first_query);
    mask.data = static_cast<const std::byte*>(mask.data) + (start >> 3);
    sequence.mask_batch = 0;
  }

  // One warp starts copying all kRows rows of a tile, to `bits_of(warp)` for each warp's.
  template <int kRows>
  __device__ __forceinline__ static void Fetch(const TileWork& work, unsigned key, auto bits_of) {
    const Mask& mask = work.sequence.mask;
    const std::byte* start = static_cast<const std::byte*>(mask.data) + key / 8;
    const auto row_step = static_cast<uint32_t>(mask.head_stride >> 3);
    const auto query_step = static_cast<uint32_t>(mask.row_stride >> 3) - work.heads * row_step;
    const auto last_row = static_cast<uint32_t>(work.rows - 1);
    const auto inverse_heads = static_cast<uint32_t>(work.inverse_heads);
    const unsigned lane = FreshLane();
#pragma unroll
    for (unsigned first = 0; first < kRows; first += kWarpSize) {
      const uint32_t row = min(first + lane, last_row);
      StartCopy<16>(SharedAddress(&bits_of(first / 16 + lane / 16)->rows_[lane % 16]),
                    start + (row * row_step + (row * inverse_heads >> 20) * query_step), true);
    }
  }

  __device__ __forceinline__ void AddTo(Visible& visible) const {
    const uint4* own = &rows_[static_cast<unsigned>(FreshLane()) / 4];
    visible.AddMaskBits({own[0], own[8]});
  }

 private:
  uint4 rows_[16];
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_STAGED_BITS_CUH_
