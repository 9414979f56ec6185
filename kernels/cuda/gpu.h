#ifndef ATTND_KERNELS_CUDA_GPU_H_
#define ATTND_KERNELS_CUDA_GPU_H_

#include <cuda_runtime_api.h>

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace attnd::cuda {

// What kernels are chosen and sized by.
struct Gpu {
  std::string name;
  // 90 for sm_90.
  int capability = 0;
  int multiprocessors = 0;
  // The most shared memory that a block can be given; 48 KB unless a kernel asks for more.
  int shared_bytes = 0;
  // The blocks that a cluster is sure to hold, or 1 where there are no clusters.
  int cluster_blocks = 1;
};

// Makes GPU `ordinal` the calling thread's current one. Fails with the reason if there is no such
// GPU, or it or its driver is too old. The code is NOT_FOUND if the machine has no GPU at all.
absl::StatusOr<Gpu> SelectGpu(int ordinal);

// OK, or INTERNAL saying that `action` failed and why.
absl::Status ToStatus(cudaError_t error, std::string_view action);

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GPU_H_
