#include "kernels/reference/softmax.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/reference/kernels.h"

namespace attnd::reference {

Score SoftmaxScore(const SoftmaxProblem& problem, const SoftmaxIndex& at) {
  const double mask = MaskValue(problem.mask, problem.MaskIndex(at));
  if (mask == kHidden) return {};
  const double x = LoadFloat(problem.dtype, problem.x, Offset(at, problem.x_strides));
  const double bias = MaskSlope<double>(problem.max_bias, at.head, problem.shape.head) * mask;
  return {problem.scale * x + bias, std::abs(problem.scale * x), std::abs(bias)};
}

void SoftmaxLine(const SoftmaxProblem& problem, uint32_t line, std::span<double> out) {
  const SoftmaxIndex start = problem.LineStart(line);
  const double sink = problem.Sink(start.head);
  double max = sink;
  for (int32_t i = 0; i < problem.line_length(); ++i) {
    out[i] = SoftmaxScore(problem, start.With(problem.axis, i)).value;
    max = std::max(max, out[i]);
  }

  const auto weight = [&](double score) { return score == kHidden ? 0 : std::exp(score - max); };
  double sum = weight(sink);
  for (double& value : out) {
    value = weight(value);
    sum += value;
  }
  if (sum == 0) return;
  for (double& value : out) value /= sum;
}

SoftmaxTraits Softmax::Traits(const SoftmaxProblem& problem) const {
  // Elements are converted one at a time, float16 in software.
  const double seconds_per_element = problem.dtype == DType::kFloat16 ? 100e-9 : 60e-9;
  const double elements = static_cast<double>(problem.line_count()) * (problem.line_length() + 1);
  return {.strategy = "reference", .seconds = seconds_per_element * elements};
}

absl::Status Softmax::Run(std::span<const SoftmaxProblem> problems, void* /*scratch*/,
                          StreamHandle /*stream*/) const {
  for (const SoftmaxProblem& problem : problems) {
    std::vector<double> out(problem.line_length());
    for (uint32_t line = 0; line < problem.line_count(); ++line) {
      SoftmaxLine(problem, line, out);
      const SoftmaxIndex start = problem.LineStart(line);
      for (int32_t i = 0; i < problem.line_length(); ++i) {
        StoreFloat(problem.dtype, problem.out,
                   Offset(start.With(problem.axis, i), problem.out_strides),
                   static_cast<float>(out[i]));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace attnd::reference
