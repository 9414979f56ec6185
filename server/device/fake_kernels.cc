#include "server/device/fake_kernels.h"

#include <algorithm>
#include <cstdint>
#include <ranges>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/gated_delta_schedule.h"
#include "kernels/reference/kernels.h"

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

class FakeAttention final : public reference::Attention {
 public:
  absl::Status Run(const AttentionBatch& batch, StreamHandle stream) const override {
    const auto run = [batch]() -> absl::Status {
      if (*batch.tile_counter != 0) return absl::InternalError("the tile counter is not 0");
      ABSL_RETURN_IF_ERROR(
          CheckAligned(batch.q, batch.kv.keys.rows, batch.kv.values.rows, batch.out));
      return reference::Attention().Run(batch, nullptr);
    };
    static_cast<FakeStream*>(stream)->QueueKernel(run, batch.shape.dtype, batch.out);
    return absl::OkStatus();
  }
};

class FakeSoftmax final : public SoftmaxKernel {
 public:
  SoftmaxTraits Traits(const SoftmaxProblem& problem) const override {
    SoftmaxTraits traits = reference::Softmax().Traits(problem);
    if (problem.line_length() > 1000) {
      traits.strategy = "scratch";
      traits.scratch_bytes = 1024 * problem.line_count();
    }
    return traits;
  }

  absl::Status Run(std::span<const SoftmaxProblem> problems, void* scratch,
                   StreamHandle stream) const override {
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
    static_cast<FakeStream*>(stream)->QueueKernel(run, problems.front().dtype,
                                                  problems.front().out);
    return absl::OkStatus();
  }
};

class FakeGatedDelta final : public GatedDeltaKernel {
 public:
  explicit FakeGatedDelta(std::string_view path) : path_(path) {}

  std::string_view name() const override { return path_; }
  GatedDeltaTraits Traits(const GatedDeltaShape& shape,
                          std::span<const int32_t> lengths) const override {
    GatedDeltaTraits traits = reference::GatedDelta().Traits(shape, lengths);
    const bool cut = std::ranges::any_of(lengths, [](int32_t length) { return length > 256; });
    traits.path = cut ? "segments" : path_;
    traits.segment_length = cut ? 128 : 0;
    return traits;
  }

  absl::Status Run(const GatedDeltaBatch& batch, StreamHandle stream) const override {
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

 private:
  std::string_view path_;
};

class FakeKernels final : public Kernels {
 public:
  const AttentionKernel& AttentionKernelFor(const AttentionShape& /*shape*/,
                                            const AttentionExtent& /*extent*/) const override {
    return attention_;
  }
  const SoftmaxKernel& softmax_kernel() const override { return softmax_; }
  const GatedDeltaKernel& GatedDeltaKernelFor(const GatedDeltaShape& /*shape*/,
                                              std::span<const int32_t> lengths) const override {
    const bool decodes = std::ranges::all_of(lengths, [](int32_t length) { return length <= 1; });
    return decodes ? decode_ : prefill_;
  }

  double StoreSecondsPerByte() const override { return 1e-9; }
  absl::Status RunStore(std::span<const StoreTile> tiles, StreamHandle stream) const override {
    const auto run = [tiles]() -> absl::Status {
      for (const StoreTile& tile : std::views::reverse(tiles)) {
        const std::byte* from = IsFloat(tile.from_dtype) ? tile.from.data : nullptr;
        const std::byte* to = IsFloat(tile.to_dtype) ? tile.to.data : nullptr;
        ABSL_RETURN_IF_ERROR(CheckAligned(tiles.data(), from, to));
        tile.RunOnHost();
      }
      return absl::OkStatus();
    };
    static_cast<FakeStream*>(stream)->QueueKernel(run, DType::kFloat32, nullptr);
    return absl::OkStatus();
  }

 private:
  FakeAttention attention_;
  FakeSoftmax softmax_;
  FakeGatedDelta decode_{"decode"};
  FakeGatedDelta prefill_{"prefill"};
};

}  // namespace

std::unique_ptr<const Kernels> MakeFakeKernels() { return std::make_unique<FakeKernels>(); }

}  // namespace attnd
