#include <algorithm>
#include <cstddef>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/gated_delta_schedule.h"
#include "kernels/planner.h"

namespace attnd {
namespace {

absl::Status CheckTensors(const GatedDeltaProblem& problem, const GatedDeltaShape& shape) {
  const auto check = [&](std::string_view name, const auto& view, int32_t heads, int32_t size) {
    return CheckView(name, view, problem.q.rows, heads, size, shape.dtype, kMaxGatedDeltaSize);
  };
  ABSL_RETURN_IF_ERROR(check("k", problem.k, shape.k_heads, shape.key_size));
  ABSL_RETURN_IF_ERROR(check("q", problem.q, shape.q_heads, shape.key_size));
  ABSL_RETURN_IF_ERROR(check("v", problem.v, shape.v_heads, shape.value_size));
  const auto nest = [](int32_t a, int32_t b) { return std::max(a, b) % std::min(a, b) == 0; };
  if (!nest(shape.q_heads, shape.k_heads) || !nest(shape.q_heads, shape.v_heads) ||
      !nest(shape.k_heads, shape.v_heads)) {
    return Refuse("q, k and v have ", shape.q_heads, ", ", shape.k_heads, " and ", shape.v_heads,
                  " heads, but of any two counts, one must divide the other");
  }
  return check("out", problem.out, shape.out_heads(), shape.value_size);
}

auto TensorsOf(const GatedDeltaProblem& problem) {
  return std::tie(problem.q, problem.k, problem.v, problem.out, problem.gate_per_channel);
}

}  // namespace

absl::StatusOr<KernelPlan> Kernels::Plan(std::span<const GatedDeltaProblem> problems,
                                         Planning planning) const {
  if (problems.empty()) return KernelPlan{.owner = this};
  const GatedDeltaBatch batch = problems.front().ToBatch();
  const GatedDeltaShape& shape = batch.shape;
  ABSL_RETURN_IF_ERROR(CheckTensors(problems.front(), shape));

  TilePlanner<GatedDeltaSequence, GatedDeltaTile> planner(planning);
  const GatedDeltaKernel* kernel = nullptr;
  // What a schedule reads of these is the same for every problem.
  GatedDeltaTraits traits;
  // One more than that many means that there are too many.
  std::vector<GatedDeltaSequence> first_sequences;
  absl::Status status;
  for (const GatedDeltaProblem& problem : problems) {
    std::vector<int32_t> own_lengths;
    if (problem.lengths.empty()) {
      problem.sequences.ForEach(
          [&](const auto& sequence) { own_lengths.push_back(std::max(0, sequence.length)); });
    }
    const std::vector<int32_t>& lengths = problem.lengths.empty() ? own_lengths : problem.lengths;
    const GatedDeltaKernel* last = std::exchange(kernel, &GatedDeltaKernelFor(shape, lengths));
    if (TensorsOf(problem) != TensorsOf(problems.front()) || (last != nullptr && last != kernel)) {
      return Refuse("problems that are planned together need the same tensors and kernel");
    }
    traits = kernel->Traits(shape, lengths);
    planner.plan().kernels.push_back(traits.path);
    planner.plan().family = kernel->name();
    planner.plan().seconds += EstimateSeconds(shape, traits, lengths);
    problem.sequences.ForEach([&](GatedDeltaSequence sequence) {
      if (status.ok()) status = CheckRows("q", sequence.row, sequence.length, problem.q.rows);
      if (!status.ok()) return;
      sequence.segment_length = traits.segment_length;
      sequence.scratch = nullptr;
      if (std::ssize(first_sequences) <= kMaxHostSequences) first_sequences.push_back(sequence);
      planner.Add(sequence, CountTiles(shape, sequence));
      planner.AddScratch(offsetof(GatedDeltaSequence, scratch), ScratchBytes(shape, sequence));
    });
  }
  ABSL_RETURN_IF_ERROR(status);
  if (std::ssize(first_sequences) > kMaxHostSequences ||
      std::ranges::any_of(first_sequences, &GatedDeltaSequence::segment_length)) {
    first_sequences.clear();
  }
  return std::move(planner).Finish(
      *this, *kernel, batch,
      [&](auto sequences) { return ScheduleGatedDelta(shape, traits, sequences); },
      [sequences = std::move(first_sequences)](size_t /*index*/, std::byte* /*workspace*/,
                                               GatedDeltaBatch& launch, StreamHandle /*stream*/) {
        const bool all = launch.tile_count == std::ssize(sequences) * launch.shape.out_heads();
        launch.host_sequences = all ? sequences.data() : nullptr;
        return absl::OkStatus();
      });
}

}  // namespace attnd
