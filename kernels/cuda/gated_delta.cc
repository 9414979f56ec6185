#include "kernels/cuda/gated_delta.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/gated_delta/launch.h"
#include "kernels/gated_delta_schedule.h"

namespace attnd::cuda {
namespace {

constexpr int32_t kMaxSegments = 128;

// A block's time for a token on an H100.
double SecondsPerToken(const GatedDeltaShape& shape) {
  const int32_t size = PaddedKeySize(shape);
  if (shape.gate_per_channel) return 1.4e-8 + 4e-10 * size;
  return size == 64 ? 3e-8 : 5e-8;
}

// With its launch. A block takes 16 columns of a state, and reads each segment's whole M.
double JoinSeconds(const GatedDeltaShape& shape, int64_t sequences, int32_t segments,
                   int32_t multiprocessors) {
  const int64_t blocks = sequences * shape.state_heads() * CeilDiv(shape.value_size, 16);
  const double step = shape.key_size <= 128 ? 1.3e-6 : 6e-6;
  return 5e-6 + step * static_cast<double>((segments - 2) * CeilDiv(blocks, multiprocessors));
}

// Whether the summaries of that many segments take no more memory than their q, k and v.
bool SummariesFit(const GatedDeltaShape& shape, int64_t segments, int64_t segment_length) {
  const int64_t token = (int64_t{shape.q_heads} + shape.k_heads) * shape.key_size +
                        int64_t{shape.v_heads} * shape.value_size;
  return ByteCount(DType::kFloat32, (segments - 1) * shape.state_heads() * shape.summary_size()) <=
         ByteCount(shape.dtype, segments * segment_length * token);
}

}  // namespace

bool ChunkedGatedDelta::Takes(const GatedDeltaShape& shape) {
  return shape.dtype != DType::kFloat32;
}

GatedDeltaTraits ChunkedGatedDelta::Traits(const GatedDeltaShape& shape,
                                           std::span<const int32_t> lengths) const {
  const int32_t slices = Slices(shape, GatedDeltaPhase::kOutput);
  const bool paired = gpu_.capability == 90 && HopperPairsSummaries(PaddedKeySize(shape));
  GatedDeltaTraits best = {
      .path = "chunked",
      .concurrent_tiles = std::max(1, gpu_.multiprocessors / slices),
      .seconds_per_tile = 8e-6,
      .seconds_per_token = SecondsPerToken(shape) * (gpu_.capability == 90 ? 1 : 2),
      .summary_share = paired ? 1.35 : 0.8,
      .summary_width =
          static_cast<double>(Slices(shape, GatedDeltaPhase::kSummarise, paired)) / slices,
      .launches_overlap = gpu_.capability >= 90};
  // Segments cost over twice the work, so they pay only where most of the GPU would stand idle.
  if (std::ssize(lengths) * shape.out_heads() > best.concurrent_tiles / 2) return best;
  const int32_t units = lengths.empty() ? 0 : CeilDiv(std::ranges::max(lengths), kSegmentUnit);
  double best_seconds = EstimateSeconds(shape, best, lengths);
  GatedDeltaTraits cut = best;
  cut.path = "context-parallel";
  for (int32_t segments = 3; segments <= kMaxSegments; ++segments) {
    const double join = JoinSeconds(shape, std::ssize(lengths), segments, gpu_.multiprocessors);
    // The first segment may be half as long again, since it runs beside the slower summaries.
    for (const int32_t length : {units / segments, CeilDiv(2 * units, 2 * segments + 1)}) {
      cut.segment_length = length * kSegmentUnit;
      if (!SummariesFit(shape, segments, cut.segment_length)) return best;
      const double seconds = EstimateSeconds(shape, cut, lengths) + join;
      if (units / length != segments || seconds >= best_seconds) continue;
      best = cut;
      best_seconds = seconds;
    }
  }
  return best;
}

absl::Status ChunkedGatedDelta::Run(const GatedDeltaBatch& batch, StreamHandle stream) const {
  const ChunkedLimits limits = {gpu_.multiprocessors, gpu_.shared_bytes, gpu_.capability >= 90};
  auto launch = gpu_.capability == 90 ? LaunchHopperGatedDelta : LaunchAmpereGatedDelta;
  if (batch.phase == GatedDeltaPhase::kJoin) launch = LaunchJoinSegments;
  return ToStatus(launch(limits, batch, static_cast<cudaStream_t>(stream)),
                  "launching the chunked gated delta kernel");
}

GatedDeltaTraits ShortGatedDelta::Traits(const GatedDeltaShape& shape,
                                         std::span<const int32_t> /*lengths*/) const {
  return {
      .path = "chunked",
      .concurrent_tiles = std::max(1, multiprocessors_ / Slices(shape, GatedDeltaPhase::kOutput)),
      .seconds_per_tile = 8e-6};
}

absl::Status ShortGatedDelta::Run(const GatedDeltaBatch& batch, StreamHandle stream) const {
  return ToStatus(LaunchShortGatedDelta(multiprocessors_, batch, static_cast<cudaStream_t>(stream)),
                  "launching the short gated delta kernel");
}

GatedDeltaTraits RecurrentGatedDelta::Traits(const GatedDeltaShape& shape,
                                             std::span<const int32_t> /*lengths*/) const {
  // A tile's time when it has a multiprocessor to itself, in shares of a 128 x 128 state.
  const double share = static_cast<double>(RoundUp(shape.key_size, 64)) *
                       RoundUp(shape.value_size, 32) / (128 * 128);
  return {.path = "recurrent",
          .concurrent_tiles = multiprocessors_,
          .seconds_per_tile = 2e-6 + 6e-6 * share,
          .seconds_per_token = 4e-7 + 6e-7 * share};
}

absl::Status RecurrentGatedDelta::Run(const GatedDeltaBatch& batch, StreamHandle stream) const {
  return ToStatus(
      LaunchRecurrentGatedDelta(multiprocessors_, batch, static_cast<cudaStream_t>(stream)),
      "launching the recurrent gated delta kernel");
}

}  // namespace attnd::cuda
