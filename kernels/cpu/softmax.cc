#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/cpu/flush_denormals.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/softmax_plan.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/softmax.cc"
#include "hwy/foreach_target.h"
// These must follow foreach_target.h.
#include "hwy/highway.h"
#include "kernels/cpu/softmax_group-inl.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {
namespace {

struct SoftmaxMemory {
  HWY_ALIGN std::array<float, kKeptWeights> weights;
  // Twice what full pieces need, which covers a short one at the end of each line.
  using Summaries = std::array<float, 4 * kKeptWeights / kTermsPerLane>;
  // Of two groups in a row.
  std::array<Summaries, 2> summaries;
};

// Each piece of a group is written just before the next group's takes its place, so that the stores
// of one are spread among the exps of the other.
void RunWhole(const SoftmaxPlan& plan, int64_t first, int64_t end, SoftmaxMemory& memory) {
  const auto weights = [&](int64_t piece)
                           HWY_ATTR { return &memory.weights[piece * plan.piece_floats()]; };
  std::optional<SoftmaxGroup> waiting;
  for (int64_t index = first; index < end; ++index) {
    SoftmaxGroup group(plan, index, memory.summaries[index % 2].data());
    for (int32_t piece = 0; piece < plan.pieces; ++piece) {
      if (waiting) waiting->Write(piece, weights(piece));
      const void* next_out = group.Results(waiting ? 0 : piece);
      if (waiting && piece + 1 < plan.pieces) next_out = waiting->Results(piece + 1);
      group.Summarise(piece, weights(piece), next_out);
    }
    group.Merge();
    waiting.emplace(group);
  }
  for (int32_t piece = 0; piece < plan.pieces; ++piece) waiting->Write(piece, weights(piece));
}

void RunPart(const SoftmaxPlan& plan, SoftmaxPass pass, int64_t unit, float* weights) {
  const int64_t index = pass == SoftmaxPass::kMerge ? unit : unit / plan.pieces;
  const auto piece = static_cast<int32_t>(unit % plan.pieces);
  SoftmaxGroup group(plan, index, plan.scratch + index * plan.summary_floats());
  if (pass == SoftmaxPass::kSummarise) {
    group.Summarise(piece, weights, nullptr);
  } else if (pass == SoftmaxPass::kMerge) {
    group.Merge();
  } else {
    group.RecomputeAndWrite(piece, weights);
  }
}

void RunSoftmaxTask(const SoftmaxPlan& plan, SoftmaxPass pass, int64_t task) {
  thread_local const auto memory = std::make_unique_for_overwrite<SoftmaxMemory>();
  [[maybe_unused]] const FlushDenormals flush;
  const int64_t first = task * plan.UnitsPerTask(pass);
  const int64_t end = std::min(first + plan.UnitsPerTask(pass), plan.Units(pass));
  if (pass == SoftmaxPass::kWhole) {
    RunWhole(plan, first, end, *memory);
    return;
  }
  for (int64_t unit = first; unit < end; ++unit) RunPart(plan, pass, unit, memory->weights.data());
}

SoftmaxPlan PlanSoftmax(const SoftmaxProblem& problem, int32_t threads) {
  return {problem, kLanes, threads};
}

}  // namespace
}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace attnd::cpu {
namespace {

HWY_EXPORT(RunSoftmaxTask);
HWY_EXPORT(PlanSoftmax);

int64_t CountTasks(const SoftmaxPlan& plan, SoftmaxPass pass) {
  return CeilDiv(plan.Units(pass), plan.UnitsPerTask(pass));
}

}  // namespace

SoftmaxTraits Softmax::Traits(const SoftmaxProblem& problem) const {
  const SoftmaxPlan plan = HWY_DYNAMIC_DISPATCH(PlanSoftmax)(problem, pool_->threads());
  const int64_t tasks =
      CountTasks(plan, plan.two_pass() ? SoftmaxPass::kWrite : SoftmaxPass::kWhole);
  const auto threads = static_cast<double>(std::clamp<int64_t>(tasks, 1, pool_->threads()));
  return {.strategy = plan.Strategy(),
          .scratch_bytes = plan.ScratchBytes(),
          .seconds = plan.SecondsOnOneCore() / threads};
}

absl::Status Softmax::Run(std::span<const SoftmaxProblem> problems, void* scratch,
                          StreamHandle /*stream*/) const {
  std::vector<SoftmaxPlan> plans;
  auto* free_scratch = static_cast<std::byte*>(scratch);
  double seconds = 0;
  for (const SoftmaxProblem& problem : problems) {
    SoftmaxPlan& plan =
        plans.emplace_back(HWY_DYNAMIC_DISPATCH(PlanSoftmax)(problem, pool_->threads()));
    plan.scratch = reinterpret_cast<float*>(free_scratch);
    free_scratch += plan.ScratchBytes();
    seconds += plan.SecondsOnOneCore();
  }

  using enum SoftmaxPass;
  for (const SoftmaxPass pass : {kWhole, kSummarise, kMerge, kWrite}) {
    // One loop takes the tasks of all problems, so that small ones fill the threads together.
    std::vector<int64_t> starts = {0};
    for (const SoftmaxPlan& plan : plans) starts.push_back(starts.back() + CountTasks(plan, pass));
    pool_->ShareIfWorthIt(seconds, starts.back(), [&](int64_t task) {
      const auto index = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
      HWY_DYNAMIC_DISPATCH(RunSoftmaxTask)(plans[index], pass, task - starts[index]);
    });
  }
  return absl::OkStatus();
}

}  // namespace attnd::cpu
#endif  // HWY_ONCE
