// Softmax along any axis with any strides, one element at a time.
//
// A block takes one slice of several lines. Neighbouring threads take whatever is nearer in memory:
// the next line, or the next element of a line. Lines of more than one slice take two launches.
#include <cmath>
#include <cstdint>

#include "kernels/cuda/softmax/launch.h"
#include "kernels/cuda/softmax/scores.cuh"
#include "kernels/cuda/softmax/summary.cuh"

namespace attnd::cuda {
namespace {

constexpr int kInFlight = 4;

// One thread's elements of one slice of one line.
class Walk {
 public:
  __device__ Walk(const SoftmaxPlan& plan, const SoftmaxIndex& start, int first, int end)
      : problem_(plan.problem),
        start_(start),
        first_(first),
        step_(plan.lanes),
        end_(end),
        x_start_(Offset(start, problem_.x_strides)),
        mask_(problem_, start) {}

  __device__ Summary Summarise() const {
    Summary summary = EmptySummary();
    for (int first = first_; first < end_; first += kInFlight * step_) {
      float scores[kInFlight];
      Score(first, scores);
      summary = Add(summary, scores);
    }
    return summary;
  }

  __device__ void Write(Summary whole) const {
    const float factor = OutScale(whole, problem_.Sink(start_.head));
    const int64_t start = Offset(start_, problem_.out_strides);
    const int64_t stride = problem_.out_strides.Along(problem_.axis);
    for (int first = first_; first < end_; first += kInFlight * step_) {
      float scores[kInFlight];
      Score(first, scores);
      Weigh(scores, whole.max);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int index = first + i * step_;
        if (index < end_)
          StoreOne(problem_.dtype, problem_.out, start + index * stride, scores[i] * factor);
      }
    }
  }

 private:
  __device__ __forceinline__ void Score(int first, float (&scores)[kInFlight]) const {
    const Runs runs = {first, step_, end_};
    const int64_t stride = problem_.x_strides.Along(problem_.axis);
    const auto load = [&](DType dtype) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        scores[i] = !runs.Has(i) ? 0 : LoadOne(dtype, problem_.x, x_start_ + runs.At(i) * stride);
      }
    };
    problem_.dtype == DType::kFloat32 ? load(DType::kFloat32) : load(problem_.dtype);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      scores[i] = !runs.Has(i) ? -INFINITY : scores[i] * problem_.scale;
    }
    if (problem_.mask.data == nullptr) return;
    if (problem_.axis == SoftmaxAxis::kColumn) {
      mask_.Apply<1>(scores, runs);
      return;
    }
    // Along the batch or head axis, each element has a mask row and a slope of its own.
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!runs.Has(i)) continue;
      const SoftmaxIndex at = start_.With(problem_.axis, runs.At(i));
      float score[1] = {scores[i]};
      MaskRow(problem_, at).Apply<1>(score, {at.column, 1, at.column + 1});
      scores[i] = score[0];
    }
  }

  const SoftmaxProblem& problem_;
  SoftmaxIndex start_;
  int first_;
  int step_;
  int end_;
  int64_t x_start_;
  MaskRow mask_;
};

// Merges over the `lanes` threads of a line, which are `spacing` apart.
__device__ Summary MergeLine(Summary summary, int lane, int lanes, int spacing) {
  __shared__ Summary summaries[kStridedThreads];
  Summary* line = &summaries[static_cast<int>(threadIdx.x) - lane * spacing];
  line[lane * spacing] = summary;
  for (int half = lanes / 2; half > 0; half /= 2) {
    __syncthreads();
    if (lane < half)
      line[lane * spacing] = Merge(line[lane * spacing], line[(lane + half) * spacing]);
  }
  __syncthreads();
  return line[0];
}

__global__ void __launch_bounds__(kStridedThreads)
    StridedSoftmax(const __grid_constant__ SoftmaxLaunch launch, bool second_launch) {
  const SoftmaxLaunch::Entry& entry = launch.Find(blockIdx.x);
  const SoftmaxPlan& plan = entry.plan;
  if (second_launch && !plan.takes_two_launches()) return;
  const auto thread = static_cast<int>(threadIdx.x);
  const int spacing = plan.lines_adjacent ? plan.lines_per_block : 1;
  const int lane = thread / spacing % plan.lanes;
  const uint32_t block = blockIdx.x - entry.first_block;
  const auto slice = static_cast<int>(block % plan.slices);
  const uint32_t line = block / plan.slices * plan.lines_per_block +
                        (plan.lines_adjacent ? thread % spacing : thread / plan.lanes);
  const bool has_line = line < plan.lines;
  const int begin = slice * plan.slice_size;
  const Walk walk(plan, plan.problem.LineStart(has_line ? line : 0), begin + lane,
                  has_line ? min(begin + plan.slice_size, plan.problem.line_length()) : 0);
  const int64_t first_summary = int64_t{line} * plan.slices;

  Summary summary = second_launch ? EmptySummary() : walk.Summarise();
  for (int index = lane; second_launch && has_line && index < plan.slices; index += plan.lanes) {
    summary = Merge(summary, entry.summaries[first_summary + index]);
  }
  summary = MergeLine(summary, lane, plan.lanes, spacing);
  if (second_launch || !plan.takes_two_launches()) {
    walk.Write(summary);
  } else if (has_line && lane == 0) {
    entry.summaries[first_summary + slice] = summary;
  }
}

}  // namespace

cudaError_t LaunchStrided(const SoftmaxLaunch& launch, cudaStream_t stream) {
  StridedSoftmax<<<launch.blocks, kStridedThreads, 0, stream>>>(launch, false);
  if (launch.twice) StridedSoftmax<<<launch.blocks, kStridedThreads, 0, stream>>>(launch, true);
  return cudaGetLastError();
}

}  // namespace attnd::cuda
