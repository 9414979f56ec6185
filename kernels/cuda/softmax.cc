#include "kernels/cuda/softmax.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <limits>
#include <map>
#include <utility>

#include "absl/status/status_macros.h"
#include "kernels/cuda/softmax/launch.h"
#include "kernels/cuda/softmax/plan.h"

namespace attnd::cuda {
namespace {

// In the order of SoftmaxStrategy.
constexpr std::array kStrategyNames = {"short-rows", "registers", "shared",
                                       "cluster",    "two-pass",  "strided"};
static_assert(kStrategyNames.size() == static_cast<size_t>(SoftmaxStrategy::kStrided) + 1);

int64_t ScratchBytes(const SoftmaxPlan& plan) {
  if (!plan.takes_two_launches()) return 0;
  return RoundUp(int64_t{plan.lines} * plan.slices * int64_t{sizeof(Summary)}, kRowAlignment);
}

bool HasRoom(const SoftmaxLaunch& launch, const SoftmaxPlan& plan) {
  return launch.count < SoftmaxLaunch::kMaxProblems &&
         launch.blocks + plan.blocks() <= std::numeric_limits<int32_t>::max();
}

void Join(SoftmaxLaunch& launch, const SoftmaxPlan& plan, std::byte* scratch) {
  launch.entries[launch.count++] = {plan, reinterpret_cast<Summary*>(scratch), launch.blocks};
  launch.blocks += plan.blocks();
  launch.shared_bytes = std::max(launch.shared_bytes, plan.shared_bytes);
  launch.twice |= plan.takes_two_launches();
}

cudaError_t Start(const SoftmaxLaunch& launch, const Gpu& gpu, cudaStream_t stream) {
  switch (launch.variant().strategy) {
    case SoftmaxStrategy::kShortRows:
      return LaunchShortRows(launch, stream);
    case SoftmaxStrategy::kRegisters:
      return LaunchRegisters(launch, stream);
    case SoftmaxStrategy::kShared:
    case SoftmaxStrategy::kCluster:
      return LaunchShared(launch, gpu.shared_bytes - kStaticSharedBytes, stream);
    case SoftmaxStrategy::kTwoPass:
      return LaunchTwoPass(launch, stream);
    case SoftmaxStrategy::kStrided:
      break;
  }
  return LaunchStrided(launch, stream);
}

}  // namespace

Softmax::Softmax(Gpu gpu) : gpu_(std::move(gpu)) {
  if (gpu_.cluster_blocks > 1) {
    gpu_.cluster_blocks = LargestSoftmaxCluster(gpu_.shared_bytes - kStaticSharedBytes);
  }
}

SoftmaxTraits Softmax::Traits(const SoftmaxProblem& problem) const {
  // The strided kernel on a mid-range GPU.
  constexpr double kElementsPerSecond = 1e10;
  const SoftmaxPlan plan = PlanSoftmax(problem, gpu_);
  return {.strategy = kStrategyNames[static_cast<size_t>(plan.variant.strategy)],
          .scratch_bytes = ScratchBytes(plan),
          .seconds = static_cast<double>(plan.lines) * problem.line_length() / kElementsPerSecond};
}

absl::Status Softmax::Run(std::span<const SoftmaxProblem> problems, void* scratch,
                          StreamHandle stream) const {
  const auto start = [&](const SoftmaxLaunch& launch) {
    return ToStatus(Start(launch, gpu_, static_cast<cudaStream_t>(stream)), "launching a softmax");
  };
  std::map<SoftmaxVariant, SoftmaxLaunch> launches;
  auto* free_scratch = static_cast<std::byte*>(scratch);
  for (const SoftmaxProblem& problem : problems) {
    const SoftmaxPlan plan = PlanSoftmax(problem, gpu_);
    SoftmaxLaunch& launch = launches[plan.variant];
    if (!HasRoom(launch, plan)) {
      ABSL_RETURN_IF_ERROR(start(std::exchange(launch, {})));
    }
    Join(launch, plan, free_scratch);
    free_scratch += ScratchBytes(plan);
  }
  for (const auto& [variant, launch] : launches) ABSL_RETURN_IF_ERROR(start(launch));
  return absl::OkStatus();
}

}  // namespace attnd::cuda
