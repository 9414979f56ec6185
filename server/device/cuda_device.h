#ifndef ATTND_SERVER_DEVICE_CUDA_DEVICE_H_
#define ATTND_SERVER_DEVICE_CUDA_DEVICE_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/device/device.h"

namespace attnd {

struct CudaDeviceOptions {
  int ordinal = 0;
  int slots = 4;
  // 0 takes 8 GiB, or half of what is free if that is less.
  int64_t memory_bytes = 0;
  // For caches. 0 takes nine tenths of what is free after that, but leaves 1 GiB or half.
  int64_t cache_bytes = 0;
  // Makes that a quarter.
  bool shared = false;
  // Pinned host memory for each slot. A larger transfer goes through it in pieces.
  int64_t staging_bytes = int64_t{16} << 20;
  // Runs the kernels of the least GPU that attnd supports, whatever this one has.
  bool sm80 = false;
};

// Fails with the reason if there is no such GPU, it is older than sm_80, its memory cannot be had,
// or this build has no CUDA.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const CudaDeviceOptions& options);

}  // namespace attnd

#endif  // ATTND_SERVER_DEVICE_CUDA_DEVICE_H_
