#include "kernels/cuda/softmax/plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "kernels/cuda/gpu.h"

namespace attnd::cuda {
namespace {

constexpr int32_t kWarp = 32;
// A row of this many fills the short-row kernel's block with 32 rows, the fewest it takes.
constexpr int32_t kLongestShortRow = kShortRowThreads * kShortRowElementsPerThread / 32;
constexpr int32_t kSmallBlockThreads = 128;
constexpr int32_t kMaxRegisterVectors = kMaxRegisterThreads * kVectorsInFlight;
// A block loads its slice and then stores it. With three blocks on a multiprocessor, some are
// always doing each.
constexpr int32_t kMaxSharedBytes = 74 << 10;
constexpr int32_t kClusterSliceBytes = 32 << 10;
constexpr int32_t kSliceBytesPerThread = 256;
constexpr int32_t kTwoPassSliceBytes = 64 << 10;
// Every block of the second pass reads a summary of each slice of its line.
constexpr int32_t kMaxSlices = 1024;
constexpr int32_t kStridedElementsPerThread = 64;

int32_t PowerOfTwoAtLeast(int64_t value) {
  return static_cast<int32_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

bool IsDense(const SoftmaxIndex& shape, const SoftmaxStrides& strides) {
  const SoftmaxStrides dense = DenseStrides(shape);
  return (shape.row == 1 || strides.row == dense.row) &&
         (shape.head == 1 || strides.head == dense.head) &&
         (shape.batch == 1 || strides.batch == dense.batch);
}

bool IsAligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0; }

SoftmaxProblem WithoutRowAxis(SoftmaxProblem problem) {
  if (problem.axis == SoftmaxAxis::kRow) {
    problem.axis = SoftmaxAxis::kColumn;
    std::swap(problem.shape.row, problem.shape.column);
    std::swap(problem.x_strides.row, problem.x_strides.column);
    std::swap(problem.out_strides.row, problem.out_strides.column);
    std::swap(problem.mask.row_stride, problem.mask.column_stride);
  }
  return problem;
}

// Whether every row of x is a whole number of aligned vectors.
bool RowsAreAligned(const SoftmaxProblem& problem) {
  const int32_t vector = VectorSize(problem.dtype);
  const auto fits = [&](SoftmaxAxis axis) {
    return problem.shape.Along(axis) == 1 || problem.x_strides.Along(axis) % vector == 0;
  };
  return IsAligned(problem.x) && problem.shape.column % vector == 0 && fits(SoftmaxAxis::kBatch) &&
         fits(SoftmaxAxis::kHead) && fits(SoftmaxAxis::kRow);
}

void CutIntoSlices(SoftmaxPlan& plan, int32_t size, int32_t slices) {
  plan.slice_size = CeilDiv(size, slices);
  plan.slices = CeilDiv(size, plan.slice_size);
}

void PlanStrided(SoftmaxPlan& plan) {
  const SoftmaxProblem& problem = plan.problem;
  const int32_t length = problem.line_length();
  const int64_t next_line = plan.lines > 1 ? Offset(problem.LineStart(1), problem.x_strides) : 0;
  plan.lines_adjacent =
      next_line != 0 && std::abs(next_line) < std::abs(problem.x_strides.Along(problem.axis));
  // A warp reads across adjacent lines if there are any, and otherwise along one.
  const int32_t max_lanes =
      kStridedThreads / (plan.lines_adjacent ? std::min(kWarp, PowerOfTwoAtLeast(plan.lines)) : 1);
  plan.variant.threads = kStridedThreads;
  plan.lanes = std::min(max_lanes, PowerOfTwoAtLeast(CeilDiv(length, 16)));
  plan.lines_per_block = kStridedThreads / plan.lanes;
  CutIntoSlices(plan, length,
                std::min(kMaxSlices, CeilDiv(length, plan.lanes * kStridedElementsPerThread)));
}

void PlanShortRows(SoftmaxPlan& plan) {
  plan.variant.strategy = SoftmaxStrategy::kShortRows;
  plan.variant.threads = kShortRowThreads;
  plan.lanes = PowerOfTwoAtLeast(CeilDiv(plan.problem.shape.column, kShortRowElementsPerThread));
  plan.variant.width = plan.lanes;
  plan.lines_per_block = kShortRowThreads / plan.lanes;
}

void PlanRegisters(SoftmaxPlan& plan, int32_t vectors, bool aligned) {
  // Eight lanes read a whole cache line. The ragged ends of a row take a lane an element.
  const int32_t min_lanes =
      aligned ? std::min(8, PowerOfTwoAtLeast(vectors)) : 2 * VectorSize(plan.problem.dtype);
  const int32_t lanes = std::max(min_lanes, CeilDiv(vectors, kVectorsInFlight));
  SoftmaxVariant& variant = plan.variant;
  plan.lanes = lanes > kWarp ? RoundUp(lanes, kWarp) : PowerOfTwoAtLeast(lanes);
  variant.strategy = SoftmaxStrategy::kRegisters;
  variant.threads = lanes > kWarp ? plan.lanes : kSmallBlockThreads;
  variant.width = PowerOfTwoAtLeast(CeilDiv(vectors, plan.lanes));
  plan.lines_per_block = variant.threads / plan.lanes * (kVectorsInFlight / variant.width);
}

void PlanLongRows(SoftmaxPlan& plan, int32_t vectors, const Gpu& gpu) {
  SoftmaxVariant& variant = plan.variant;
  const int32_t capacity = (gpu.shared_bytes - kStaticSharedBytes) / kVectorBytes;
  int32_t blocks = 1;
  if (vectors > std::min(capacity, kMaxSharedBytes / kVectorBytes)) {
    const int32_t wanted = CeilDiv(vectors, std::min(capacity, kClusterSliceBytes / kVectorBytes));
    blocks = std::min(wanted, gpu.cluster_blocks);
  }
  if (CeilDiv(vectors, blocks) <= capacity) {
    CutIntoSlices(plan, vectors, blocks);
    variant.strategy = blocks == 1 ? SoftmaxStrategy::kShared : SoftmaxStrategy::kCluster;
    variant.cluster_blocks = plan.slices;
    plan.shared_bytes = plan.slice_size * kVectorBytes;
    variant.threads = std::min(MaxSliceThreads(variant.plain),
                               RoundUp(plan.shared_bytes / kSliceBytesPerThread, 64));
  } else {
    variant.strategy = SoftmaxStrategy::kTwoPass;
    variant.threads = 256;
    const int32_t wanted = CeilDiv(vectors, kTwoPassSliceBytes / kVectorBytes);
    CutIntoSlices(plan, vectors, std::clamp(wanted, 2, kMaxSlices));
  }
  plan.lanes = variant.threads;
}

}  // namespace

SoftmaxPlan PlanSoftmax(const SoftmaxProblem& problem, const Gpu& gpu) {
  SoftmaxPlan plan = {.variant = {.dtype = problem.dtype},
                      .problem = WithoutRowAxis(problem),
                      .lines = static_cast<uint32_t>(problem.line_count())};
  const SoftmaxProblem& simple = plan.problem;
  if (simple.axis != SoftmaxAxis::kColumn || simple.x_strides.column != 1 ||
      simple.out_strides.column != 1) {
    PlanStrided(plan);
    return plan;
  }
  const bool aligned = RowsAreAligned(simple);
  const int32_t vectors = std::max(1, simple.shape.column / VectorSize(simple.dtype));
  const bool dense = IsAligned(simple.x) && IsAligned(simple.out) &&
                     IsDense(simple.shape, simple.x_strides) &&
                     IsDense(simple.shape, simple.out_strides);
  plan.variant.plain = dense && simple.mask.data == nullptr && simple.sinks == nullptr;
  if (dense && !aligned && simple.shape.column <= kLongestShortRow) {
    PlanShortRows(plan);
  } else if (vectors <= kMaxRegisterVectors) {
    PlanRegisters(plan, vectors, aligned);
  } else {
    PlanLongRows(plan, vectors, gpu);
  }
  return plan;
}

}  // namespace attnd::cuda
