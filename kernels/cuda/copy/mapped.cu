// A copy of any size and alignment between device and pinned memory. The bus carries aligned
// vectors, and the device's side takes them a byte at a time.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/copy/launch.h"

namespace attnd::cuda {
namespace {

// Enough reads under way to fill PCIe 5, on few of the multiprocessors.
constexpr int kMappedThreads = 1024;
constexpr size_t kMaxMappedBlocks = 16;

template <bool kToDevice>
__global__ void __launch_bounds__(kMappedThreads)
    CopyMapped(std::byte* to, const std::byte* from, size_t bytes) {
  const size_t unaligned = -reinterpret_cast<uintptr_t>(kToDevice ? from : to) % sizeof(uint4);
  const size_t head = unaligned < bytes ? unaligned : bytes;
  const size_t tail = bytes - (bytes - head) % sizeof(uint4);
  const size_t thread = blockIdx.x * kMappedThreads + threadIdx.x;
  if (thread < head) to[thread] = from[thread];
  if (tail + thread < bytes) to[tail + thread] = from[tail + thread];
  const size_t stride = sizeof(uint4) * kMappedThreads * gridDim.x;
  for (size_t at = head + thread * sizeof(uint4); at < tail; at += stride) {
    uint4 vector;
    if constexpr (kToDevice) {
      vector = *reinterpret_cast<const uint4*>(from + at);
      memcpy(to + at, &vector, sizeof(vector));
    } else {
      memcpy(&vector, from + at, sizeof(vector));
      *reinterpret_cast<uint4*>(to + at) = vector;
    }
  }
}

}  // namespace

cudaError_t LaunchMappedCopy(std::byte* to, const std::byte* from, size_t bytes, bool to_device,
                             cudaStream_t stream) {
  const size_t blocks = std::min(bytes / sizeof(uint4) / kMappedThreads + 1, kMaxMappedBlocks);
  const auto kernel = to_device ? CopyMapped<true> : CopyMapped<false>;
  kernel<<<blocks, kMappedThreads, 0, stream>>>(to, from, bytes);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
