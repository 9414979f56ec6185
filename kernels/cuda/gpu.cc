#include "kernels/cuda/gpu.h"

#include "absl/strings/str_cat.h"

namespace attnd::cuda {

absl::StatusOr<Gpu> SelectGpu(int ordinal) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return absl::NotFoundError("no NVIDIA driver is installed");
  }
  // Versions are 1000 * major + 10 * minor, and a driver runs every runtime of its major version.
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the NVIDIA driver is too old: it is for CUDA ", driver / 1000, ".", driver % 1000 / 10,
        ", and attnd needs one for CUDA ", CUDART_VERSION / 1000, " or later"));
  }
  cudaDeviceProp properties = {};
  cudaError_t error = cudaGetDeviceProperties(&properties, ordinal);
  if (error == cudaSuccess) error = cudaSetDevice(ordinal);
  if (error != cudaSuccess) {
    // Or the next launch on this thread would report it as its own.
    cudaGetLastError();
    return absl::Status(error == cudaErrorNoDevice ? absl::StatusCode::kNotFound
                                                   : absl::StatusCode::kFailedPrecondition,
                        absl::StrCat("cannot use GPU ", ordinal, ": ", cudaGetErrorString(error)));
  }
  Gpu gpu = {.name = properties.name,
             .capability = 10 * properties.major + properties.minor,
             .multiprocessors = properties.multiProcessorCount,
             .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
             // Every GPU with clusters allows 8 blocks; more is up to the model.
             .cluster_blocks = properties.clusterLaunch != 0 ? 8 : 1};
  if (gpu.capability < 80) {
    return absl::FailedPreconditionError(absl::StrCat("GPU ", ordinal, " (", gpu.name, ") is sm_",
                                                      gpu.capability,
                                                      "; attnd needs sm_80 or newer"));
  }
  return gpu;
}

absl::Status ToStatus(cudaError_t error, std::string_view action) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(action, " failed: ", cudaGetErrorString(error)));
}

}  // namespace attnd::cuda
