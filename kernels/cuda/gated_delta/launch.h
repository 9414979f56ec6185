// The sizes and entry points of the CUDA gated delta kernels.
#ifndef ATTND_KERNELS_CUDA_GATED_DELTA_LAUNCH_H_
#define ATTND_KERNELS_CUDA_GATED_DELTA_LAUNCH_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/gated_delta.h"

namespace attnd::cuda {

// The key size that the chunked kernels are compiled for.
inline int32_t PaddedKeySize(const GatedDeltaShape& shape) {
  if (shape.key_size <= 64) return 64;
  return shape.key_size <= 128 ? 128 : kMaxGatedDeltaSize;
}

// The columns of a state that one of their blocks takes.
ATTND_HOST_DEVICE constexpr int32_t SliceColumns(int32_t padded_key_size) {
  return padded_key_size == 128 ? 128 : 64;
}

// The blocks of one tile. A summary has some for N, and then some for M.
inline int32_t Slices(const GatedDeltaShape& shape, GatedDeltaPhase phase) {
  const int32_t columns = SliceColumns(PaddedKeySize(shape));
  return CeilDiv(shape.value_size, columns) +
         (phase == GatedDeltaPhase::kSummarise ? CeilDiv(shape.key_size, columns) : 0);
}

// What the GPU has. None of it changes a result.
struct ChunkedLimits {
  int multiprocessors;
  int shared_bytes;
  // Whether a launch can start beside the one before it.
  bool dependent;
};

// The kSummarise and kOutput phases, on sm_90 and on any GPU.
cudaError_t LaunchHopperGatedDelta(const ChunkedLimits& limits, const GatedDeltaBatch& batch,
                                   cudaStream_t stream);
cudaError_t LaunchAmpereGatedDelta(const ChunkedLimits& limits, const GatedDeltaBatch& batch,
                                   cudaStream_t stream);
// The kJoin phase.
cudaError_t LaunchJoinSegments(const ChunkedLimits& limits, const GatedDeltaBatch& batch,
                               cudaStream_t stream);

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
