// Launches, and programmatic dependent launch: a kernel's blocks start while the kernel before it
// in the stream is finishing, which hides a few microseconds between short kernels. That came with
// sm_90, and on older GPUs the device functions do nothing.
#ifndef ATTND_KERNELS_CUDA_DEPENDENT_LAUNCH_CUH_
#define ATTND_KERNELS_CUDA_DEPENDENT_LAUNCH_CUH_

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

namespace attnd::cuda {

struct LaunchShape {
  dim3 blocks;
  dim3 threads;
  // The limit past 48 KB belongs to the kernel, so all its launches that pass it must be one size.
  size_t shared_bytes = 0;
  // Needs sm_90. The kernel must call AwaitPreviousKernel before it touches what that may write.
  bool dependent = false;
  unsigned cluster_blocks = 1;
};

// Once for each thread and GPU, as the call takes a lock that other threads' launches wait for.
inline cudaError_t AllowSharedBytes(const void* kernel, size_t bytes) {
  thread_local std::vector<std::pair<const void*, int>> allowed;
  std::pair entry(kernel, 0);
  cudaError_t error = cudaGetDevice(&entry.second);
  if (error != cudaSuccess || std::ranges::find(allowed, entry) != allowed.end()) return error;
  error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(bytes));
  if (error == cudaSuccess) allowed.push_back(entry);
  return error;
}

template <typename... Arguments>
cudaError_t LaunchKernel(void (*kernel)(Arguments...), const LaunchShape& shape,
                         cudaStream_t stream, const Arguments&... arguments) {
  if (shape.shared_bytes > size_t{48} << 10) {
    const cudaError_t error =
        AllowSharedBytes(reinterpret_cast<const void*>(kernel), shape.shared_bytes);
    if (error != cudaSuccess) return error;
  }
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {shape.cluster_blocks, 1, 1};
  const cudaLaunchConfig_t config = {
      .gridDim = shape.blocks,
      .blockDim = shape.threads,
      .dynamicSmemBytes = shape.shared_bytes,
      .stream = stream,
      .attrs = attributes + (shape.dependent ? 0 : 1),
      .numAttrs = (shape.dependent ? 1U : 0U) + (shape.cluster_blocks > 1 ? 1U : 0U)};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Waits until that kernel has ended and its writes can be seen.
__device__ __forceinline__ void AwaitPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
__device__ __forceinline__ void AllowDependentLaunch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_DEPENDENT_LAUNCH_CUH_
