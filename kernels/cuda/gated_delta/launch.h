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

// Whether on sm_90 one block takes a slice of a summary's N and one of its M, which share the work
// on each chunk. At other sizes the registers do not divide that way.
constexpr bool HopperPairsSummaries(int32_t padded_key_size) { return padded_key_size == 128; }

// The blocks of one tile. Unless `paired`, a summary has some for N, and then some for M.
inline int32_t Slices(const GatedDeltaShape& shape, GatedDeltaPhase phase, bool paired = false) {
  const int32_t columns = SliceColumns(PaddedKeySize(shape));
  const bool apart = phase == GatedDeltaPhase::kSummarise && !paired;
  return CeilDiv(shape.value_size, columns) + (apart ? CeilDiv(shape.key_size, columns) : 0);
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

// For sequences of at most kMaxShortTokens.
inline constexpr int32_t kMaxShortTokens = 32;
cudaError_t LaunchShortGatedDelta(int multiprocessors, const GatedDeltaBatch& batch,
                                  cudaStream_t stream);

// Token by token, for sequences that are not cut into segments.
cudaError_t LaunchRecurrentGatedDelta(int multiprocessors, const GatedDeltaBatch& batch,
                                      cudaStream_t stream);

// The join replaces a summary's N with the state after its segment. The first has just that state.
ATTND_HOST_DEVICE inline float* SummaryOf(const GatedDeltaShape& shape,
                                          const GatedDeltaSequence& sequence, int32_t segment,
                                          int32_t state_head) {
  return sequence.scratch +
         (int64_t{segment} * shape.state_heads() + state_head) * shape.summary_size();
}

}  // namespace attnd::cuda

#endif  // ATTND_KERNELS_CUDA_GATED_DELTA_LAUNCH_H_
