#include "server/device/fake_kernels.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/gated_delta_schedule.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/gated_delta.h"
#include "kernels/reference/softmax.h"

namespace attnd {
namespace {

template <typename... Elements>
absl::Status CheckAligned(const Elements*... addresses) {
  if ((reinterpret_cast<uintptr_t>(addresses) | ...) % kRowAlignment == 0) return absl::OkStatus();
  return absl::InternalError("a tensor is not aligned");
}

void Poison(void* memory, int64_t bytes) {
  std::fill_n(static_cast<std::byte*>(memory), bytes, kPoison);
}

// The reference takes a sequence whole, so the output of its first segment stands for all.
absl::Status RunTile(GatedDeltaBatch batch, const GatedDeltaTile& tile) {
  const GatedDeltaSequence& sequence = batch.sequences[tile.sequence];
  ABSL_RETURN_IF_ERROR(CheckAligned(batch.q, batch.k, batch.v, batch.out, sequence.scratch));
  if (batch.shape.value_size % 4 == 0) {
    ABSL_RETURN_IF_ERROR(CheckAligned(sequence.initial_state, sequence.final_state));
  }
  if (batch.phase == GatedDeltaPhase::kOutput && tile.segment == 0) {
    batch.tiles = &tile;
    batch.tile_count = 1;
    ABSL_RETURN_IF_ERROR(reference::GatedDelta().Run(batch, nullptr));
  }
  Poison(sequence.scratch, ScratchBytes(batch.shape, sequence));
  return absl::OkStatus();
}

}  // namespace

AttentionTraits FakeAttention::Traits(const AttentionShape& shape) const {
  return reference::Attention().Traits(shape);
}

absl::Status FakeAttention::Run(const AttentionBatch& batch, StreamHandle stream) const {
  const auto run = [batch]() -> absl::Status {
    if (*batch.tile_counter != 0) return absl::InternalError("the tile counter is not 0");
    ABSL_RETURN_IF_ERROR(CheckAligned(batch.q, batch.k, batch.v, batch.out));
    return reference::Attention().Run(batch, nullptr);
  };
  static_cast<FakeStream*>(stream)->QueueKernel(run, batch.shape.dtype, batch.out);
  return absl::OkStatus();
}

SoftmaxTraits FakeSoftmax::Traits(const SoftmaxProblem& problem) const {
  SoftmaxTraits traits = reference::Softmax().Traits(problem);
  if (problem.line_length() > 1000) {
    traits.strategy = "scratch";
    traits.scratch_bytes = 1024 * problem.line_count();
  }
  return traits;
}

absl::Status FakeSoftmax::Run(std::span<const SoftmaxProblem> problems, void* scratch,
                              StreamHandle stream) const {
  int64_t scratch_bytes = 0;
  for (const SoftmaxProblem& problem : problems) {
    ABSL_RETURN_IF_ERROR(CheckAligned(problem.x, problem.out, problem.mask.data, scratch));
    scratch_bytes += Traits(problem).scratch_bytes;
  }
  const auto run = [=, copies = std::vector(problems.begin(), problems.end())] {
    absl::Status status = reference::Softmax().Run(copies, nullptr, nullptr);
    Poison(scratch, scratch_bytes);
    return status;
  };
  static_cast<FakeStream*>(stream)->QueueKernel(run, problems.front().dtype, problems.front().out);
  return absl::OkStatus();
}

GatedDeltaTraits FakeGatedDelta::Traits(const GatedDeltaShape& shape,
                                        std::span<const int32_t> lengths) const {
  GatedDeltaTraits traits = reference::GatedDelta().Traits(shape, lengths);
  const bool cut = std::ranges::any_of(lengths, [](int32_t length) { return length > 256; });
  traits.path = cut ? "segments" : path_;
  traits.segment_length = cut ? 128 : 0;
  return traits;
}

absl::Status FakeGatedDelta::Run(const GatedDeltaBatch& batch, StreamHandle stream) const {
  const auto run = [batch] {
    absl::Status status;
    for (const GatedDeltaTile& tile : std::span(batch.tiles, batch.tile_count)) {
      status.Update(RunTile(batch, tile));
    }
    return status;
  };
  static_cast<FakeStream*>(stream)->QueueKernel(run, batch.shape.dtype, batch.out);
  return absl::OkStatus();
}

absl::Status FakeCopier::Run(const Copy* copies, int32_t count, StreamHandle stream) const {
  const auto run = [=]() -> absl::Status {
    for (int32_t i = count - 1; i >= 0; --i) {
      const Copy& copy = copies[i];
      ABSL_RETURN_IF_ERROR(
          CheckAligned(copies, copy.from.data, copy.to.data, copy.to.data + copy.bytes));
      copy.RunOnHost();
    }
    return absl::OkStatus();
  };
  static_cast<FakeStream*>(stream)->QueueKernel(run, DType::kFloat32, nullptr);
  return absl::OkStatus();
}

}  // namespace attnd
