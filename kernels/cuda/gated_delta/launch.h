// The sizes and entry points of the CUDA gated delta kernels.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_LAUNCH_H_
#define ATTND_KERNELS_CUDA_GATED_DELTA_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/gated_delta.h"

namespace attnd::cuda {

inline constexpr int32_t kLargestChunkedHead = 128;

// The kSummarise and kOutput phases, on sm_90.
cudaError_t LaunchChunkedGatedDelta(const GatedDeltaBatch& batch, cudaStream_t stream);
// The kJoin phase.
cudaError_t LaunchJoinSegments(const GatedDeltaBatch& batch, cudaStream_t stream);

// Token by token, for sequences that are not cut into segments.
cudaError_t LaunchDecodeGatedDelta(const GatedDeltaBatch& batch, cudaStream_t stream);
cudaError_t LaunchGeneralGatedDelta(const GatedDeltaBatch& batch, cudaStream_t stream);

// The join replaces a summary's N with the state after its segment. The first has just that state.
ATTND_HOST_DEVICE inline float* SummaryOf(const GatedDeltaShape& shape,
                                          const GatedDeltaSequence& sequence, int32_t segment,
                                          int32_t state_head) {
  return sequence.scratch +
         (int64_t{segment} * shape.state_heads() + state_head) * shape.summary_size();
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_LAUNCH_H_
