// Copies into shared memory that run while their thread goes on, with the instructions of sm_80.
#ifndef ATTND_KERNELS_CUDA_AMPERE_ASYNC_COPY_CUH_
#define ATTND_KERNELS_CUDA_AMPERE_ASYNC_COPY_CUH_

#include <cstdint>

#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// Starts copying 4, 8 or 16 bytes to a shared address. Unless `wanted`, it writes zeros and reads
// nothing.
template <int kBytes>
__device__ __forceinline__ void StartCopy(uint32_t to, const void* from, bool wanted) {
#define ATTND_COPY(form, bytes)                                      \
  asm volatile(                                                      \
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"                \
      "cp.async." form " [%0], [%1], " #bytes ", skip; }" ::"r"(to), \
      "l"(from), "r"(static_cast<uint32_t>(wanted))                  \
      : "memory")
  if constexpr (kBytes == 16) {
    ATTND_COPY("cg.shared.global.L2::128B", 16);
  } else if constexpr (kBytes == 8) {
    ATTND_COPY("ca.shared.global", 8);
  } else {
    static_assert(kBytes == 4);
    ATTND_COPY("ca.shared.global", 4);
  }
#undef ATTND_COPY
}

// By one thread, with no register for what it copies. Both are aligned to 8 bytes.
template <typename T>
__device__ __forceinline__ void StartCopyOf(T& to, const T& from) {
  static_assert(sizeof(T) % 8 == 0);
#pragma unroll
  for (unsigned at = 0; at < sizeof(T); at += 8) {
    StartCopy<8>(SharedAddress(&to) + at, reinterpret_cast<const char*>(&from) + at, true);
  }
}

__device__ __forceinline__ void AwaitOwnCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A hint, so any address will do.
__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Makes one group of this thread's copies since the last.
__device__ __forceinline__ void EndCopyGroup() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until the warp's copies have landed, but for the latest kPending groups.
template <int kPending>
__device__ __forceinline__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncwarp();
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_AMPERE_ASYNC_COPY_CUH_
