#include "kernels/cpu/softmax_plan.h"

#include <algorithm>
#include <cstdlib>

#include "kernels/integer_math.h"

namespace attnd::cpu {
namespace {

// Roughly the nanoseconds that an element takes to reach, beyond those in a contiguous tensor.
// Past 16 elements, each one is in a cache line of its own.
double StrideCost(int64_t stride) {
  return stride == 1 ? 0 : 1 + static_cast<double>(std::min<int64_t>(std::abs(stride), 16)) / 4;
}

// The same for all that depends on the axis along which vectors run.
double AxisCost(const SoftmaxProblem& problem, SoftmaxAxis axis) {
  constexpr double kCostOfStartingARun = 50;
  return kCostOfStartingARun / std::max(problem.shape.Along(axis), 1) +
         StrideCost(problem.x_strides.Along(axis)) + StrideCost(problem.out_strides.Along(axis));
}

SoftmaxAxis VectorAxis(const SoftmaxProblem& problem) {
  using enum SoftmaxAxis;
  // The lanes of a vector share a slope.
  const auto allowed = [&](SoftmaxAxis axis) { return axis != kHead || problem.max_bias == 0; };
  SoftmaxAxis best = allowed(problem.axis) ? problem.axis : kColumn;
  for (const SoftmaxAxis axis : {kColumn, kRow, kHead, kBatch}) {
    if (allowed(axis) && AxisCost(problem, axis) < AxisCost(problem, best)) best = axis;
  }
  return best;
}

SoftmaxAxis InnermostOtherAxis(const SoftmaxProblem& problem) {
  using enum SoftmaxAxis;
  for (const SoftmaxAxis axis : {kColumn, kRow, kHead, kBatch}) {
    if (axis != problem.axis && problem.shape.Along(axis) > 1) return axis;
  }
  return problem.axis == kRow ? kColumn : kRow;
}

}  // namespace

SoftmaxPlan::SoftmaxPlan(const SoftmaxProblem& problem, int32_t lanes, int32_t threads)
    : problem(&problem),
      threads(threads),
      vector_axis(VectorAxis(problem)),
      group_axis(across() ? vector_axis : InnermostOtherAxis(problem)),
      grid(problem.shape),
      piece_length(across() ? kTermsPerLane : kTermsPerLane * lanes),
      pieces(CeilDiv(problem.line_length(), piece_length)) {
  if (problem.line_count() == 0 || pieces == 0) return;
  const int32_t extent = problem.shape.Along(group_axis);
  if (across()) {
    // Wide groups read longer runs of memory, and narrow ones stay in cache.
    const int32_t wanted = std::clamp((32 << 10) / problem.line_length(), 64, 512);
    width = RoundUp(std::min(extent, wanted), lanes);
  } else {
    width = std::clamp(piece_length / RoundUp(problem.line_length(), lanes), 1, extent);
  }
  grid = grid.With(group_axis, CeilDiv(extent, width));
  groups = SoftmaxProblem{.axis = problem.axis, .shape = grid}.line_count();
}

int64_t SoftmaxPlan::Units(SoftmaxPass pass) const {
  if (two_pass() == (pass == SoftmaxPass::kWhole)) return 0;
  return pass == SoftmaxPass::kWhole || pass == SoftmaxPass::kMerge ? groups : groups * pieces;
}

int64_t SoftmaxPlan::UnitsPerTask(SoftmaxPass pass) const {
  constexpr int64_t kTaskElements = 32 << 10;
  if (pass == SoftmaxPass::kMerge) return 1;
  const int64_t length = pass == SoftmaxPass::kWhole ? problem->line_length() : piece_length;
  const int64_t enough = CeilDiv(kTaskElements, std::max<int64_t>(length * width, 1));
  // The groups of a task overlap each other, which is worth more than having very many tasks.
  return std::max(enough, std::min<int64_t>(Units(pass) / (4 * threads), 16));
}

std::string_view SoftmaxPlan::Strategy() const {
  if (across()) return two_pass() ? "two passes across lines" : "across lines";
  return two_pass() ? "two passes" : "cache";
}

int64_t SoftmaxPlan::ScratchBytes() const {
  return two_pass() ? RoundUp(groups * summary_floats() * int64_t{sizeof(float)}, 16) : 0;
}

double SoftmaxPlan::SecondsOnOneCore() const {
  const Mask& mask = problem->mask;
  const SoftmaxStrides mask_strides = {mask.batch_stride, mask.head_stride, mask.row_stride,
                                       mask.column_stride};
  const double mask_cost =
      mask.data != nullptr ? 1 + StrideCost(mask_strides.Along(vector_axis)) : 0;
  const double nanoseconds = 2 * (1 + AxisCost(*problem, vector_axis)) + mask_cost;
  const double elements = static_cast<double>(problem->line_count()) * problem->line_length();
  return 1e-9 * nanoseconds * elements * (two_pass() ? 1.5 : 1);
}

}  // namespace attnd::cpu
