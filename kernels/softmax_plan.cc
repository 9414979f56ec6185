#include <algorithm>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/kernels.h"
#include "kernels/softmax_kernel.h"

namespace attnd {

absl::Status CheckSoftmax(const SoftmaxProblem& problem) {
  const SoftmaxIndex& shape = problem.shape;
  const SoftmaxIndex lines = shape.With(problem.axis, 1);
  const double line_count =
      static_cast<double>(lines.batch) * lines.head * lines.row * lines.column;
  if (std::min({shape.batch, shape.head, shape.row, shape.column}) < 0 ||
      line_count > kMaxSoftmaxExtent || problem.line_length() > kMaxSoftmaxExtent) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a softmax takes 0 to ", kMaxSoftmaxExtent, " lines of as many elements, but x has shape [",
        shape.batch, ", ", shape.head, ", ", shape.row, ", ", shape.column, "]"));
  }
  if (!IsFloat(problem.dtype)) {
    return absl::InvalidArgumentError("x is bool, but a softmax needs a float dtype");
  }
  if (problem.sinks != nullptr && problem.axis == SoftmaxAxis::kHead) {
    return absl::InvalidArgumentError(
        "sinks are given for each head, so the softmax cannot run along the head axis");
  }
  return absl::OkStatus();
}

absl::StatusOr<KernelPlan> Kernels::Plan(std::span<const SoftmaxProblem> problems,
                                         Planning planning) const {
  const SoftmaxKernel& kernel = softmax_kernel();
  KernelPlan plan = {.owner = planning == Planning::kFull ? this : nullptr};
  std::vector<SoftmaxProblem> work;
  for (const SoftmaxProblem& problem : problems) {
    ABSL_RETURN_IF_ERROR(CheckSoftmax(problem));
    SoftmaxTraits traits = {.strategy = "none"};
    if (problem.line_length() > 0 && problem.line_count() > 0) {
      traits = kernel.Traits(problem);
      if (planning == Planning::kFull) work.push_back(problem);
    }
    plan.kernels.push_back(traits.strategy);
    plan.workspace_bytes += traits.scratch_bytes;
    plan.seconds += traits.seconds;
  }
  if (work.empty()) return plan;
  auto run = [&kernel, work = std::move(work)](std::byte* workspace, StreamHandle stream) {
    return kernel.Run(work, workspace, stream);
  };
  plan.launches.push_back({std::move(run)});
  return plan;
}

}  // namespace attnd
