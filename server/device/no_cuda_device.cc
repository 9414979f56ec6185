// Stands in for cuda_device.cc in a build without CUDA.
#include "server/device/cuda_device.h"

namespace attnd {

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(const CudaDeviceOptions& /*options*/) {
  return absl::NotFoundError("this attnd was built without CUDA");
}

}  // namespace attnd
