// A block to each copy, 16 bytes to a thread at a time.
#include <cstdint>

#include "kernels/cuda/copy/launch.h"

namespace attnd::cuda {
namespace {

constexpr int kThreads = 512;

__global__ void __launch_bounds__(kThreads) CopyStrided(const Copy* copies) {
  const Copy copy = copies[blockIdx.x];
  const uint32_t per_run = copy.bytes / sizeof(uint4);
  const uint32_t pieces = per_run * copy.heads * copy.rows;
  for (uint32_t index = threadIdx.x; index < pieces; index += kThreads) {
    const uint32_t run = index / per_run;
    const auto piece = [&](const Copy::Side& side) {
      const int64_t head = run % copy.heads;
      const int64_t row = run / copy.heads;
      return reinterpret_cast<uint4*>(side.data + head * side.head_stride + row * side.row_stride) +
             index % per_run;
    };
    *piece(copy.to) = *piece(copy.from);
  }
}

}  // namespace

cudaError_t LaunchCopies(const Copy* copies, int32_t count, cudaStream_t stream) {
  CopyStrided<<<count, kThreads, 0, stream>>>(copies);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
