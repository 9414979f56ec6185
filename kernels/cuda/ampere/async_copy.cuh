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

// The same shared variable, at an address that the compiler does not know to be uniform.
template <typename T>
__device__ __forceinline__ T& PerLane(T& shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(
      __shfl_sync(kAllLanes, SharedAddress(&shared) + Lane(), Lane()) - Lane()));
}

// StartCopy with a cache policy. `to` must come from PerLane: with a uniform register in it, ptxas
// makes an illegal instruction of this. So the policy is given only on the GPU where that is
// tested.
template <int kBytes>
  requires(kBytes == 16)
__device__ __forceinline__ void StartCopy(uint32_t to, const void* from, bool wanted,
                                          [[maybe_unused]] uint64_t policy) {
#if __CUDA_ARCH__ == 900
  asm volatile(
      "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, %3; }" ::"r"(to),
      "l"(from), "r"(static_cast<uint32_t>(wanted)), "l"(policy)
      : "memory");
#else
  StartCopy<kBytes>(to, from, wanted);
#endif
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
