// How the attention kernels read a KvView, with one loader for each way of loading. The first two
// feed the tensor cores, so they take only q's own 16-bit dtype.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_KV_LOADERS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_KV_LOADERS_CUH_

#include <cmath>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/hopper/shared_tile.cuh"

namespace attnd::cuda {

// Whether a key is gone, lies past the sequence's end or is hidden by a padding mask. Its value may
// then be anything, and must become zero: a weight of zero is not enough, as 0 x NaN is NaN.
__device__ __forceinline__ bool IsPadding(const AttentionSequence& sequence, int32_t key) {
  if (key < sequence.first_kept || key >= sequence.kv_len) return true;
  const Mask& mask = sequence.mask;
  if (!mask.DependsOnColumnOnly()) return false;
  const int64_t index = mask.RowStart(sequence.mask_batch, 0, 0) + key * mask.column_stride;
  return mask.IsBool() ? !mask.Bit(index) : LoadOne(mask.dtype, mask.data, index) == -INFINITY;
}

// TMA, into SharedTiles of `keys` rows. It is set up on the host, among a kernel's arguments.
class TmaLoader {
 public:
  // A tensor map cannot be empty. With no rows, `q` stands in, and all that is loaded is padding.
  cudaError_t Init(const KvView& view, const AttentionBatch& batch, const HeadTensor& q, int keys) {
    const HeadTensor rows = {view.rows, batch.kv_rows, view.heads, view.size, view.head_bytes / 2};
    head_units_ = static_cast<int32_t>(view.head_bytes * int64_t{kPageTokens} / kPoolUnit);
    const cudaError_t error = MakeTensorMap(batch.kv_rows == 0 ? q : rows, keys, 1, rows_);
    if (error != cudaSuccess || view.pages == nullptr) return error;
    return MakePageMap(view, batch.pool_bytes, PageBox(keys), pages_);
  }

  // Called by one thread. Keys that are IsPadding come as they are, or as zeros.
  template <int kKeys, int kColumns>
  __device__ __forceinline__ void Load(SharedTile<kKeys, kColumns>& tile,
                                       const AttentionSequence& sequence, int kv_head, int key,
                                       Barrier& arrival) const {
    if (sequence.pages == nullptr) return tile.Load(rows_, sequence.kv_row + key, kv_head, arrival);
    arrival.ArriveExpecting(sizeof(tile));
#pragma unroll 1
    for (int row = 0; row < kKeys; row += PageBox(kKeys)) {
      const int32_t page = sequence.PageOf(key + row);
      // kNoPage lies outside the map, and so reads as zeros.
      tile.LoadRows(row, pages_, (key + row) & (kPageTokens - 1),
                    page == kNoPage ? kNoPage : page + kv_head * head_units_, arrival);
    }
  }

 private:
  // Paged keys come in boxes that no page boundary cuts: gcd(keys, kPageTokens) rows.
  ATTND_HOST_DEVICE static constexpr int PageBox(int keys) {
    return keys % kPageTokens == 0 ? kPageTokens : keys & -keys;
  }

  CUtensorMap rows_;
  CUtensorMap pages_;
  int32_t head_units_;
};

// cp.async, by kThreads threads, into a WarpTile. Rows that are not `live(row)` become zeros.
template <int kThreads>
__device__ __forceinline__ void LoadAsync(auto& tile, unsigned thread, const KvView& view,
                                          HeadRows rows, int first_column, auto live) {
  // A thread shares each of its rows with 7 neighbours.
  const auto stride = static_cast<uint32_t>(rows.stride);
  const std::byte* next = rows.first + 2 * first_column + uint64_t{thread / 8} * stride;
  tile.template Load<kThreads>(thread, 2 * (view.size - first_column), live, [&](int /*row*/) {
    const std::byte* row = next;
    next += uint64_t{stride} * (kThreads / 8);
    return row;
  });
}

// Scalar loads, of any format: four elements of a head, or zeros past its end or if it is null.
__device__ __forceinline__ float4 LoadScalar(const KvView& view, const void* head, int column) {
  return head != nullptr && column < view.size ? LoadFour(view.dtype, head, column) : float4{};
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_KV_LOADERS_CUH_
