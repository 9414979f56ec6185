#include "kernels/cuda/gated_delta.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/gated_delta_schedule.h"

namespace attnd::cuda {
namespace {

constexpr int32_t kMaxSegments = 128;
// The join's time for each segment, and what it and its launch cost in any case.
constexpr double kJoinSecondsPerSegment = 1.5e-6;
constexpr double kJoinSeconds = 1e-5;

// At this length, a segment's summaries take no more memory than its q, k and v.
int64_t ShortestSegment(const GatedDeltaShape& shape) {
  const int64_t token_bytes =
      ByteCount(shape.dtype, (int64_t{shape.q_heads} + shape.k_heads) * shape.key_size +
                                 int64_t{shape.v_heads} * shape.value_size);
  return CeilDiv(ByteCount(DType::kFloat32, shape.state_heads() * shape.summary_size()),
                 token_bytes);
}

}  // namespace

bool ChunkedGatedDelta::Takes(const GatedDeltaShape& shape) const {
  return is_hopper_ && shape.dtype != DType::kFloat32 && !shape.gate_per_channel &&
         shape.key_size <= kLargestChunkedHead && shape.value_size <= kLargestChunkedHead;
}

GatedDeltaTraits ChunkedGatedDelta::Traits(const GatedDeltaShape& shape,
                                           std::span<const int32_t> lengths) const {
  GatedDeltaTraits best = {.path = "chunked",
                           .concurrent_tiles = multiprocessors_,
                           .seconds_per_tile = 1.2e-5,
                           .seconds_per_token = 3.5e-6 / kChunkTokens,
                           .summary_share = 1.03};
  // Segments cost twice the work, so they pay only where most of the GPU would stand idle.
  if (std::ssize(lengths) * shape.out_heads() > multiprocessors_ / 2) return best;
  const int32_t longest = lengths.empty() ? 0 : std::ranges::max(lengths);
  double best_seconds = EstimateSeconds(shape, best, lengths);
  GatedDeltaTraits cut = best;
  cut.path = "context-parallel";
  for (int32_t segments = 3; segments <= kMaxSegments; ++segments) {
    cut.segment_length = CeilDiv(longest, kChunkTokens) / segments * kChunkTokens;
    if (cut.segment_length < ShortestSegment(shape)) break;
    const double seconds =
        EstimateSeconds(shape, cut, lengths) + kJoinSeconds + kJoinSecondsPerSegment * segments;
    if (seconds >= best_seconds) continue;
    best = cut;
    best_seconds = seconds;
  }
  return best;
}

absl::Status ChunkedGatedDelta::Run(const GatedDeltaBatch& batch, StreamHandle stream) const {
  const auto launch =
      batch.phase == GatedDeltaPhase::kJoin ? LaunchJoinSegments : LaunchChunkedGatedDelta;
  return ToStatus(launch(batch, static_cast<cudaStream_t>(stream)),
                  "launching the chunked gated delta kernel");
}

GatedDeltaTraits RecurrentGatedDelta::Traits(const GatedDeltaShape& shape,
                                             std::span<const int32_t> /*lengths*/) const {
  // A tile's time when it has a multiprocessor to itself, in shares of a 128 x 128 state.
  const double share = static_cast<double>(RoundUp(shape.key_size, 64)) *
                       RoundUp(shape.value_size, 32) / (128 * 128);
  return {.path = tuning_ == Tuning::kDecode ? "recurrent" : "general",
          .concurrent_tiles = multiprocessors_,
          .seconds_per_tile = 2e-6 + 6e-6 * share,
          .seconds_per_token = 4e-7 + 6e-7 * share};
}

absl::Status RecurrentGatedDelta::Run(const GatedDeltaBatch& batch, StreamHandle stream) const {
  const auto launch = tuning_ == Tuning::kDecode ? LaunchDecodeGatedDelta : LaunchGeneralGatedDelta;
  return ToStatus(launch(batch, static_cast<cudaStream_t>(stream)),
                  "launching the recurrent gated delta kernel");
}

}  // namespace attnd::cuda
