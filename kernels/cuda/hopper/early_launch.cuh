// Lets a kernel's blocks take their places while the kernel before it in the stream is finishing,
// which hides a few microseconds between short kernels that depend on each other.
#ifndef ATTND_KERNELS_CUDA_HOPPER_EARLY_LAUNCH_CUH_
#define ATTND_KERNELS_CUDA_HOPPER_EARLY_LAUNCH_CUH_

#include <cuda_runtime.h>

#include <cstddef>

namespace attnd::cuda {

// The kernel must call AwaitPreviousKernel before it touches device memory.
template <typename Arguments>
cudaError_t LaunchEarly(void (*kernel)(Arguments), dim3 blocks, int threads, size_t shared_bytes,
                        cudaStream_t stream, const Arguments& arguments) {
  const cudaError_t error = cudaFuncSetAttribute(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes));
  if (error != cudaSuccess) return error;
  cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = blocks,
                                     .blockDim = dim3(threads),
                                     .dynamicSmemBytes = shared_bytes,
                                     .stream = stream,
                                     .attrs = &early,
                                     .numAttrs = 1};
  return cudaLaunchKernelEx(&config, kernel, arguments);
}

// Waits until that kernel has ended and its writes can be seen.
__device__ __forceinline__ void AwaitPreviousKernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The next kernel may be placed once every block has said this or ended.
__device__ __forceinline__ void AdmitNextKernel() {
  asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_HOPPER_EARLY_LAUNCH_CUH_
