// The arithmetic on one group of a SoftmaxPlan.
// Compiled once for each instruction set, hence Highway's toggling guard.
#if defined(ATTND_KERNELS_CPU_SOFTMAX_GROUP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef ATTND_KERNELS_CPU_SOFTMAX_GROUP_INL_H_
#undef ATTND_KERNELS_CPU_SOFTMAX_GROUP_INL_H_
#else
#define ATTND_KERNELS_CPU_SOFTMAX_GROUP_INL_H_
#endif

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/cpu/softmax_plan.h"
#include "kernels/cpu/softmax_run-inl.h"
#include "kernels/cpu/vector-inl.h"
#include "kernels/softmax_row.h"

HWY_BEFORE_NAMESPACE();
namespace attnd::cpu::HWY_NAMESPACE {

// `count` aligned vectors of scores, `pitch` floats apart.
struct ScoreVectors {
  float* first;
  int32_t count;
  int64_t pitch;

  // Finite, so that a hidden score minus it is -inf and not NaN.
  HWY_INLINE Vector Max() const {
    Vector max = hn::Set(kFloats, -FLT_MAX);
    // From both ends at once, which halves the chain of dependent instructions.
    for (int32_t low = 0, high = count - 1; low <= high; ++low, --high) {
      max = hn::Max(hn::Max(At(low), At(high)), max);
    }
    return max;
  }

  // Turns them into weights exp(score - max), and returns their sum.
  HWY_INLINE Vector Weigh(Vector max) const {
    Vector sum = hn::Zero(kFloats);
    for (int32_t i = 0; i < count; ++i) {
      const Vector weight = Exp(hn::Sub(At(i), max));
      hn::Store(weight, kFloats, first + i * pitch);
      sum = hn::Add(sum, weight);
    }
    return sum;
  }

  HWY_INLINE Vector At(int32_t i) const { return hn::Load(kFloats, first + i * pitch); }
};

// `weights` below is aligned and has room for a piece.
class SoftmaxGroup {
 public:
  // `summaries` has plan.summary_floats() elements, and carries them from one pass to the next.
  SoftmaxGroup(const SoftmaxPlan& plan, int64_t group, float* summaries)
      : plan_(plan),
        problem_(*plan.problem),
        start_(plan.GroupStart(group)),
        lines_(plan.across() ? std::min(plan.width, problem_.shape.Along(plan.vector_axis) -
                                                        start_.Along(plan.vector_axis))
                             : 1),
        summaries_(summaries) {}

  // Finds a piece's weights, and notes their maximum and sum.
  HWY_INLINE void Summarise(int32_t piece, float* weights) { Weigh(piece, weights, true); }

  // Finds the same weights again.
  void Recompute(int32_t piece, float* weights) { Weigh(piece, weights, false); }

  // Once every piece is summarised, replaces each sum by the factor that finishes its weights.
  HWY_INLINE void Merge() {
    for (int32_t line = 0; line < lines_; ++line) {
      float max = Maxima(0)[line];
      for (int32_t piece = 1; piece < plan_.pieces; ++piece) {
        max = std::max(max, Maxima(piece)[line]);
      }
      double sum = 0;
      for (int32_t piece = 0; piece < plan_.pieces; ++piece) {
        const float below = Maxima(piece)[line] - max;
        const float factor = below == 0 ? 1 : std::exp(below);
        sum += double{factor} * Sums(piece)[line];
        Sums(piece)[line] = factor;
      }
      const int32_t head = start_.head + (plan_.vector_axis == SoftmaxAxis::kHead ? line : 0);
      const float scale =
          FinishSoftmax(max, static_cast<float>(sum), problem_.Sink(head)).out_scale;
      for (int32_t piece = 0; piece < plan_.pieces; ++piece) Sums(piece)[line] *= scale;
    }
  }

  // After Merge.
  HWY_INLINE void Write(int32_t piece, float* weights) {
    const SoftmaxRun along = Along(piece);
    const float* factors = Sums(piece);
    if (!plan_.across()) {
      Scale(weights, along.count, *factors);
      StoreResults(problem_, along, weights);
      return;
    }
    for (int32_t i = 0; i < along.count; ++i, weights += plan_.width) {
      for (int32_t line = 0; line < lines_; line += kLanes) {
        const Vector weight = hn::Load(kFloats, weights + line);
        hn::Store(hn::Mul(weight, hn::LoadU(kFloats, factors + line)), kFloats, weights + line);
      }
      StoreResults(problem_, {along.At(i), plan_.vector_axis, lines_}, weights);
    }
  }

 private:
  // A piece of the first line.
  SoftmaxRun Along(int32_t piece) const {
    const int32_t first = piece * plan_.piece_length;
    return {start_.With(problem_.axis, first), problem_.axis,
            std::min(plan_.piece_length, problem_.line_length() - first)};
  }

  // One for each line.
  float* Maxima(int64_t piece) const { return summaries_ + 2 * piece * plan_.width; }
  float* Sums(int64_t piece) const { return Maxima(piece) + plan_.width; }

  HWY_INLINE void Weigh(int32_t piece, float* weights, bool summarise) {
    if (plan_.across()) {
      WeighAcross(piece, weights, summarise);
      return;
    }
    const SoftmaxRun along = Along(piece);
    LoadScores(problem_, along, weights);
    const ScoreVectors scores = {weights, CeilDiv(along.count, kLanes), kLanes};
    if (summarise) *Maxima(piece) = hn::ReduceMax(kFloats, scores.Max());
    const Vector sums = scores.Weigh(hn::Set(kFloats, *Maxima(piece)));
    if (summarise) *Sums(piece) = hn::ReduceSum(kFloats, sums);
  }

  HWY_NOINLINE void WeighAcross(int32_t piece, float* weights, bool summarise) {
    // Runs lie too far apart for the processor to see the next one coming.
    constexpr int32_t kRunsAhead = 8;
    const bool contiguous = problem_.x_strides.Along(plan_.vector_axis) == 1;
    const SoftmaxRun along = Along(piece);
    for (int32_t i = 0; i < along.count; ++i) {
      const SoftmaxIndex ahead = along.At(i + kRunsAhead);
      if (contiguous && ahead.Along(problem_.axis) < problem_.line_length()) {
        PrefetchElements(problem_.dtype, problem_.x, Offset(ahead, problem_.x_strides), lines_);
      }
      LoadScores(problem_, {along.At(i), plan_.vector_axis, lines_}, weights + i * plan_.width);
    }
    for (int32_t line = 0; line < lines_; line += kLanes) {
      const ScoreVectors scores = {weights + line, along.count, plan_.width};
      if (summarise) hn::StoreU(scores.Max(), kFloats, Maxima(piece) + line);
      const Vector sums = scores.Weigh(hn::LoadU(kFloats, Maxima(piece) + line));
      if (summarise) hn::StoreU(sums, kFloats, Sums(piece) + line);
    }
  }

  const SoftmaxPlan& plan_;
  const SoftmaxProblem& problem_;
  SoftmaxIndex start_;
  int32_t lines_;
  float* summaries_;
};

}  // namespace attnd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
