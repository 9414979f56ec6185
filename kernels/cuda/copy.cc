#include "kernels/cuda/copy.h"

#include "kernels/cuda/copy/launch.h"

namespace attnd::cuda {

absl::Status Copier::Run(const Copy* copies, int32_t count, StreamHandle stream) const {
  if (count == 0) return absl::OkStatus();
  return ToStatus(LaunchCopies(copies, count, static_cast<cudaStream_t>(stream)),
                  "launching the copy kernel");
}

}  // namespace attnd::cuda
