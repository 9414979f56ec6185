// Copies from device to shared memory that a thread starts and later waits for, from sm_80.
#ifndef ATTND_KERNELS_CUDA_AMPERE_ASYNC_COPY_CUH_
#define ATTND_KERNELS_CUDA_AMPERE_ASYNC_COPY_CUH_

#include <cstdint>

#include "kernels/cuda/warp.cuh"

namespace attnd::cuda {

// Copies 4 or 16 aligned bytes. Unless `exists`, it writes zeros and reads nothing.
template <int kBytes>
__device__ __forceinline__ void StartCopy(void* to, const void* from, bool exists) {
  static_assert(kBytes == 4 || kBytes == 16);
  if constexpr (kBytes == 4) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(to)), "l"(from),
                 "r"(exists ? 4 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(to)),
                 "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
  }
}

// A shared address that the compiler cannot split into a lane's part and a warp's. Given such a
// pair and a cache hint, the ptxas of CUDA 13.0 makes an illegal instruction (LDGSTS with
// desc[UR1]).
__device__ __forceinline__ uint32_t PerLaneAddress(const void* pointer) {
  return __shfl_xor_sync(kAllLanes, SharedAddress(pointer) + Lane(), 1) - (Lane() ^ 1);
}

// StartCopy for 16 bytes that will not be wanted again, which L2 then gives up before all else.
// `to` must come from PerLaneAddress.
__device__ __forceinline__ void StartLastCopy(uint32_t to, const void* from, bool exists) {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
      "l"(from), "r"(exists ? 16 : 0), "l"(policy)
      : "memory");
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
