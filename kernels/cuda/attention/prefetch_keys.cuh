// A block needs over a microsecond to learn where its keys are. In a small launch, the blocks first
// ask L2 for all keys and values between them, whoever will read them. For one long sequence, they
// ask for the first page of each split.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_KEYS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_KEYS_CUH_

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/cuda/l2_cache.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// It is set up on the host, among a kernel's arguments. A piece is one head of a page, or as many
// heads of rows.
class KeyPrefetch {
 public:
  KeyPrefetch() = default;
  // All blocks must start at once, or the later ones would ask for what has been read.
  explicit KeyPrefetch(const AttentionBatch& batch) {
    const PageLayout layout = batch.shape.page();
    const bool paged = batch.pool_bytes != 0;
    const int32_t rows = paged ? std::min(batch.max_keys, kPageTokens) : 1;
    int64_t count = int64_t{paged ? batch.page_count : batch.kv_rows} * layout.heads;
    const int64_t max_heads = kMaxBytes / layout.token_bytes();
    if (paged && count * rows > max_heads && batch.sequence_count == 1) {
      // The splits of a step are a power of two long.
      page_step_ = std::bit_ceil<uint32_t>(CeilDiv(batch.page_count, batch.max_splits));
      if (CeilDiv<int64_t>(batch.page_count, page_step_) != batch.max_splits) return;
      count = int64_t{batch.max_splits} * layout.heads;
    }
    if (rows == 0 || count * rows > max_heads) return;
    count_ = static_cast<uint32_t>(count);
    // Whole multiples of 16 bytes.
    page_rows_ = RoundUp(rows, 2);
    last_page_ = static_cast<int32_t>((batch.pool_bytes - layout.bytes()) / kPoolUnit);
  }

  // Run by one warp of each block, a piece to a lane.
  __device__ __forceinline__ void Start(const AttentionBatch& batch) const {
    const uint32_t piece = blockIdx.x + Lane() * gridDim.x;
    if (piece >= count_) return;
    const KvView& keys = batch.kv.keys;
    const KvView& values = batch.kv.values;
    if (batch.pool_bytes == 0) {
      const uint32_t first = piece * kPageTokens;
      if (first >= count_) return;
      Fetch(keys.rows, keys.head_bytes, first, min(count_ - first, kPageTokens));
      Fetch(values.rows, values.head_bytes, first, min(count_ - first, kPageTokens));
      return;
    }
    // What lies between two tables may be anything.
    const int32_t page = batch.page_tables[piece / keys.heads * page_step_];
    if (page < 0 || page > last_page_) return;
    const uint32_t first = piece % keys.heads * kPageTokens;
    Fetch(keys.pages + page * kPoolUnit, keys.head_bytes, first, page_rows_);
    Fetch(values.pages + page * kPoolUnit, values.head_bytes, first, page_rows_);
  }

 private:
  // More would leave L2 before it was used.
  static constexpr int64_t kMaxBytes = 16 << 20;

  // It needs sm_90.
  __device__ __forceinline__ static void Fetch([[maybe_unused]] const std::byte* heads,
                                               [[maybe_unused]] uint32_t head_bytes,
                                               [[maybe_unused]] uint32_t first,
                                               [[maybe_unused]] uint32_t count) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                     heads + uint64_t{first} * head_bytes),
                 "r"(count * head_bytes), "l"(EvictFirst()));
#endif
  }

  // The heads of those pages, or of all rows. 0 in a launch that is too large.
  uint32_t count_ = 0;
  uint32_t page_step_ = 1;
  int32_t page_rows_ = 0;
  int32_t last_page_ = 0;
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_KEYS_CUH_
