// How the attention kernels read a KvView, with one loader for each way of loading. The first two
// feed the tensor cores, so they take only q's own dtype, and TMA only one of 16 bits.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_KV_LOADERS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_KV_LOADERS_CUH_

#include <cmath>
#include <cstdint>
#include <numeric>

#include "kernels/attention.h"
#include "kernels/cuda/cluster.cuh"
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

// TMA, into SharedTiles of `keys` rows. It is set up on the host, among a kernel's arguments. The
// two blocks of a pair each load half of a tile, for both.
class TmaLoader {
 public:
  // Where a tile lies. Finding that may wait for a page table, so it is done before a buffer is
  // free.
  struct Source {
    bool paged;
    int32_t row;
    // Up to the end of the sequence.
    int32_t keys;
    // For its first rows, and for those past the end of a page.
    int32_t heads[2];
  };

  // A tensor map cannot be empty. With no rows, `q` stands in, and all that is loaded is padding.
  cudaError_t Init(const KvView& view, const AttentionBatch& batch, const HeadTensor& q, int keys,
                   int columns, bool paired) {
    const HeadTensor rows = {view.rows, batch.kv_rows, view.heads, view.size, view.head_bytes / 2};
    head_units_ = static_cast<int32_t>(view.head_bytes * int64_t{kPageTokens} / kPoolUnit);
    line_bytes_ = 2 * columns;
    row_box_ = paired ? keys / 2 : keys;
    // No page boundary may cut a box.
    page_box_ = std::gcd(keys, kPageTokens);
    const cudaError_t error =
        MakeClippedMap(batch.kv_rows == 0 ? q : rows, {row_box_, 1, columns}, rows_);
    if (error != cudaSuccess || view.pages == nullptr) return error;
    return MakePageMap(view, batch.pool_bytes, {page_box_, 1, columns}, pages_);
  }

  __device__ void PrefetchMaps(const AttentionBatch& batch) const {
    PrefetchTensorMap(batch.pool_bytes == 0 ? rows_ : pages_);
  }

  template <int kKeys>
  __device__ __forceinline__ Source Find(const AttentionSequence& sequence, int kv_head,
                                         int key) const {
    static_assert(kKeys - (kKeys & -kKeys) <= kPageTokens, "a tile lies in at most two pages");
    if (sequence.pages == nullptr)
      return {false, sequence.kv_row + key, sequence.kv_len - key, {kv_head, kv_head}};
    const auto head_at = [&](int position) {
      const int32_t page = sequence.PageOf(position);
      // kNoPage lies outside the map, and so reads as zeros.
      return page == kNoPage ? kNoPage : page + kv_head * head_units_;
    };
    const int row = key & (kPageTokens - 1);
    return {true,
            row,
            sequence.kv_len - key,
            {head_at(key), kKeys > kPageTokens ? head_at(key - row + kPageTokens) : 0}};
  }

  // Called by one thread. Keys past the sequence's end come as zeros. Others that are IsPadding may
  // not.
  template <int kKeys, int kColumns>
  __device__ __forceinline__ void Load(SharedTile<kKeys, kColumns>& tile, const Source& source,
                                       bool paired, bool read_once, Barrier& arrival) const {
    arrival.ArriveExpecting(kKeys * tile.kPanels * line_bytes_);
    const int box = source.paged ? page_box_ : row_box_;
#pragma unroll 1
    for (int first = paired ? ClusterRank() * box : 0; first < kKeys;
         first += paired ? 2 * box : box) {
      const int row = source.row + first;
      const bool next_page = source.paged && row >= kPageTokens;
      tile.LoadRows(first, source.paged ? pages_ : rows_,
                    {next_page ? source.heads[1] : source.heads[0],
                     next_page ? row - kPageTokens : row, min(max(source.keys - first, 0), box)},
                    arrival, read_once, paired);
    }
  }

 private:
  CUtensorMap rows_;
  CUtensorMap pages_;
  int32_t head_units_;
  int32_t line_bytes_;
  int32_t row_box_;
  int32_t page_box_;
};

// cp.async, by kThreads threads, into a WarpTile. Rows that are not `live(row)` become zeros.
template <DType kDType, int kThreads>
__device__ __forceinline__ void LoadAsync(auto& tile, unsigned thread, const KvView& view,
                                          HeadRows rows, int first_column, auto live,
                                          auto... policy) {
  constexpr int kBytes = BitsPerElement(kDType) / 8;
  // A thread shares each of its rows with 7 neighbours.
  const auto stride = static_cast<uint32_t>(rows.stride);
  const std::byte* next = rows.first + kBytes * first_column + uint64_t{thread / 8} * stride;
  tile.template Load<kThreads>(
      thread, kBytes * (view.size - first_column), live,
      [&](int /*row*/) {
        const std::byte* row = next;
        next += uint64_t{stride} * (kThreads / 8);
        return row;
      },
      policy...);
}

// Scalar loads, of any format: four elements of a head, or zeros past its end or if it is null.
__device__ __forceinline__ float4 LoadScalar(const KvView& view, const void* head, int column) {
  return head != nullptr && column < view.size ? LoadFour(view.dtype, head, column) : float4{};
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_KV_LOADERS_CUH_
