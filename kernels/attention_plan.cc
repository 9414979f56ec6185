#include <cstddef>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/attention_schedule.h"
#include "kernels/attention_splits.h"
#include "kernels/planner.h"

namespace attnd {
namespace {

absl::Status CheckTensors(const AttentionProblem& problem) {
  const auto& [q, k, v] = std::tie(problem.q, problem.k, problem.v);
  ABSL_RETURN_IF_ERROR(CheckView("q", q, q.rows, q.heads, q.size, q.dtype, kMaxHeadSize));
  ABSL_RETURN_IF_ERROR(CheckView("k", k, k.rows, k.heads, q.size, k.dtype, kMaxHeadSize));
  ABSL_RETURN_IF_ERROR(CheckView("v", v, k.rows, k.heads, v.size, v.dtype, kMaxHeadSize));
  ABSL_RETURN_IF_ERROR(CheckLayout(problem.ToBatch().shape.page()));
  if (q.heads % k.heads != 0) {
    return Refuse("q has ", q.heads, " heads, which is no multiple of k's ", k.heads);
  }
  return CheckView("out", problem.out, q.rows, q.heads, v.size, q.dtype, kMaxHeadSize);
}

absl::Status CheckSequence(const AttentionProblem& problem, const AttentionSequence& sequence) {
  if (sequence.first_kept < 0 || sequence.first_kept > sequence.kv_len) {
    return Refuse("a sequence's first_kept is ", sequence.first_kept, ", but must be 0 to its ",
                  "kv_len of ", sequence.kv_len);
  }
  if (sequence.pages != nullptr) {
    if (problem.pool.empty()) return Refuse("a sequence has pages, but there is no pool");
  } else if (sequence.first_kept < sequence.kv_len) {
    ABSL_RETURN_IF_ERROR(CheckRows("k", sequence.kv_row, sequence.kv_len, problem.k.rows));
  }
  return CheckRows("q", sequence.q_row, sequence.q_len, problem.q.rows);
}

AttentionExtent ExtentOf(const AttentionProblem& problem) {
  if (problem.extent) return *problem.extent;
  AttentionExtent extent;
  problem.sequences.ForEach([&](const AttentionSequence& sequence) { extent.Add(sequence); });
  return extent;
}

auto TensorsOf(const AttentionProblem& problem) {
  return std::tuple(problem.q, problem.k, problem.v, problem.values_alias_keys, problem.out,
                    problem.lse, problem.pool.data());
}

}  // namespace

absl::StatusOr<KernelPlan> Kernels::Plan(std::span<const AttentionProblem> problems,
                                         Planning planning) const {
  if (problems.empty()) return KernelPlan{.owner = this};
  ABSL_RETURN_IF_ERROR(CheckTensors(problems.front()));
  const AttentionBatch batch = problems.front().ToBatch();
  const AttentionShape& shape = batch.shape;
  const AttentionKernel& kernel = AttentionKernelFor(shape, ExtentOf(problems.front()));
  const AttentionTraits traits = kernel.Traits(shape);

  TilePlanner<AttentionSequence, AttentionTile> planner(planning);
  planner.plan().kernels.assign(problems.size(), kernel.name());
  planner.plan().family = kernel.name();
  absl::Status status;
  for (const AttentionProblem& problem : problems) {
    const AttentionExtent extent = ExtentOf(problem);
    if (TensorsOf(problem) != TensorsOf(problems.front()) ||
        &AttentionKernelFor(shape, extent) != &kernel) {
      return Refuse("problems that are planned together need the same tensors and kernel");
    }
    const Splitter splitter(shape, traits, extent);
    problem.sequences.ForEach([&](AttentionSequence sequence) {
      if (status.ok()) status = CheckSequence(problem, sequence);
      if (!status.ok()) return;
      sequence.split_keys = splitter.SplitKeysFor(sequence);
      sequence.parts = nullptr;
      sequence.mask_classes = nullptr;
      sequence.input_bounds = nullptr;
      planner.Add(sequence, CountTiles(shape, traits, sequence));
      planner.AddScratch(offsetof(AttentionSequence, parts), PartBytes(shape, sequence));
      planner.AddScratch(offsetof(AttentionSequence, mask_classes),
                         MaskClassBytes(traits, sequence));
      planner.AddScratch(offsetof(AttentionSequence, input_bounds),
                         InputBoundBytes(shape, traits, sequence));
      planner.plan().seconds += EstimateSeconds(shape, traits, sequence);
    });
  }
  ABSL_RETURN_IF_ERROR(status);
  return std::move(planner).Finish(*this, kernel, batch, [&](auto sequences) {
    return ScheduleAttention(shape, traits, sequences);
  });
}

}  // namespace attnd
