// A block needs two trips to memory to learn where its keys are. In a small launch, the blocks
// first ask L2 for keys and values between them, whoever will read them.
#ifndef ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_KEYS_CUH_
#define ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_KEYS_CUH_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/attention.h"
#include "kernels/cuda/l2_cache.cuh"
#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// It is set up on the host, among a kernel's arguments, so it waits for no table. A piece is one
// head of a page, or as many heads of rows.
class KeyPrefetch {
 public:
  KeyPrefetch() = default;
  // All blocks must start at once, or the later ones would ask for what has been read.
  explicit KeyPrefetch(const AttentionBatch& batch) {
    const PageLayout layout = batch.shape.page();
    if (batch.pool_bytes != 0) {
      std::copy_n(batch.first_pages, batch.first_page_count, pages_);
      heads_ = batch.first_page_count * layout.heads;
      // Whole multiples of 16 bytes.
      page_rows_ = RoundUp(std::min(batch.max_keys, kPageTokens), 2);
    } else if (const int64_t heads = int64_t{batch.kv_rows} * layout.heads;
               heads <= AttentionBatch::kMaxPrefetchBytes / layout.token_bytes()) {
      heads_ = static_cast<uint32_t>(heads);
    }
  }

  // Run by one warp of each block, a piece to a lane.
  __device__ __forceinline__ void Start(const AttentionBatch& batch) const {
    const uint32_t piece = blockIdx.x + Lane() * gridDim.x;
    const KvView& keys = batch.kv.keys;
    const KvView& values = batch.kv.values;
    if (batch.pool_bytes == 0) {
      const uint32_t first = piece * kPageTokens;
      if (first >= heads_) return;
      Fetch(keys.rows, keys.head_bytes, first, min(heads_ - first, kPageTokens));
      Fetch(values.rows, values.head_bytes, first, min(heads_ - first, kPageTokens));
      return;
    }
    if (piece >= heads_) return;
    const int32_t page = pages_[piece / keys.heads];
    const uint32_t first = piece % keys.heads * kPageTokens;
    Fetch(keys.pages + page * kPoolUnit, keys.head_bytes, first, page_rows_);
    Fetch(values.pages + page * kPoolUnit, values.head_bytes, first, page_rows_);
  }

 private:
  __device__ __forceinline__ static void Fetch(const std::byte* heads, uint32_t head_bytes,
                                               uint32_t first, uint32_t count) {
    PrefetchRange(heads + uint64_t{first} * head_bytes, count * head_bytes, EvictFirst());
  }

  // Of those pages, or of all rows. 0 in a launch that is too large.
  uint32_t heads_ = 0;
  int32_t page_rows_ = 0;
  int32_t pages_[AttentionBatch::kMaxFirstPages] = {};
};

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_ATTENTION_PREFETCH_KEYS_CUH_
