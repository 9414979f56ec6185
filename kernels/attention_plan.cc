#include <algorithm>
#include <cstddef>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/attention_schedule.h"
#include "kernels/attention_splits.h"
#include "kernels/expander.h"
#include "kernels/launch_hints.h"
#include "kernels/planner.h"
#include "kernels/shared_keys.h"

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

absl::Status CheckSequence(const AttentionProblem& problem, const AttentionTraits& traits,
                           const AttentionSequence& sequence) {
  if (traits.needs_plain && sequence.q_len > 0 && !sequence.IsPlain()) {
    return Refuse("a sequence is not plain, but its problem's extent says that all are");
  }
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

// Whatever the caller left there.
void ClearPlan(AttentionSequence& sequence) {
  sequence.first_own_split = 0;
  sequence.first_member = -1;
  sequence.parts = nullptr;
  sequence.mask_classes = nullptr;
  sequence.input_bounds = nullptr;
}

// The sequence's page table from the start of `tables`, if it is there.
std::span<const int32_t> TakeTable(const AttentionSequence& sequence,
                                   std::span<const int32_t>& tables) {
  const size_t pages = KeyRange{sequence.first_kept, sequence.kv_len}.pages();
  if (sequence.pages == nullptr) return {};
  const std::span table = tables.first(std::min(pages, tables.size()));
  tables = tables.subspan(table.size());
  return table;
}

bool Expands(const AttentionKernel& kernel, const AttentionShape& stored) {
  return stored.format.has_codes() && !kernel.Takes(stored);
}

// Decoded keys would make a plan too large to be the first of two.
std::string_view FamilyOf(const AttentionKernel& kernel, const AttentionShape& stored) {
  return Expands(kernel, stored) ? kernel.name() : kernel.family();
}

struct ChosenProblem {
  const AttentionProblem* problem;
  AttentionExtent extent;
  const AttentionKernel* kernel;
};

// For problems with the same tensors and kernel.
absl::StatusOr<KernelPlan> PlanAlike(const Kernels& owner, std::span<const ChosenProblem> problems,
                                     Planning planning) {
  AttentionBatch batch = problems.front().problem->ToBatch();
  const AttentionShape stored = batch.shape;
  const AttentionKernel& kernel = *problems.front().kernel;
  const bool expands = Expands(kernel, stored);
  if (expands) batch.shape = Expanded(stored);
  const AttentionShape& shape = batch.shape;
  const AttentionTraits traits = kernel.Traits(shape);
  std::optional<Expander> expander;
  if (expands) expander.emplace(batch, traits, planning);

  TilePlanner<AttentionSequence, AttentionTile> planner(planning);
  AttentionSequence previous;
  std::optional<int64_t> classes;
  const auto add = [&](AttentionSequence sequence) {
    sequence.shares_mask_classes = CanShareMaskClasses(traits, previous, sequence);
    if (!sequence.shares_mask_classes) classes.reset();
    planner.Add(sequence, 0);
    planner.AddScratch(offsetof(AttentionSequence, parts), PartBytes(shape, sequence));
    classes = planner.AddScratch(offsetof(AttentionSequence, mask_classes),
                                 MaskClassBytes(traits, sequence), classes);
    previous = sequence;
    planner.AddScratch(offsetof(AttentionSequence, input_bounds),
                       InputBoundBytes(shape, traits, sequence));
  };
  std::vector<PlannedSequence> listed;
  int64_t sharers = 0;
  absl::Status status;
  for (const ChosenProblem& chosen : problems) {
    const AttentionProblem& problem = *chosen.problem;
    const AttentionExtent& extent = chosen.extent;
    const Splitter splitter(shape, expands ? expander->TraitsFor(extent) : traits, extent);
    std::span<const int32_t> tables = problem.pages_on_host;
    problem.sequences.ForEach([&](AttentionSequence sequence) {
      if (status.ok()) status = CheckSequence(problem, traits, sequence);
      if (!status.ok()) return;
      ClearPlan(sequence);
      if (expands) expander->Add(sequence);
      splitter.Split(sequence);
      // As if nothing were shared, so that the cost does not depend on the company.
      planner.AllowFor(0, CountTiles(shape, traits, sequence));
      planner.plan().seconds += EstimateSeconds(shape, traits, sequence);
      sharers += !expands && HasRoomToShare(sequence, traits.tile) ? 1 : 0;
      if (planning == Planning::kCostOnly) return add(sequence);
      listed.push_back({sequence, TakeTable(sequence, tables)});
    });
  }
  ABSL_RETURN_IF_ERROR(status);
  const int64_t given = std::ssize(listed);
  if (sharers > 1) ShareKeys(listed, traits.tile);
  planner.AllowFor(sharers - (std::ssize(listed) - given), 0);
  for (const PlannedSequence& planned : listed) add(planned.sequence);
  AddLaunchHints(listed, batch);
  if (expands) return std::move(*expander).Finish(std::move(planner), owner, kernel, batch);
  std::vector<int32_t> pages;
  if (traits.prefetches_pages) pages = ListFirstPages(listed, batch);
  return std::move(planner).Finish(
      owner, kernel, batch,
      [&](auto sequences) { return ScheduleAttention(shape, traits, sequences); },
      [pages = std::move(pages)](size_t /*index*/, std::byte* /*workspace*/, AttentionBatch& launch,
                                 StreamHandle /*stream*/) {
        launch.first_page_count = static_cast<int32_t>(pages.size());
        launch.first_pages = pages.data();
        return absl::OkStatus();
      });
}

}  // namespace

absl::StatusOr<KernelPlan> Kernels::Plan(std::span<const AttentionProblem> problems,
                                         Planning planning) const {
  if (problems.empty()) return KernelPlan{.owner = this};
  ABSL_RETURN_IF_ERROR(CheckTensors(problems.front()));
  const AttentionShape stored = problems.front().ToBatch().shape;
  // For the kernel that the family is named after, and for the one that may join it.
  std::vector<ChosenProblem> hosts;
  std::vector<ChosenProblem> guests;
  hosts.reserve(problems.size());
  std::vector<std::string_view> names;
  std::string_view family;
  for (const AttentionProblem& problem : problems) {
    const AttentionExtent extent = ExtentOf(problem);
    const AttentionKernel& kernel = AttentionKernelFor(stored, extent);
    if (names.empty()) family = FamilyOf(kernel, stored);
    std::vector<ChosenProblem>& alike = kernel.name() == family ? hosts : guests;
    if (TensorsOf(problem) != TensorsOf(problems.front()) || FamilyOf(kernel, stored) != family ||
        (!alike.empty() && alike.front().kernel != &kernel)) {
      return Refuse("problems that are planned together need the same tensors and kernel family");
    }
    alike.push_back({&problem, extent, &kernel});
    names.push_back(kernel.name());
  }
  ABSL_ASSIGN_OR_RETURN(KernelPlan plan,
                        PlanAlike(*this, guests.empty() ? hosts : guests, planning));
  if (!guests.empty() && !hosts.empty()) {
    ABSL_ASSIGN_OR_RETURN(KernelPlan rest, PlanAlike(*this, hosts, planning));
    plan.Append(std::move(rest));
  }
  plan.kernels = std::move(names);
  plan.family = family;
  return plan;
}

}  // namespace attnd
