// Hints to the L2 cache, from sm_80: what to fetch early, and what to keep. None changes a result.
#ifndef ATTND_KERNELS_CUDA_L2_CACHE_CUH_
#define ATTND_KERNELS_CUDA_L2_CACHE_CUH_

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/warp.cuh"
#include "kernels/integer_math.h"

namespace attnd::cuda {

inline constexpr int kCacheLineBytes = 128;

// A cache policy for data that is read once. It then pushes out of L2 neither what other kernels
// will read again, nor lines that would first have to be written back.
__device__ __forceinline__ uint64_t EvictFirst() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// The policy of a plain load.
__device__ __forceinline__ uint64_t EvictNormal() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// A cache policy that leaves a line's priority as it is.
__device__ __forceinline__ uint64_t EvictUnchanged() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  return policy;
}

// Any address will do.
__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// All of a range, by `threads` threads.
__device__ __forceinline__ void PrefetchBytes(const void* start, int bytes, int thread,
                                              int threads) {
#pragma unroll 1
  for (int at = thread * kCacheLineBytes; at < bytes; at += threads * kCacheLineBytes) {
    PrefetchToL2(static_cast<const std::byte*>(start) + at);
  }
}

// The start of a range of any size, by one warp of each block of the grid: a line for each lane.
__device__ __forceinline__ void PrefetchShare(const void* start, size_t bytes) {
  const size_t at = size_t{blockIdx.x + Lane() * gridDim.x} * kCacheLineBytes;
  if (at < bytes) PrefetchToL2(static_cast<const std::byte*>(start) + at);
}

// All of a range, by one thread. Its address and size are multiples of 16. Before sm_90 it does
// nothing.
__device__ __forceinline__ void PrefetchRange([[maybe_unused]] const void* start,
                                              [[maybe_unused]] uint32_t bytes,
                                              [[maybe_unused]] uint64_t policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(start),
               "r"(bytes), "l"(policy)
               : "memory");
#endif
}

// The same for `count` items, by one thread of each block of the grid.
__device__ __forceinline__ void PrefetchInBulk(const void* items, uint32_t count,
                                               uint32_t item_bytes) {
  const uint32_t share = CeilDiv(count, gridDim.x);
  const uint32_t first = blockIdx.x * share;
  if (first >= count) return;
  PrefetchRange(static_cast<const std::byte*>(items) + size_t{first} * item_bytes,
                min(share, count - first) * item_bytes, EvictNormal());
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_L2_CACHE_CUH_
