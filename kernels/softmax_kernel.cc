#include "kernels/softmax_kernel.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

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
  if (problem.dtype == DType::kBool) {
    return absl::InvalidArgumentError("x is bool, but a softmax needs a float dtype");
  }
  if (problem.sinks != nullptr && problem.axis == SoftmaxAxis::kHead) {
    return absl::InvalidArgumentError(
        "sinks are given for each head, so the softmax cannot run along the head axis");
  }
  return absl::OkStatus();
}

}  // namespace attnd
