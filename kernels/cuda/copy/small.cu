// One block, which starts all its reads before it writes, as either side may be across the bus.
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/copy/launch.h"

namespace attnd::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kOwnPieces = kMaxSmallCopyBytes / sizeof(uint4) / kThreads;

__global__ void __launch_bounds__(kThreads)
    CopySmall(std::byte* to, const std::byte* from, uint32_t bytes) {
  const uint32_t pieces = bytes / sizeof(uint4);
  const uint32_t tail = pieces * sizeof(uint4) + threadIdx.x;
  uint4 own[kOwnPieces] = {};
#pragma unroll
  for (int i = 0; i < kOwnPieces; ++i) {
    const uint32_t piece = i * kThreads + threadIdx.x;
    if (piece < pieces) own[i] = reinterpret_cast<const uint4*>(from)[piece];
  }
  if (tail < bytes) to[tail] = from[tail];
#pragma unroll
  for (int i = 0; i < kOwnPieces; ++i) {
    const uint32_t piece = i * kThreads + threadIdx.x;
    if (piece < pieces) reinterpret_cast<uint4*>(to)[piece] = own[i];
  }
}

}  // namespace

cudaError_t LaunchSmallCopy(std::byte* to, const std::byte* from, size_t bytes,
                            cudaStream_t stream) {
  CopySmall<<<1, kThreads, 0, stream>>>(to, from, static_cast<uint32_t>(bytes));
  return cudaGetLastError();
}

}  // namespace attnd::cuda
